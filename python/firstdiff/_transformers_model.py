"""What the transformers engine and the PyTorch reference share: loading a model, and reading its cache."""

import contextlib
import inspect
import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from packaging.version import Version

from ._errors import InputError, describe
from ._transformers_taps import parts_of

_OLDEST = (5, 17)
# They are listed here since the bundle for a GPU runs the engine without the extension module.
BUILTIN_TYPES = frozenset(
    [
        "gemma3",
        "gemma3_text",
        "granitemoehybrid",
        "lfm2",
        "llama",
        "mistral",
        "nemotron_h",
        "qwen2",
        "qwen3",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_5_moe_text",
        "qwen3_5_text",
    ]
)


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


def load_pretrained(folder: Path, trusted: bool, **options: Any) -> Any:
    with no_progress_bars():
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True, trust_remote_code=trusted, **options
        )
    if missing := sorted(loading["missing_keys"]):  # it has filled them with random numbers
        raise InputError(
            f"{folder}: transformers {transformers.__version__} cannot load this model: it finds no "
            f"{missing[0]}" + (f", nor {len(missing) - 1} more tensors" if missing[1:] else "")
        )
    return model


def has_common_names(model: Any) -> bool:
    """Whether its tensors are those of a built-in family, whose layers have at most one mixer and one MLP."""
    if model.config.model_type not in BUILTIN_TYPES:
        return False
    layers = getattr(model.get_decoder(), "layers", [])
    found = [[part.sublayer for part, _, _ in parts_of(layer)] for layer in layers]
    return bool(found) and all(names and len(set(names)) == len(names) for names in found)


def cache_argument(model: Any) -> str:
    """transformers is renaming this argument, and ignores one that it does not know."""
    parameters = inspect.signature(type(model).forward).parameters
    return next(
        (name for name in ("cache", "cache_params", "state") if name in parameters), "past_key_values"
    )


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


def states_of(cache: Any, model: Any) -> Iterator[State]:
    """Those that have a common name. A sliding cache has only the positions that the next token will see."""
    # Mamba-2 keeps [head, value, key].
    is_mamba = any(hasattr(module, "n_groups") and hasattr(module, "A_log") for module in model.modules())

    def heads(x: torch.Tensor) -> torch.Tensor:
        return x if x.dim() == 2 else x[0].mT if is_mamba and x.dim() == 4 else x[0]

    for index, layer in enumerate(getattr(cache, "layers", [])):
        for number, x in getattr(layer, "conv_states", {}).items():
            if _is_shaped(x, 3) and x.shape[-1] > 1:
                yield State(index, "conv_state" + f"_{number}" * (number > 0), "window", x, _window)
        for number, x in getattr(layer, "recurrent_states", {}).items():
            if _is_shaped(x, 2, 3, 4):
                yield State(index, "recurrent_state" + f"_{number}" * (number > 0), "accumulated", x, heads)
        for stage, attribute in (("k_cache", "keys"), ("v_cache", "values")):
            if isinstance(layer, transformers.CacheLayerMixin) and _is_shaped(
                x := getattr(layer, attribute), 4
            ):
                yield State(index, stage, "cache", x, by_position)
