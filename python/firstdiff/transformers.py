"""Hugging Face transformers as an engine."""

import contextlib
import copy
import functools
import sys
from collections.abc import Container, Iterator, Mapping
from typing import Any, Literal

import torch
import transformers

from ._adapter import adapting, call_engine
from ._engine import EngineConfig, EngineInfo, Generation, Padding, Tap
from ._errors import InputError, describe
from ._pytorch.anatomy import Anatomy, Calls, Layout, probe_lengths, probe_tokens, watching
from ._taps.layers import sending_to, tap_activations, tap_logits
from ._taps.parts import Part, Parts, all_parts, rope_frequencies, router_of
from ._transformers_batch import Batch, Sequence, passes_for
from ._transformers_model import (
    cache_argument,
    has_common_names,
    holds,
    load_pretrained,
    position_arguments,
    read_config,
    release,
    states_of,
)
from ._transformers_quantised import is_quantiser_setting, loading_quantised, quantised_arithmetic

__all__ = ["TransformersEngine"]

# The first release that normalises each Mamba group alone in these types. The version decides, rather than a
# trial of the norm, so that a later release that lost the groups again would not be excused.
_MAMBA_GROUPS_SINCE = (5, 23)
_WITHOUT_MAMBA_GROUPS = ("bamba", "granitemoehybrid", "mamba2")

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_WHO = "the transformers engine"
_CHOICES = {
    "attention": ["sdpa", "eager"],
    "experts": ["grouped_mm", "batched_mm", "eager"],
    "names": ["common", "modules"],
    "padding": ["yes", "no"],
    "trust-remote-code": ["yes", "no"],
}
_OPTIONS = ["device", *_CHOICES]


_own_failures = functools.partial(adapting, f"transformers {transformers.__version__}")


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


def _fit_experts(model: Any, chosen: str | None) -> None:
    """torch's grouped_mm, which is transformers' default, takes only rows that are multiples of 16 bytes."""
    stacks = [x for name, x in model.named_parameters() if ".experts." in name and x.dim() == 3]
    if all(width * x.element_size() % 16 == 0 for x in stacks for width in x.shape[1:]):
        return
    if chosen == "grouped_mm":
        raise InputError(
            "engine option experts=grouped_mm: this model's experts have rows that are no multiple of 16 "
            "bytes; use experts=eager"
        )
    if chosen is None:
        model.set_experts_implementation("eager")


def _require_options(options: Mapping[str, str]) -> None:
    for key, value in options.items():
        if key not in _OPTIONS:
            raise InputError(f"{_WHO} has no option {key}; it has {', '.join(_OPTIONS)}")
        if key in _CHOICES and value not in _CHOICES[key]:
            *others, last = _CHOICES[key]
            raise InputError(f"engine option {key}={value}: expected {', '.join(others)} or {last}")


def _load(config: EngineConfig) -> Any:
    trusted = config.options.get("trust-remote-code") == "yes"
    settings = read_config(config.model, _WHO, trusted)
    device = _device(config.options.get("device", "cpu"))
    with loading_quantised(config.model, settings, _WHO):
        model = load_pretrained(
            config.model,
            settings,
            trusted,
            dtype=_DTYPES[config.precision],
            attn_implementation=config.options.get("attention"),
            experts_implementation=config.options.get("experts"),
        )
    _fit_experts(model, config.options.get("experts"))
    return model.to(device)


def _scans_in_tf32(parts: Parts) -> bool:
    """On a GPU, transformers leaves a chunked scan to these packages if it could import them.

    Their kernels are in Triton, which multiplies f32 matrices in TF32 whatever torch is told.
    """
    packages = {Part.DELTA_NET: "fla", Part.MAMBA2: "mamba_ssm"}
    return any(part in parts and package in sys.modules for part, package in packages.items())


def _can_roll_back(cache: Any, context: int) -> bool:
    """A recurrent or conv state cannot be cropped, and nor can a sliding cache once it is full."""
    return cache is not None and all(
        isinstance(layer, transformers.DynamicLayer)
        and not hasattr(layer, "conv_states")
        and context < getattr(layer, "sliding_window", context + 1)
        for layer in cache.layers
    )


