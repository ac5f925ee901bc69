"""A model as the judge takes it: a schema, and the graph of any forward pass."""

import contextlib
import copy
import functools
import hashlib
import itertools
import json
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

from .. import _native
from .._errors import InputError, describe
from .._native import Graph
from .anatomy import Anatomy, Calls, Layout, probe_length, result_of, watching
from .dispatch import Tracing
from .recorder import Known, Recorder, Sites, Unsupported, Value, is_model_code, is_sinusoid, line_of
from .stages import Stages, exports_of, schema_of


class Caller:
    """How a model is run. This one is for a user's own, whose forward takes tokens and returns logits."""

    has_cache = False  # so `call` may go on from one

    def adapt(self, twin: torch.nn.Module) -> None:
        """Chooses the plainest of the model's implementations."""

    def call(self, twin: Any, tokens: torch.Tensor, _stages: Stages, _cache: Any) -> tuple[Any, Any]:
        """Returns what the model does, and its cache. `cache` is a copy of the pass before's, or None."""
        return twin(tokens), None

    def tapping(self, _twin: Any, _stages: Stages) -> contextlib.AbstractContextManager[None]:
        """Sends the common stages that the model has besides its layers' outputs."""
        return contextlib.nullcontext()

    def taken_names(self, _twin: Any) -> Sequence[str]:
        return ()

    def layers_in(self, _cache: Any, _twin: Any) -> list[int]:
        return []

    def conventions(self, _twin: Any) -> list[str]:
        return []


class _ExactLiterals(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """torch.tensor rounds its numbers before any operation is seen."""

    def __torch_function__(self, function: Any, _types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.tensor, torch.as_tensor) and args and not isinstance(args[0], torch.Tensor) and result.is_floating_point():
            return torch.tensor(args[0], dtype=torch.float64).to(result.dtype)
        return result


def _within_layer(path: str) -> str:
    return re.sub(r"^.*?\.\d+(\.|$)", "", path)


def _twin_of(model: torch.nn.Module, activations: torch.dtype) -> torch.nn.Module:
    """A copy whose weights say that they have this type, and only point to the real ones."""
    memo: dict[int, Any] = {}
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            raise InputError(f"{name} is stored as {weight.dtype}; give the model with its weights dequantised")
        memo[id(weight)] = Value.of(Known(weight.detach(), "the weight " + _within_layer(name), True), activations)
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() or buffer.is_complex():
            values = buffer.detach().cpu()
            known = Known(values, "the buffer " + _within_layer(name), False, is_sinusoid(values))
            memo[id(buffer)] = Value.of(known, torch.complex64 if buffer.is_complex() else torch.float32)
        else:
            memo[id(buffer)] = buffer.cpu().clone()
    return copy.deepcopy(model, memo).eval()


@contextlib.contextmanager
def _running(twin: torch.nn.Module, recorder: Recorder) -> Iterator[None]:
    """Tells the recorder which module runs. Afterwards the modules forget whatever they have kept of the pass."""
    saved = [(module, dict(vars(module)), dict(module._buffers)) for module in twin.modules()]
    try:
        with contextlib.ExitStack() as undo:
            for path, module in twin.named_modules():
                enter = functools.partial(lambda name, *_: recorder.modules.append(name), _within_layer(path))
                undo.enter_context(module.register_forward_pre_hook(enter))
                undo.enter_context(module.register_forward_hook(lambda *_: recorder.modules.__delitem__(-1)))
            with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), _ExactLiterals(), Tracing(recorder):
                yield
    finally:
        for module, attributes, buffers in saved:
            vars(module).clear()
            vars(module).update(attributes, _buffers=buffers)


def _refusal(error: Exception) -> str:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    where = next((line_of(code, line) for code, line in reversed(frames) if is_model_code(code)), "")
    why = str(error) if isinstance(error, Unsupported | InputError) else f"tracing it fails with {describe(error)}"
    return why + (f" ({where})" if where else "")


