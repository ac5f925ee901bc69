"""What the transformers engine and the PyTorch reference share: loading a model, and reading its cache."""

import contextlib
import copy
import inspect
import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from packaging.version import Version

from ._errors import InputError, describe
from ._families import BUILTIN_TYPES
from ._taps.parts import Part, decoder_of, is_known, pairs_together, parts_of

_OLDEST = (5, 17)


def release() -> tuple[int, ...]:
    return Version(transformers.__version__).release


def require_release(who: str) -> None:
    if release() < _OLDEST:
        raise InputError(
            f"{who} needs transformers {'.'.join(map(str, _OLDEST))} or later, and "
            f"{transformers.__version__} is installed; run `pip install --upgrade transformers`"
        )


@contextlib.contextmanager
def no_progress_bars() -> Iterator[None]:
    logging: Any = transformers.utils.logging
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For passes and configs that are only tried, on which transformers has nothing useful to say."""
    logging: Any = transformers.utils.logging
    with contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        undo.enter_context(no_progress_bars())
        yield


def read_config(folder: Path, who: str, trusted: bool) -> Any:
    """`who` is what a message calls the user of the model. A checkpoint's own code runs only if `trusted`."""
    if not folder.is_dir():
        raise InputError(f"{folder}: {who} takes a Hugging Face folder, not a file")
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        family = settings.get("model_type", "an unnamed type")
        if family in transformers.CONFIG_MAPPING or (trusted and "auto_map" in settings):
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    except Exception as error:  # A config's class raises whatever it likes.
        raise InputError(f"{folder / 'config.json'}: {describe(error)}") from error
    hint = "; to run the code that the checkpoint brings, add --trust-remote-code" * ("auto_map" in settings)
    raise InputError(
        f"{who} runs the families that transformers {transformers.__version__} ships, not {family}{hint}"
    )


def class_for(config: Any) -> Any:
    """A few text models are listed only among those that also take images."""
    kind = type(config)
    is_other = (
        kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and config.model_type in BUILTIN_TYPES
    )
    return transformers.AutoModelForImageTextToText if is_other else transformers.AutoModelForCausalLM


def _beside_text(model: Any) -> dict[str, Any]:
    """The tensors of a multimodal model that a pass of text never reads, by name."""
    if model.config.get_text_config() is model.config or model.config.model_type not in BUILTIN_TYPES:
        return {}
    text = decoder_of(model), model.get_output_embeddings()
    read = {id(x) for module in text for x in module.state_dict(keep_vars=True).values()}
    return {name: x for name, x in model.state_dict(keep_vars=True).items() if id(x) not in read}


def quantisation_of(folder: Path) -> str | None:
    """The method that a folder's settings name, if they say that it is quantised."""
    settings = json.loads((folder / "config.json").read_bytes())
    for each in (settings, settings.get("text_config") or {}):
        if each.get("quantization"):
            return "MLX"
        if (own := each.get("quantization_config") or each.get("compression_config")) is not None:
            return str(own.get("quant_method", "an unnamed method") if isinstance(own, dict) else own)
    return "modelopt" if (folder / "hf_quant_config.json").exists() else None


def _from_tensors(config: Any, trusted: bool, tensors: dict[str, Any], **options: Any) -> Any:
    """transformers is not told that they were quantised."""
    config = copy.deepcopy(config)
    for each in (config, config.get_text_config()):
        for key in ("quantization", "quantization_config", "compression_config"):
            vars(each).pop(key, None)
    with torch.device("meta"):
        empty = class_for(config).from_config(copy.deepcopy(config), trust_remote_code=trusted)
    own = config if isinstance(config, type(empty.config)) else config.get_text_config()
    return type(empty).from_pretrained(None, config=own, state_dict=dict(tensors), **options)


def load_pretrained(
    folder: Path, config: Any, trusted: bool, tensors: dict[str, Any] | None = None, **options: Any
) -> Any:
    """`config` is the folder's, from `read_config`. Any `tensors` take the place of its files."""
    # A text model that is loaded without its wrapper would not see the wrapper's setting.
    if config.get_text_config() is not config and getattr(config, "tie_word_embeddings", False):
        options["config"] = copy.deepcopy(config)
        options["config"].get_text_config().tie_word_embeddings = True
    options["output_loading_info"] = True
    with no_progress_bars():
        if tensors is None:
            model, loading = class_for(config).from_pretrained(folder, trust_remote_code=trusted, **options)
        else:
            model, loading = _from_tensors(options.pop("config", config), trusted, tensors, **options)
    # transformers has filled whatever it did not find with random numbers.
    absent, unread = set(loading["missing_keys"]), _beside_text(model)
    if missing := sorted(absent - unread.keys()):
        raise InputError(
            f"{folder}: transformers {transformers.__version__} cannot load this model: it finds no "
            f"{missing[0]}" + (f", nor {len(missing) - 1} more tensors" if missing[1:] else "")
        )
    for name in absent:
        unread[name].data.zero_()  # so that the model has the same fingerprint each time
    return model