def _require_common_cache() -> None:
    if not hasattr(transformers.cache_utils, "LinearAttentionLayer"):
        raise InputError(
            f"{_WHO} needs a release whose DynamicCache holds recurrent states, such as 5.6 or later, and "
            f"{transformers.__version__} is installed; run `pip install --upgrade transformers`"
        )


def _refuse_own_cache(model: Any) -> None:
    """In older releases, OLMo Hybrid has a class of its own, and would fail on a DynamicCache."""
    source = sys.modules[type(model).__module__]
    for name, kind in vars(source).items() if source.__name__.startswith("transformers.") else ():
        if name.endswith("DynamicCache") and getattr(kind, "__module__", "") == source.__name__:
            raise InputError(
                f"{_WHO} cannot read {name}, which {model.config.model_type} has in transformers "
                f"{transformers.__version__}; run `pip install --upgrade transformers`"
            )


def _type_of_recurrent_state(dtype: torch.dtype) -> str:
    """Older releases' cache rounds it to the type of the conv state."""
    layer = transformers.cache_utils.LinearAttentionLayer()
    layer.update_conv_state(torch.zeros(1, 1, 2, dtype=dtype))
    return _NAMES[layer.update_recurrent_state(torch.zeros(1, 1, 1)).dtype]


def _describe(model: Any, can_roll_back: bool) -> EngineInfo:
    quantised = quantised_arithmetic(model, _WHO)
    # model.dtype is that of the first weight, which may be one of the few that are kept in f32.
    types = (x.dtype for name, x in model.named_parameters() if not is_quantiser_setting(name))
    usual = min(types, key=lambda each: each.itemsize)
    if usual not in _NAMES:
        raise InputError(f"the transformers engine runs in {', '.join(_DTYPES)}, not {usual}")
    dtype, on_gpu = _NAMES[usual], model.device.type == "cuda"
    precision: dict[str, Any] = {
        "activations": dtype,
        "weights": dtype,
        "accumulate": "f32",
        "recurrent_state": _type_of_recurrent_state(usual),
        **quantised,
    }
    if on_gpu and dtype == "f32" and torch.backends.cuda.matmul.allow_tf32:
        precision["matmul_input"] = "tf32"
    # from_pretrained leaves the RoPE frequencies in f32, but a later .to(dtype) rounds them.
    frequencies = {_NAMES.get(buffer.dtype, "f32") for buffer in rope_frequencies(model)}
    conventions = [f"rope-frequencies-{name}" for name in sorted(frequencies - {"f32"})]
    parts = all_parts(model) if has_common_names(model) else {}
    if mamba := parts.get(Part.MAMBA2):
        precision["chunk"] = mamba.chunk_size
        is_whole = model.config.model_type in _WITHOUT_MAMBA_GROUPS and release() < _MAMBA_GROUPS_SINCE
        if is_whole and mamba.n_groups > 1:
            conventions.append("mamba-norm-whole")
    if (experts := parts.get(Part.EXPERTS)) and dtype != "f32":
        matrices = [weight for weight in router_of(experts).parameters() if weight.dim() == 2]
        if matrices and matrices[0].dtype == torch.float32:  # Some models keep their routers so.
            precision["stages"] = {"router": {"weights": "f32"}}
    if on_gpu and dtype == "f32" and _scans_in_tf32(parts):
        precision["prefill"] = {"stages": {"scan": {"matmul_input": "tf32"}}}
    return EngineInfo(
        name=f"transformers {transformers.__version__}",
        gpu=torch.cuda.get_device_name(model.device) if on_gpu else None,
        precision=precision,
        conventions=conventions,
        max_rollback=None if can_roll_back else 0,
        adapter=True,
    )


