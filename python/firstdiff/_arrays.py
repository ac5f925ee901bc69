"""The tensors of NumPy, torch and MLX as plain bits."""

from typing import Any

import numpy as np


def _on_host(value: Any) -> tuple[str | None, Any]:
    """Something that NumPy can read. NumPy has no bfloat16, so that goes as integers, with its name."""
    kind = str(getattr(value, "dtype", ""))
    if kind == "torch.bfloat16":
        import torch

        return "bfloat16", value.detach().cpu().contiguous().view(torch.int16).numpy()
    if kind == "mlx.core.bfloat16":
        import mlx.core as mx

        # Widening is exact, and unlike a view it works on any strides in every release.
        return "bfloat16", (np.array(value.astype(mx.float32)).view(np.uint32) >> 16).astype(np.uint16)
    if kind.startswith("mlx."):
        return None, np.array(value)
    return None, value.detach().cpu().numpy() if hasattr(value, "detach") else value


def float_bits(name: str, value: Any) -> tuple[str, np.ndarray[Any, Any]]:
    """A tensor's type, such as "bfloat16", and its bits: dense, on the host and in its byte order."""
    dtype, readable = _on_host(value)
    array = np.asarray(readable)
    dtype = dtype or array.dtype.name
    if dtype not in ("bfloat16", "float16", "float32", "float64"):
        raise TypeError(f"{name} is of {dtype}, not of a floating-point type")
    return dtype, np.ascontiguousarray(array, array.dtype.newbyteorder("="))


def as_json(value: Any) -> Any:
    """json's `default`, for arrays of tokens."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{value!r} is not a number or a list of numbers")