class Source:
    """`name` starts its messages. C++ reads the attributes and calls the methods."""

    def __init__(self, model: torch.nn.Module, caller: Caller, family: str, name: str) -> None:
        self.family = family
        self._model, self._caller, self._name = model, caller, name
        self._twins: dict[bool, torch.nn.Module] = {}
        self._sites = Sites()
        self._anatomy: Anatomy | None = None
        self._chains: dict[str, list[str]] | None = None
        with self._refusing():
            tokens = [1 + i % 2 for i in range(probe_length(model))]
            self._anatomy = self._probe(tokens)
            layers, _ = self._trace(tokens)
            if exports := exports_of(layers):
                self._sites.exports = exports
                layers, _ = self._trace(tokens)
            head, _ = self._trace([0])
            twin = self._twin(True)
            kinds = [type(twin.get_submodule(path)).__name__ for path in self._anatomy.layers]
            paths = {each.name: each.path for each in self._anatomy.modules}
            paths |= {f"layers.{index}.output": path for index, path in enumerate(self._anatomy.layers)}
            self.schema = json.dumps({"layers": kinds, "tensors": schema_of(layers, head, paths)})
            self._chains = {name: names for each in (layers, head) for names in each.own_names() for name in names}
        self.vocabulary = head.rows["logits"][-1]
        self.conventions = caller.conventions(twin)
        self.conventions += ["rope-frequencies-bf16", "rope-frequencies-f16"] if self._sites.rotations else []

    def fingerprint(self) -> str:
        """Of a sample of each weight, in the form of the built-in loader's."""
        digest = hashlib.blake2b(digest_size=16)
        for weight in self._model.parameters():
            values = weight.detach().flatten()
            digest.update(values[:: len(values) // 1024 + 1].cpu().double().numpy().tobytes())
        return digest.hexdigest()

    def whole(self, tokens: list[int], narrow: bool) -> Graph:
        with self._refusing():
            return self._trace(tokens, narrow)[0].finish()

    def stepwise(self, steps: list[tuple[int, list[int]]], narrow: bool) -> list[Graph | None]:
        graphs: list[Graph | None] = [None] * len(steps)
        after: dict[int, tuple[int, Any]] = {-1: (0, None)}  # by step: the length and the cache
        for index, (parent, tokens) in enumerate(steps):
            if parent not in after or not self._caller.has_cache:
                continue
            position, cache = after[parent]
            if tokens:
                try:
                    stages, cache = self._trace(tokens, narrow, position, copy.deepcopy(cache))
                except Exception:  # Then whole sequences are traced, and those must work.
                    return [None] * len(steps)
                graphs[index], cache = stages.finish(), copy.deepcopy(cache)
            after[index] = position + len(tokens), cache
        return graphs

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A model's code raises whatever it likes.
            raise InputError(f"{self._name}: {_refusal(error)}") from error

    def _twin(self, narrow: bool) -> torch.nn.Module:
        if narrow not in self._twins:
            self._twins[narrow] = _twin_of(self._model, torch.bfloat16 if narrow else torch.float32)
            self._caller.adapt(self._twins[narrow])
        return self._twins[narrow]

    def _probe(self, tokens: list[int]) -> Anatomy:
        twin = self._twin(True)

        def watch(*args: Any) -> tuple[Calls, Any]:
            with watching(twin) as calls:
                return calls, self._trace(*args)[1]

        decode = None
        try:
            prefill, cache = watch(tokens)
        except Exception:
            if not self._caller.has_cache:
                raise
            self._caller.has_cache, self._sites = False, Sites()
            prefill, cache = watch(tokens)
        if self._caller.has_cache:
            with contextlib.suppress(Exception):
                decode, _ = watch(tokens[:1], True, len(tokens), copy.deepcopy(cache))
        anatomy = Anatomy(twin, len(tokens), prefill, decode, self._caller.taken_names(twin))
        # Entries of a cache that are not numbered as the layers are have no common name.
        if self._caller.has_cache and any(layer >= len(anatomy.layers) for layer in self._caller.layers_in(cache, twin)):
            self._caller.has_cache = False
        return anatomy

    def _trace(self, tokens: list[int], narrow: bool = True, position: int = 0, cache: Any = None) -> tuple[Stages, Any]:
        twin, anatomy = self._twin(narrow), self._anatomy
        recorder = Recorder(self._sites, position, tokens, torch.bfloat16 if narrow else torch.float32)
        stages = Stages(recorder, len(anatomy.layers) if anatomy else None, self._chains)
        given = torch.tensor([tokens])
        with contextlib.ExitStack() as undo:
            if anatomy:
                undo.enter_context(self._caller.tapping(twin, stages))
                undo.enter_context(anatomy.tapping(twin, anatomy.modules + anatomy.frame, stages.tap))
            undo.enter_context(_running(twin, recorder))
            output, cache = self._caller.call(twin, given, stages, cache)
            logits = result_of(getattr(output, "logits", output))
            if logits is None:
                raise Unsupported("its forward must return logits, alone or first in a tuple")
            stages.tap("logits", logits, Layout(1, tuple(logits.shape[-1:])))
        return stages, cache