def has_common_names(model: Any) -> bool:
    """Whether its tensors are those of a built-in family."""
    if not {model.config.model_type, model.config.get_text_config().model_type} <= BUILTIN_TYPES:
        return False
    layers = getattr(decoder_of(model), "layers", [])
    return len(layers) > 0 and all(map(is_known, layers))


def cache_argument(model: Any) -> str:
    """transformers is renaming this argument, and ignores one that it does not know."""
    parameters = inspect.signature(type(model).forward).parameters
    return next(
        (name for name in ("cache", "cache_params", "state") if name in parameters), "past_key_values"
    )


def position_arguments(model: Any, start: int, tokens: torch.Tensor) -> dict[str, Any]:
    """A model is left to count its positions by its cache, so that this is tested too, unless it cannot.

    Bamba would start at 0 in each pass, and Nemotron-H fails if its first layer keeps no state. generate
    gives both their positions as well.
    """
    if model.config.model_type not in ("bamba", "nemotron_h"):
        return {}
    return {"position_ids": torch.arange(start, start + tokens.shape[1], device=tokens.device)[None]}


def holds(output: Any, cache: Any) -> bool:
    return any(value is cache for value in (output if isinstance(output, tuple) else output.values()))


@dataclass(frozen=True)
class State:
    """One tensor of a cache."""

    layer: int
    stage: str
    kind: str  # as a schema has it
    tensor: torch.Tensor
    view: Callable[[torch.Tensor], torch.Tensor]  # gives a tensor of that shape our axes

    @property
    def name(self) -> str:
        return f"layers.{self.layer}.{self.stage}"


def by_position(x: torch.Tensor) -> torch.Tensor:
    """From [1, head, position, size]."""
    return x[0].transpose(0, 1)


@dataclass(frozen=True)
class Cached:
    """The keys or the values of a layer of a DynamicCache."""

    stage: str
    attribute: str
    order: torch.Tensor | None = None  # picks our channels from transformers', if they differ

    def view(self, x: torch.Tensor) -> torch.Tensor:
        return by_position(x if self.order is None else x[..., self.order])


_EXPANDED = Cached("k_cache", "keys"), Cached("v_cache", "values")


def cached_by(model: Any) -> Callable[[int], tuple[Cached, Cached]]:
    """What each layer keeps as its keys and its values. Latent attention has other tensors there."""
    latent = {}
    for index, layer in enumerate(decoder_of(model).layers if has_common_names(model) else []):
        if module := parts_of(layer).get(Part.LATENT_ATTENTION):
            is_moved = getattr(module.config, "rope_interleave", False)
            order = pairs_together(module.qk_rope_head_dim) if is_moved else None
            if hasattr(module, "expand_kv"):
                latent[index] = Cached("latent_cache", "keys"), Cached("rope_cache", "values", order)
            elif order is not None:  # Older releases keep the expanded keys, whose last channels are rotary.
                own = torch.arange(module.qk_nope_head_dim)
                latent[index] = Cached("k_cache", "keys", torch.cat([own, len(own) + order])), _EXPANDED[1]
    return lambda index: latent.get(index, _EXPANDED)


def _window(x: torch.Tensor) -> torch.Tensor:
    """From [1, channel, K]. The oldest column is never read again."""
    return x[0, :, 1:].T


def _is_shaped(x: Any, *ranks: int) -> bool:
    return (
        isinstance(x, torch.Tensor)
        and x.is_floating_point()
        and x.dim() in ranks
        and x.numel() > 0
        and len(x) == 1
    )


def _numbered(states: Any) -> Iterable[tuple[int, Any]]:
    """Older releases have one state in a layer, and no dict."""
    return states.items() if isinstance(states, dict) else [(0, states)]


def states_of(cache: Any, model: Any) -> Iterator[State]:
    """Those that have a common name. A sliding cache has only the positions that the next token will see."""
    # Mamba-2 keeps [head, value, key].
    is_mamba = any(hasattr(module, "n_groups") and hasattr(module, "A_log") for module in model.modules())

    def heads(x: torch.Tensor) -> torch.Tensor:
        return x if x.dim() == 2 else x[0].mT if is_mamba and x.dim() == 4 else x[0]

    cached = cached_by(model)
    for index, layer in enumerate(getattr(cache, "layers", [])):
        for number, x in _numbered(getattr(layer, "conv_states", {})):
            if _is_shaped(x, 3) and x.shape[-1] > 1:
                yield State(index, "conv_state" + f"_{number}" * (number > 0), "window", x, _window)
        for number, x in _numbered(getattr(layer, "recurrent_states", {})):
            if _is_shaped(x, 2, 3, 4):
                yield State(index, "recurrent_state" + f"_{number}" * (number > 0), "accumulated", x, heads)
        for each in cached(index) if isinstance(layer, transformers.CacheLayerMixin) else ():
            if _is_shaped(x := getattr(layer, each.attribute), 4):
                yield State(index, each.stage, "cache", x, each.view)
