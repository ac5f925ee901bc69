"""Quantised weights as tensors that stay in their mapped files.

transformers renames, stacks, joins and transposes weights as it loads them, and a model's source slices them.
Each of those only picks rows, so it is done on the rows' numbers, and the judge's codecs decode the result.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from .. import _native
from .._errors import InputError

_VIEWS = {
    "_unsafe_view", "alias", "detach", "expand", "permute", "select", "slice", "split", "split_with_sizes",
    "squeeze", "t", "transpose", "unbind", "unsqueeze", "view",
}  # fmt: skip
_AT_A_TIME = 1 << 20  # values


class Rows(torch.Tensor):  # type: ignore[misc]
    """A tensor that has a whole row of a quantised matrix along `axis`, wherever it is in the other axes.

    Whatever type it claims, an operation that needs its values gets the exact ones, in float64.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    folder: _native.QuantisedFolder
    numbers: torch.Tensor  # of the rows; it has length 1 along `axis`
    axis: int

    @staticmethod
    def of(folder: _native.QuantisedFolder, numbers: torch.Tensor, axis: int, like: torch.Tensor) -> "Rows":
        rows: Rows = torch.Tensor._make_wrapper_subclass(Rows, like.shape, like.stride(), dtype=like.dtype)
        rows.folder, rows.numbers, rows.axis = folder, numbers, axis
        return rows

    def __repr__(self) -> str:
        return f"Rows({list(self.shape)})"

    def __deepcopy__(self, _memo: object) -> "Rows":
        copied = Rows.of(self.folder, self.numbers, self.axis, self)
        copied.__dict__.update(self.__dict__)  # It may be marked as a parameter.
        return copied

    def exact(self) -> torch.Tensor:
        with _disable_current_modes():
            if self.numel() == 0:
                return torch.zeros(self.shape, dtype=torch.float64)
            values = torch.from_numpy(self.folder.decode(self.numbers.select(self.axis, 0).numpy()))
            return values.movedim(-1, self.axis).contiguous()

    def pieces(self) -> Iterator[torch.Tensor]:
        """All its values, a few rows at a time."""
        for numbers in self.numbers.flatten().split(_AT_A_TIME // self.shape[self.axis] + 1):
            yield torch.from_numpy(self.folder.decode(numbers.numpy()))

    def for_graph(self) -> _native.TensorView | None:
        """None if it is transposed, so that a product would need its columns."""
        if self.axis != self.dim() - 1 or self.dim() < 2:
            return None
        return self.folder.view(self.numbers.select(self.axis, 0).numpy())

    def _meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    def _viewed(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The view is taken of the rows' numbers and of the columns'. None if it cuts or folds the rows."""
        width = self.shape[self.axis]
        columns = torch.arange(width).view([width if i == self.axis else 1 for i in range(self.dim())])
        try:
            results = [func(x.expand(self.shape), *args, **kwargs) for x in (self.numbers, columns)]
        except RuntimeError:
            return None
        results.append(func(self._meta(), *args, **kwargs))
        is_one = isinstance(results[0], torch.Tensor)
        views = []
        for numbers, own, like in [results] if is_one else zip(*results, strict=True):
            axes = [i for i in range(own.dim()) if own.stride(i) != 0 and own.shape[i] > 1]
            if len(axes) != 1 or own.shape[axes[0]] != width:
                return None
            views.append(Rows.of(self.folder, numbers.narrow(axes[0], 0, 1), axes[0], like))
        return views[0] if is_one else views

    @staticmethod
    def _joined(func: Any, parts: list[Any], dim: int = 0) -> "Rows | None":
        first = parts[0]
        if not all(isinstance(each, Rows) and each.axis == first.axis for each in parts):
            return None
        like = func([each._meta() for each in parts], dim)
        dim %= like.dim()
        is_stack = like.dim() > first.dim()
        if dim == first.axis and not is_stack:
            return None
        numbers = func([each.numbers for each in parts], dim)
        return Rows.of(first.folder, numbers, first.axis + (is_stack and dim <= first.axis), like)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, x = func.overloadpacket.__name__, kwargs or {}, args[0]
        result: Any = None
        with _disable_current_modes():
            if name in ("cat", "stack"):
                result = Rows._joined(func, *args, **kwargs)
            elif isinstance(x, Rows) and name in _VIEWS:
                result = x._viewed(func, args[1:], kwargs)
            elif isinstance(x, Rows) and name in ("clone", "_to_copy"):
                like = func(x._meta(), **{**kwargs, "device": "meta"} if "device" in kwargs else kwargs)
                if str(kwargs.get("device")) == "meta":
                    return like
                if like.is_floating_point():
                    result = Rows.of(x.folder, x.numbers.contiguous(), x.axis, like)
        if result is not None:
            return result
        if isinstance(x, Rows) and func._schema.is_mutable:
            raise InputError(f"the model changes a quantised weight in place, with {name}")
        return func(*tree_map_only(Rows, Rows.exact, args), **tree_map_only(Rows, Rows.exact, kwargs))


def read_folder(path: Path, who: str) -> dict[str, Any]:
    """A folder's tensors by name: Rows for the quantised matrices, and slices of their files for the rest."""
    folder = _native.QuantisedFolder(os.fsencode(path))
    if folder.has_moved_taps:
        raise InputError(
            f"{path}: mlx-lm has rearranged this model's weights, and {who} reads only transformers' layout; "
            "if the family is a built-in one, use --reference builtin"
        )
    plain = folder.plain
    files = {file: safe_open(os.fsdecode(file), "pt") for file in set(plain.values())}
    tensors: dict[str, Any] = {name: files[file].get_slice(name) for name, file in plain.items()}
    for name, (shape, first, _) in folder.quantised.items():
        like = torch.empty(shape, dtype=torch.float32, device="meta")
        numbers = torch.arange(first, first + like.numel() // shape[-1]).view(*shape[:-1], 1)
        rows = Rows.of(folder, numbers, len(shape) - 1, like)
        stack = name.removesuffix(".weight")
        if (
            f"{stack}_bias" in plain
        ):  # gpt-oss has its experts as [inputs, outputs], unless they are in MXFP4.
            tensors[stack] = rows.mT
        else:
            tensors[name] = rows
    return tensors
