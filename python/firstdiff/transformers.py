"""Hugging Face transformers as an engine."""

import contextlib
import copy
import json
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ._engine import EngineConfig, EngineInfo, Generation, Tap
from ._errors import InputError
from ._transformers_taps import tap_activations, tap_logits, tap_states

__all__ = ["TransformersEngine"]

_FAMILIES = ("qwen3_5", "qwen3", "qwen2", "llama", "qwen3_5_moe", "granitemoehybrid", "lfm2")
_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_OPTIONS = {"device": "cpu", "attention": "sdpa", "experts": "grouped_mm"}
_CHOICES = {"attention": ["sdpa", "eager"], "experts": ["grouped_mm", "batched_mm", "eager"]}


def _family(model_type: str) -> str:
    family = model_type.removesuffix("_text")
    if family not in _FAMILIES:
        raise InputError(f"the transformers engine runs {', '.join(_FAMILIES)}, not {model_type}")
    return family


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


def _load(config: EngineConfig) -> Any:
    if not config.model.is_dir():
        raise InputError(f"{config.model}: the transformers engine takes a Hugging Face folder, not a file")
    family = _family(
        json.loads((config.model / "config.json").read_text()).get("model_type", "an unnamed type")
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
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            config.model,
            dtype=_DTYPES[config.precision],
            attn_implementation=options["attention"],
            experts_implementation=options["experts"] if family == "qwen3_5_moe" else None,
        )
    return model.to(device)


def _describe(model: Any) -> EngineInfo:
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
    rope = model.model.rotary_emb
    frequencies = "f32" if rope is None else _NAMES.get(rope.inv_freq.dtype, "f32")
    conventions = [] if frequencies == "f32" else [f"rope-frequencies-{frequencies}"]
    parts = {name: part for layer in model.model.layers for name, part in layer.named_children()}
    if "mamba" in parts:
        precision["chunk"] = parts["mamba"].chunk_size
        conventions.append("mamba-norm-whole")
    recurrent = not parts.keys().isdisjoint({"linear_attn", "mamba", "conv"})
    return EngineInfo(
        name=f"transformers {transformers.__version__}",
        gpu=torch.cuda.get_device_name(model.device) if on_gpu else None,
        precision=precision,
        conventions=conventions,
        max_rollback=0 if recurrent else None,  # a recurrent or conv state cannot be cropped
    )


class TransformersEngine:
    """The engine named "transformers". Each sequence has a DynamicCache of its own.

    `model` is a causal language model that is loaded already, from the checkpoint that is being checked.
    It is run as it is: its own type and device take the place of `config`'s precision and options.
    """

    def __init__(self, config: EngineConfig, model: torch.nn.Module | None = None) -> None:
        self.model: Any = _load(config) if model is None else model
        self._family = _family(self.model.config.model_type)
        self.info = _describe(self.model)
        self._taps = config.taps
        self._caches: dict[int, Any] = {}
        self._snapshots: dict[int, Any] = {}

    def eval(self, seq: int, tokens: list[int], tap: Tap) -> None:
        with torch.no_grad(), self._tapped(tap):
            self.model(input_ids=self._batch(tokens), past_key_values=self._cache(seq), use_cache=True)

    def states(self, seq: int, tap: Tap) -> None:
        tap_states(self._cache(seq), self._family, tap)

    def reset(self, seq: int) -> None:
        self._caches.pop(seq, None)

    def fork(self, seq: int, source: int) -> None:
        self._caches[seq] = copy.deepcopy(self._cache(source))

    def save(self, seq: int, snapshot: int) -> None:
        self._snapshots[snapshot] = copy.deepcopy(self._cache(seq))

    def restore(self, seq: int, snapshot: int) -> None:
        self._caches[seq] = copy.deepcopy(self._snapshots[snapshot])

    def rollback(self, seq: int, count: int) -> None:
        self._cache(seq).crop(-count)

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
            output = self.model.generate(
                prompt, attention_mask=torch.ones_like(prompt), past_key_values=self._cache(request.seq)
            )
        return [int(token) for token in output[0, len(request.prompt) :]]

    def _batch(self, tokens: list[int]) -> torch.Tensor:
        return torch.tensor([tokens], device=self.model.device)

    def _cache(self, seq: int) -> Any:
        if seq not in self._caches:
            self._caches[seq] = transformers.DynamicCache(config=self.model.config)
        return self._caches[seq]

    def _tapped(self, tap: Tap) -> contextlib.AbstractContextManager[None]:
        if self._taps:
            return tap_activations(self.model, self._family, tap)
        return tap_logits(self.model, tap)