class TransformersEngine:
    """The engine named "transformers". Each sequence has a DynamicCache of its own.

    `model` is a causal language model that is loaded already, from the checkpoint that is being checked.
    It is run as it is: its own type and device take the place of `config`'s precision and options.
    """

    def __init__(self, config: EngineConfig, model: torch.nn.Module | None = None) -> None:
        _require_common_cache()
        _require_options(config.options)
        self.model: Any = _load(config) if model is None else model
        self._cache_argument = cache_argument(self.model)
        self._taps = config.taps
        self._sequences: dict[int, Sequence] = {}
        self._snapshots: dict[int, Sequence] = {}
        self._caching: Literal["given", "own", "none"] = "given"
        self._anatomy: Anatomy | None = None
        self._has_states = True
        is_common = has_common_names(self.model)
        if config.options.get("names") == "common" and not is_common:
            raise InputError(
                f"engine option names=common: {self.model.config.model_type} is not a built-in family"
            )
        if is_common:
            _refuse_own_cache(self.model)
        if not is_common or config.options.get("names") == "modules":
            from ._native import common_stages

            self._probe(common_stages() if is_common else ())
        if self._caching != "given":
            vars(self)["generate"] = None  # Its loop would not use the sequence's cache.
        if self._anatomy or not is_common:  # Where a module's tensor has the batch's axis is not known.
            vars(self).update(eval_batch=None, eval_padded=None)
        if config.options.get("padding") == "no":
            vars(self)["eval_padded"] = None
        self.info = _describe(self.model, _can_roll_back(self._new_sequence().cache, config.context))

    def _probe(self, taken: Container[str]) -> None:
        """Finds out by a few passes how the model takes a cache, and which of its modules can be tapped."""

        def watch(sequence: Sequence, count: int) -> Calls:
            with watching(self.model) as calls:
                self._forward(sequence, probe_tokens(count))
            return calls

        for self._caching in ("given", "own", "none"):
            try:
                passes = {}
                for length in probe_lengths(self.model):
                    passes[length] = watch(sequence := self._new_sequence(), length)
                if self._caching != "none":
                    passes[1] = watch(sequence, 1)
                break
            except Exception as error:  # A model's code raises whatever it likes.
                if self._caching == "none":
                    raise InputError(
                        f"{_WHO} cannot run {self.model.config.model_type}: {describe(error)}"
                    ) from error
        try:
            self._anatomy = Anatomy(self.model, passes, taken)
        except InputError:  # Its logits can still be recorded.
            self._taps = False
        layers = len(self._anatomy.layers) if self._anatomy else 0
        self._has_states = self._caching == "given" and all(
            each.layer < layers for each in states_of(sequence.cache, self.model)
        )

    def _forward(self, sequence: Sequence, tokens: list[int]) -> None:
        """A model without a cache is given the whole sequence again."""
        start = len(sequence.tokens)
        sequence.append(tokens)
        with torch.no_grad():
            if self._caching == "none":
                call_engine(self.model, input_ids=self._batch(sequence.tokens), use_cache=False)
                return
            inputs = {"input_ids": self._batch(tokens), self._cache_argument: sequence.cache}
            inputs |= position_arguments(self.model, start, inputs["input_ids"])
            output = call_engine(self.model, **inputs, use_cache=True)
        if self._caching == "own":
            sequence.cache = next(
                output[key] for key in (self._cache_argument, "cache", "past_key_values") if key in output
            )
        else:
            self._require_held(output, sequence.cache)

    def _require_held(self, output: Any, cache: Any) -> None:
        if not holds(output, cache):
            raise TypeError(f"the model did not take its cache from the argument {self._cache_argument}")

    def _forward_batch(
        self, tokens: Mapping[int, list[int]], taps: Mapping[int, Tap], padding: Padding | None
    ) -> None:
        batch = Batch([self._sequence(seq) for seq in tokens], list(tokens.values()), padding)
        inputs = {**batch.inputs(self.model), self._cache_argument: batch.cache}
        with torch.no_grad(), self._tapped(batch.splitting([taps[seq] for seq in tokens])):
            output = call_engine(self.model, **inputs, use_cache=True)
        self._require_held(output, batch.cache)
        batch.finish()

    @_own_failures()
    def eval(self, seq: int, tokens: list[int], tap: Tap) -> None:
        def last_rows(name: str, value: Any, /) -> None:
            tap(name, (value[0] if name == "logits" else value)[-len(tokens) :])

        if not all(self._sequence(seq).real):  # Its cache holds pads, which need their mask.
            self._forward_batch({seq: tokens}, {seq: tap}, None)
            return
        with self._tapped(last_rows if self._caching == "none" else tap):
            self._forward(self._sequence(seq), tokens)

    @_own_failures()
    def eval_batch(self, tokens: Mapping[int, list[int]], taps: Mapping[int, Tap]) -> None:
        for together in passes_for({seq: self._sequence(seq) for seq in tokens}, tokens):
            self._forward_batch({seq: tokens[seq] for seq in together}, taps, None)

    @_own_failures()
    def eval_padded(self, tokens: Mapping[int, list[int]], taps: Mapping[int, Tap], padding: Padding) -> None:
        self._forward_batch(tokens, taps, padding)

    @_own_failures()
    def states(self, seq: int, tap: Tap) -> None:
        sequence = self._sequence(seq)
        for state in states_of(sequence.cache, self.model) if self._has_states else ():
            value = state.view(state.tensor)
            tap(state.name, sequence.without_pads(value) if state.kind == "cache" else value)

    def reset(self, seq: int) -> None:
        self._sequences.pop(seq, None)

    @_own_failures()
    def fork(self, seq: int, source: int) -> None:
        self._sequences[seq] = copy.deepcopy(self._sequence(source))

    @_own_failures()
    def save(self, seq: int, snapshot: int) -> None:
        self._snapshots[snapshot] = copy.deepcopy(self._sequence(seq))

    @_own_failures()
    def restore(self, seq: int, snapshot: int) -> None:
        self._sequences[seq] = copy.deepcopy(self._snapshots[snapshot])

    @_own_failures()
    def rollback(self, seq: int, count: int) -> None:
        sequence = self._sequence(seq)
        call_engine(sequence.cache.crop, -sequence.truncate(count))

    @_own_failures()
    def generate(self, request: Generation) -> list[int]:
        """Runs transformers' own loop, and reports each forward pass that it makes."""

        def reset() -> None:
            self.reset(request.seq)
            request.did("reset")

        def begin(_module: object, _args: object, kwargs: dict[str, Any]) -> None:
            # Where LongRoPE changes its frequencies, Phi-3 drops the cache and runs all its tokens again.
            if kwargs.get(self._cache_argument) is None:
                reset()

        def report(_module: object, _args: object, kwargs: dict[str, Any], output: Any) -> None:
            if kwargs.get(self._cache_argument) is None:
                self._sequence(request.seq).cache = next(
                    x for x in output.values() if isinstance(x, transformers.Cache)
                )
            self._sequence(request.seq).append(kwargs["input_ids"][0].tolist())
            request.did("eval", tokens=kwargs["input_ids"][0])

        reset()
        prompt = self._batch(request.prompt)
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._tapped(request.tap))
            undo.callback(self.model.register_forward_pre_hook(begin, with_kwargs=True).remove)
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
                self._cache_argument: self._sequence(request.seq).cache,
            }
            output = call_engine(self.model.generate, prompt, **inputs)
        return [int(token) for token in output[0, len(request.prompt) :]]

    def _batch(self, tokens: list[int]) -> torch.Tensor:
        return torch.tensor([tokens], device=self.model.device)

    def _new_sequence(self) -> Sequence:
        return Sequence(
            [], transformers.DynamicCache(config=self.model.config) if self._caching == "given" else None
        )

    def _sequence(self, seq: int) -> Sequence:
        if seq not in self._sequences:
            self._sequences[seq] = self._new_sequence()
        return self._sequences[seq]

    @contextlib.contextmanager
    def _tapped(self, tap: Tap) -> Iterator[None]:
        tokens = 0  # of the pass

        def send(name: str, x: torch.Tensor, layout: Layout) -> None:
            nonlocal tokens
            rows = layout.by_token(x).reshape(-1, *layout.row)
            tokens = len(rows) if name == "embed" else tokens
            # In generate, Gemma 4 takes only the last token through the layers that keep no cache.
            if len(rows) >= tokens or not name.startswith("layers."):
                tap(name, rows)

        with contextlib.ExitStack() as undo:
            anatomy = self._anatomy
            if self._taps and anatomy:
                undo.enter_context(anatomy.tapping(self.model, anatomy.modules + anatomy.frame, send))
            elif self._taps:
                undo.enter_context(tap_activations(self.model, sending_to(tap)))
            undo.enter_context(tap_logits(self.model, tap))
            yield
