"""Loads a model with mlx-lm, and finds out what arithmetic it has."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten, tree_unflatten

from .._errors import InputError, describe
from .._families import BUILTIN_TYPES
from ._caches import offered
from ._mixers import is_mamba2

TYPES = {"bf16": mx.bfloat16, "f16": mx.float16, "f32": mx.float32}
TYPE_NAMES = {str(dtype): name for name, dtype in TYPES.items()}

# mlx-lm has these text models only inside their multimodal checkpoints.
_MULTIMODAL = {
    "gemma4_unified_text": "gemma4",
    "llama4_text": "llama4",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_5_text": "qwen3_5",
}
_WITHOUT_MAMBA_GROUPS = ("falcon_h1", "granitemoehybrid", "mamba2")


def read_config(folder: Path) -> dict[str, Any]:
    file = folder / "config.json"
    if not file.exists():
        raise InputError(f"{folder}: the mlx engine takes a Hugging Face or MLX folder, with a config.json")
    try:
        config = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: {getattr(error, 'strerror', None) or error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise InputError(f"{file}: it has no model_type")
    return config


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    return text if isinstance(text, dict) else config


def is_built_in(config: dict[str, Any]) -> bool:
    return {
        config["model_type"],
        text_config(config).get("model_type", config["model_type"]),
    } <= BUILTIN_TYPES


def has_gelu(config: dict[str, Any]) -> bool:
    """Gemma has it whatever its config says."""
    text = text_config(config)
    named = (str(text.get(key)) for key in ("hidden_act", "hidden_activation", "activation_function"))
    return "gemma" in config["model_type"] or any("gelu" in name for name in named)


def _arrange_layers(model: Any, kinds: list[str]) -> None:
    """mlx-lm's Qwen3.5 has attention in every Nth layer. This makes the same layers in the order given."""
    text = model.language_model
    is_linear = [kind == "linear_attention" for kind in kinds]
    if [layer.is_linear for layer in text.model.layers] != is_linear:
        make, attending = type(text.model.layers[0]), text.args.full_attention_interval - 1
        text.model.layers = [make(text.args, 0 if linear else attending) for linear in is_linear]
        # The masks are made from the caches of these layers.
        text.model.ssm_idx, text.model.fa_idx = (
            is_linear.index(x) if x in is_linear else None for x in (True, False)
        )


def _as_multimodal(config: dict[str, Any]) -> dict[str, Any]:
    """Arguments of load_model for a text-only checkpoint that mlx-lm would not load. Others need none."""
    kind = config["model_type"]
    if kind not in _MULTIMODAL or (kind == "llama4_text" and not config.get("num_local_experts")):
        return {}

    def classes(config: dict[str, Any]) -> tuple[Any, Any]:
        base, arguments = offered("_get_classes", "utils")(config)

        def make(args: Any) -> Any:
            model = base(args)
            sanitize = model.sanitize
            prefix = "model.language_model." if kind.startswith("gemma4") else "language_model.model."
            model.sanitize = lambda weights: sanitize(
                {
                    prefix + name[6:] if name.startswith("model.") else f"language_model.{name}": x
                    for name, x in weights.items()
                }
            )
            if kind.startswith("qwen3_5") and "layer_types" in config:
                _arrange_layers(model, config["layer_types"])
            return model

        return make, arguments

    return {
        "model_config": {"model_type": _MULTIMODAL[kind], "text_config": config},
        "get_model_classes": classes,
    }


def _cast(model: Any, dtype: Any) -> None:
    """As mlx_lm.convert does, which leaves a few weights in f32."""
    is_cast = getattr(model, "cast_predicate", lambda _path: True)
    weights = [
        (path, x) for path, x in tree_flatten(model.parameters()) if mx.issubdtype(x.dtype, mx.floating)
    ]
    model.update(
        tree_unflatten(
            [(path, x.astype(dtype)) for path, x in weights if is_cast(path) or dtype == mx.float32]
        )
    )


def is_quantised(model: Any) -> bool:
    return any("scales" in module for module in model.modules())


def load(folder: Path, config: dict[str, Any], precision: str, trusted: bool) -> Any:
    load_model = offered("load_model", "utils")
    # Some releases run that file without asking.
    if config.get("model_file") is not None and not trusted:
        raise InputError(
            f"{folder / 'config.json'}: model_file names code to run; if you trust it, pass the engine "
            "option trust-remote-code=yes"
        )
    arguments = _as_multimodal(config)
    if trusted and "trust_remote_code" in inspect.signature(load_model).parameters:
        arguments["trust_remote_code"] = True
    try:
        loaded = load_model(folder, **arguments)
    except MemoryError:
        raise
    except Exception as error:  # A model's code raises whatever it likes.
        why = describe(error)
        raise InputError(
            f"{folder}: mlx-lm {mlx_lm.__version__} cannot load it: {why[:300]}{'...' * (len(why) > 300)}"
        ) from error
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    # Rounding its scales would make a quantised model another one.
    if precision == "f32" or not is_quantised(model):
        _cast(model, TYPES[precision])
    mx.eval(model.parameters())
    return model


def usual_type(model: Any) -> str:
    """That of the activations: the type that most weights have."""
    sizes = dict.fromkeys(TYPES, 0)
    for _, x in tree_flatten(model.parameters()):
        if name := TYPE_NAMES.get(str(x.dtype)):
            sizes[name] += x.size
    return max(sizes, key=sizes.__getitem__)


def require_kernels(model: Any, dtype: str) -> None:
    """A kernel that MLX lacks on this device is no divergence of the model."""
    if any(type(module).__name__ == "SwitchLinear" for module in model.modules()):
        ones = mx.ones((1, 2, 2), TYPES[dtype])
        try:
            mx.eval(mx.gather_mm(ones, ones, rhs_indices=mx.array([0])))
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"MLX cannot run unquantised experts in {dtype} here ({error}); use the precision f32"
            ) from error


def gpu_name() -> str | None:
    if mx.default_device() != mx.gpu:
        return None
    info: Any = getattr(mx, "device_info", None) or getattr(mx.metal, "device_info", dict)
    return str(info().get("device_name", "MLX's GPU"))


def _is_not_truncated(settings: Any) -> bool:
    return isinstance(settings, Mapping) and (
        settings.get("truncate") is False or any(map(_is_not_truncated, settings.values()))
    )


def conventions_of(model: Any, config: dict[str, Any]) -> list[str]:
    """Each is declared only while the module lacks what the model's own formula would need."""
    found = set()
    for module in model.modules():
        kind = type(module).__name__
        if is_mamba2(module) and config["model_type"] in _WITHOUT_MAMBA_GROUPS and module.n_groups > 1:
            if "norm" in module and not hasattr(module.norm, "group_size"):
                found.add("mamba-norm-whole")
        elif kind.startswith("SuScaled") and not hasattr(module, "_short_freqs"):
            found.add("rope-long-factors")
        elif kind == "YarnRoPE" and "truncate" not in inspect.signature(type(module).__init__).parameters:
            found |= {"yarn-truncated"} if _is_not_truncated(config) else set()
    return sorted(found)
