"""Hugging Face transformers as an engine."""

import contextlib
import copy
import inspect
import json
import sys
import traceback
from collections.abc import Container, Iterator
from typing import Any

import torch
import transformers
from packaging.version import Version

from ._engine import EngineConfig, EngineInfo, Generation, Tap
from ._errors import AdapterError, InputError, describe
from ._transformers_taps import (
    DELTA_NET,
    MAMBA,
    SHORT_CONV,
    Part,
    all_parts,
    call_engine,
    parts_of,
    rope_frequencies,
    tap_activations,
    tap_logits,
    tap_states,
)

__all__ = ["TransformersEngine"]

_OLDEST = (5, 17)
# The first release that normalises each of Granite's Mamba groups alone. The version decides, rather than a
# trial of the norm, so that a later release that lost the groups again would not be excused.
_MAMBA_GROUPS_SINCE = (5, 23)

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_OPTIONS = {"device": "cpu", "attention": "sdpa", "experts": "grouped_mm"}
_CHOICES = {"attention": ["sdpa", "eager"], "experts": ["grouped_mm", "batched_mm", "eager"]}


def _release() -> tuple[int, ...]:
    return Version(transformers.__version__).release


@contextlib.contextmanager
def _own_failures() -> Iterator[None]:
    """Turns each exception into an AdapterError, except those from inside `call_engine`."""
    try:
        yield
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        ours = [frame for frame in frames if frame.f_globals.get("__package__") == __package__]
        if ours[-1].f_code is call_engine.__code__:
            raise
        raise AdapterError(
            f"{describe(error)}; it may not know transformers {transformers.__version__}, or a patch to it"
        ) from error


def _require_known_layers(model: Any) -> None:
    """Each layer must have at most one mixer and one MLP, since their tensors are named for that."""
    layers = getattr(model.get_decoder(), "layers", [])
    found = [[part.sublayer for part, _, _ in parts_of(layer)] for layer in layers]
    if not found or any(not names or len(set(names)) < len(names) for names in found):
        raise InputError(f"the transformers engine does not know the layers of {model.config.model_type}")


def _device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"engine option device={name}: expected cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"engine option device={name}: torch finds {torch.cuda.device_count()} GPUs")
    return device


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    logging: Any = transformers.utils.logging
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _experts(config: EngineConfig) -> str | None:
    """torch's grouped_mm takes only rows that are multiples of 16 bytes."""
    sizes = transformers.AutoConfig.from_pretrained(config.model).get_text_config()
    if not getattr(sizes, "moe_intermediate_size", None):
        return None
    widths = sizes.hidden_size, sizes.moe_intermediate_size
    aligned = all(width * _DTYPES[config.precision].itemsize % 16 == 0 for width in widths)
    chosen = config.options.get("experts", "grouped_mm" if aligned else "eager")
    if chosen == "grouped_mm" and not aligned:
        raise InputError(
            "engine option experts=grouped_mm: this model's experts have rows that are no multiple of 16 "
            "bytes; use experts=eager"
        )
    return chosen


def _load(config: EngineConfig) -> Any:
    if not config.model.is_dir():
        raise InputError(f"{config.model}: the transformers engine takes a Hugging Face folder, not a file")
    family = json.loads((config.model / "config.json").read_text()).get("model_type", "an unnamed type")
    if family not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"the transformers engine runs the families that transformers {transformers.__version__} ships, "
            f"not {family}"
        )
    for key in config.options:
        if key not in _OPTIONS:
            raise InputError(f"the transformers engine has no option {key}; it has {', '.join(_OPTIONS)}")
    options = {**_OPTIONS, **config.options}
    for key, (*others, last) in _CHOICES.items():
        if options[key] not in (*others, last):
            raise InputError(f"engine option {key}={options[key]}: expected {', '.join(others)} or {last}")
    device = _device(options["device"])
    with _no_progress_bars():
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            config.model,
            dtype=_DTYPES[config.precision],
            attn_implementation=options["attention"],
            experts_implementation=_experts(config),
            output_loading_info=True,
            trust_remote_code=False,
        )
    if missing := sorted(loading["missing_keys"]):  # it has filled them with random numbers
        raise InputError(
            f"{config.model}: transformers {transformers.__version__} cannot load this model: it finds no "
            f"{missing[0]}" + (f", nor {len(missing) - 1} more tensors" if missing[1:] else "")
        )
    return model.to(device)


def _scans_in_tf32(parts: Container[Part]) -> bool:
    """On a GPU, transformers leaves a chunked scan to these packages if it could import them.

    Their kernels are in Triton, which multiplies f32 matrices in TF32 whatever torch is told.
    """
    packages = {DELTA_NET: "fla", MAMBA: "mamba_ssm"}
    return any(part in parts and package in sys.modules for part, package in packages.items())


def _can_roll_back(model: Any, context: int) -> bool:
    """A recurrent or conv state cannot be cropped, and nor can a sliding cache once it is full."""
    if not all_parts(model).keys().isdisjoint({DELTA_NET, MAMBA, SHORT_CONV}):
        return False
    layers = transformers.DynamicCache(config=model.config).layers
    return all(context < layer.sliding_window for layer in layers if hasattr(layer, "sliding_window"))


