"""What the transformers engine makes of a quantised model.

It runs one whose weights transformers dequantises. Kernels that take quantised weights are refused, since the
engine can neither tap them nor tell how they round.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ._errors import InputError, describe
from ._taps.parts import decoder_of
from ._transformers_model import quantisation_of, quietly

_DEQUANTISED = ("fp8", "mxfp4")  # on request; compressed-tensors does so at its first pass


@contextlib.contextmanager
def loading_quantised(folder: Path, config: Any, who: str) -> Iterator[None]:
    """Asks in `config` for dequantised weights. A failure to load them is the input's."""
    method = quantisation_of(folder)
    if method is None:
        yield
        return
    if method not in (*_DEQUANTISED, "compressed-tensors"):
        raise InputError(
            f"{folder}: {who} runs weights that transformers can dequantise (fp8, mxfp4 and "
            f"compressed-tensors), not those of {method}"
        )
    for each in (config, config.get_text_config()):
        if method in _DEQUANTISED and getattr(each, "quantization_config", None):
            each.quantization_config["dequantize"] = True
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Mostly a package that is not installed.
        raise InputError(
            f"{folder}: transformers cannot load its {method} weights: {describe(error)}"
        ) from error


def is_quantiser_setting(name: str) -> bool:
    """Of a parameter that compressed-tensors leaves beside a weight."""
    own = name.rpartition(".")[2]
    return own.startswith(("weight_", "input_")) and own.endswith(
        ("_scale", "_zero_point", "_shape", "_g_idx")
    )


def _input_format(module: Any, path: str, who: str) -> str | None:
    """The value of `matmul_input` for what compressed-tensors does to a module's input."""
    scheme = getattr(module, "quantization_scheme", None)
    if scheme is None or not getattr(module, "quantization_enabled", True):
        return None
    own = scheme.input_activations
    if own is None and scheme.output_activations is None:
        return None
    if (
        isinstance(module, torch.nn.Linear)
        and scheme.output_activations is None
        and (own.num_bits, own.symmetric, own.dynamic) == (8, True, True)
        and own.strategy in ("token", "group")
    ):
        return f"{'fp8_e4m3' if own.type == 'float' else 'int8'}:{own.group_size or 'row'}"
    raise InputError(
        f"{who} cannot declare how the activations of {path} are quantised: it knows only a product's "
        "input in 8 bits, with a dynamic scale for each token or group"
    )


def quantised_arithmetic(model: Any, who: str) -> dict[str, Any]:
    """The keys that its declaration of precision needs."""
    if any(hasattr(module, "quantization_scheme") for module in model.modules()):
        with torch.no_grad(), quietly():
            model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=model.device), use_cache=False)
    for name, x in model.state_dict().items():
        is_matrix = name.endswith(("weight", "weight_packed", "_proj", "_blocks")) and hasattr(x, "dtype")
        if is_matrix and (not x.dtype.is_floating_point or x.dtype.itemsize == 1):
            raise InputError(f"{who} runs dequantised weights, but {name} is {x.dtype}")
    formats = {module: _input_format(module, path, who) for path, module in model.named_modules()}
    if not any(formats.values()):
        return {}
    layers: dict[str, Any] = {}
    for index, layer in enumerate(getattr(decoder_of(model), "layers", [])):
        own = {formats.pop(module) for module in layer.modules() if isinstance(module, torch.nn.Linear)} - {
            None
        }
        if len(own) > 1:
            raise InputError(
                f"{who} cannot declare that layer {index} has inputs in {' and '.join(map(str, own))}"
            )
        layers |= {str(index): {"matmul_input": each} for each in own}
    if any(formats.values()):
        raise InputError(f"{who} cannot declare a quantised input of a product outside the layers")
    return {"layers": layers}