def _describe(model: Any, context: int) -> EngineInfo:
    if model.dtype not in _NAMES:
        raise InputError(f"the transformers engine runs in {', '.join(_DTYPES)}, not {model.dtype}")
    dtype, on_gpu = _NAMES[model.dtype], model.device.type == "cuda"
    precision: dict[str, Any] = {
        "activations": dtype,
        "weights": dtype,
        "accumulate": "f32",
        "recurrent_state": "f32",
    }
    if on_gpu and dtype == "f32" and torch.backends.cuda.matmul.allow_tf32:
        precision["matmul_input"] = "tf32"
    # from_pretrained leaves the RoPE frequencies in f32, but a later .to(dtype) rounds them.
    frequencies = {_NAMES.get(buffer.dtype, "f32") for buffer in rope_frequencies(model)}
    conventions = [f"rope-frequencies-{name}" for name in sorted(frequencies - {"f32"})]
    parts = all_parts(model)
    if mamba := parts.get(MAMBA):
        precision["chunk"] = mamba.chunk_size
        granite = model.config.model_type == "granitemoehybrid"
        if granite and _release() < _MAMBA_GROUPS_SINCE and mamba.n_groups > 1:
            conventions.append("mamba-norm-whole")
    if on_gpu and dtype == "f32" and _scans_in_tf32(parts):
        precision["prefill"] = {"stages": {"scan": {"matmul_input": "tf32"}}}
    return EngineInfo(
        name=f"transformers {transformers.__version__}",
        gpu=torch.cuda.get_device_name(model.device) if on_gpu else None,
        precision=precision,
        conventions=conventions,
        max_rollback=None if _can_roll_back(model, context) else 0,
        adapter=True,
    )


class TransformersEngine:
    """The engine named "transformers". Each sequence has a DynamicCache of its own.

    `model` is a causal language model that is loaded already, from the checkpoint that is being checked.
    It is run as it is: its own type and device take the place of `config`'s precision and options.
    """

    def __init__(self, config: EngineConfig, model: torch.nn.Module | None = None) -> None:
        if _release() < _OLDEST:
            raise InputError(
                f"the transformers engine needs transformers {'.'.join(map(str, _OLDEST))} or later, and "
                f"{transformers.__version__} is installed; run `pip install --upgrade transformers`"
            )
        self.model: Any = _load(config) if model is None else model
        _require_known_layers(self.model)
        # transformers is renaming this argument, and ignores one that it does not know.
        parameters = inspect.signature(type(self.model).forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"
        self.info = _describe(self.model, config.context)
        self._taps = config.taps
        self._caches: dict[int, Any] = {}
        self._snapshots: dict[int, Any] = {}

    @_own_failures()
    def eval(self, seq: int, tokens: list[int], tap: Tap) -> None:
        with torch.no_grad(), self._tapped(tap):
            cache = self._cache(seq)
            inputs = {"input_ids": self._batch(tokens), self._cache_argument: cache}
            output = call_engine(self.model, **inputs, use_cache=True)
        if not any(value is cache for value in (output if isinstance(output, tuple) else output.values())):
            raise TypeError(f"the model did not take its cache from the argument {self._cache_argument}")

    @_own_failures()
    def states(self, seq: int, tap: Tap) -> None:
        tap_states(self._cache(seq), self.model, tap)

    def reset(self, seq: int) -> None:
        self._caches.pop(seq, None)

    @_own_failures()
    def fork(self, seq: int, source: int) -> None:
        self._caches[seq] = copy.deepcopy(self._cache(source))

    @_own_failures()
    def save(self, seq: int, snapshot: int) -> None:
        self._snapshots[snapshot] = copy.deepcopy(self._cache(seq))

    @_own_failures()
    def restore(self, seq: int, snapshot: int) -> None:
        self._caches[seq] = copy.deepcopy(self._snapshots[snapshot])

    @_own_failures()
    def rollback(self, seq: int, count: int) -> None:
        call_engine(self._cache(seq).crop, -count)

    @_own_failures()
    def generate(self, request: Generation) -> list[int]:
        """Runs transformers' own loop, and reports each forward pass that it makes."""

        def report(_module: object, _args: object, kwargs: dict[str, Any], _output: object) -> None:
            request.did("eval", tokens=kwargs["input_ids"][0])

        self.reset(request.seq)
        request.did("reset")
        prompt = self._batch(request.prompt)
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._tapped(request.tap))
            undo.callback(self.model.register_forward_hook(report, with_kwargs=True).remove)
            # A checkpoint's own settings may sample, penalise repeats or stop early.
            undo.callback(setattr, self.model, "generation_config", self.model.generation_config)
            self.model.generation_config = transformers.GenerationConfig(
                do_sample=False,
                max_new_tokens=request.max_tokens,
                eos_token_id=request.stop or None,
                pad_token_id=0,
            )
            inputs = {
                "attention_mask": torch.ones_like(prompt),
                self._cache_argument: self._cache(request.seq),
            }
            output = call_engine(self.model.generate, prompt, **inputs)
        return [int(token) for token in output[0, len(request.prompt) :]]

    def _batch(self, tokens: list[int]) -> torch.Tensor:
        return torch.tensor([tokens], device=self.model.device)

    def _cache(self, seq: int) -> Any:
        if seq not in self._caches:
            self._caches[seq] = transformers.DynamicCache(config=self.model.config)
        return self._caches[seq]

    def _tapped(self, tap: Tap) -> contextlib.AbstractContextManager[None]:
        if self._taps:
            return tap_activations(self.model, tap)
        return tap_logits(self.model, tap)
