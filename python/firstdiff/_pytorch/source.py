"""A model as the judge takes it: a schema, and the graph of any forward pass."""

import contextlib
import copy
import functools
import hashlib
import itertools
import json
import re
import threading
import traceback
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .._errors import InputError
from .._native import Graph
from .anatomy import Anatomy, Calls, Layout, probe_lengths, probe_tokens, result_of, watching
from .dispatch import Tracing
from .quantised import Rows
from .recorder import (
    Known,
    NeedsValues,
    Recorder,
    Sites,
    Unsupported,
    Value,
    is_model_code,
    is_sinusoid,
    line_of,
)
from .stages import Stages, exports_of, schema_of

Choices = dict[int, list[list[float]]]  # by block
_KEPT_GRAPHS = 256
_MOST_TRIED_WEIGHTS = 50_000_000  # A model that is run on real numbers is copied in float64.
_SAME_LOGITS = 1e-4  # It may still have constants that were rounded to f32.


class Caller:
    """How a model is run. This one is for a user's own, whose forward takes tokens and returns logits."""

    has_cache = False  # so `call` may go on from one

    def adapt(self, twin: torch.nn.Module) -> None:
        """Chooses the plainest of the model's implementations."""

    def call(self, twin: Any, tokens: torch.Tensor, _stages: Stages, _cache: Any) -> tuple[Any, Any]:
        """Returns what the model does, and its cache. `cache` is a copy of the pass before's, or None."""
        return self.call_plainly(twin, tokens), None

    def call_plainly(self, model: Any, tokens: torch.Tensor) -> Any:
        return model(tokens)

    def tapping(self, _twin: Any, _stages: Stages) -> contextlib.AbstractContextManager[None]:
        """Sends the common stages that the model has besides its layers' outputs."""
        return contextlib.nullcontext()

    def taken_names(self, _twin: Any) -> Sequence[str]:
        return ()

    def layers_in(self, _cache: Any, _twin: Any) -> list[int]:
        return []

    def conventions(self, _twin: Any) -> list[str]:
        return []


class InFloat64(TorchDispatchMode):  # type: ignore[misc]
    """Real tensors are made in float64, whatever type is asked for."""

    def __enter__(self) -> Any:
        self._default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        return super().__enter__()

    def __exit__(self, *details: object) -> None:
        torch.set_default_dtype(self._default)
        super().__exit__(*details)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (dtype := kwargs.get("dtype")) and dtype.is_floating_point:
            kwargs = {**kwargs, "dtype": torch.float64}
        return func(*args, **kwargs)


class ExactLiterals(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """torch.tensor rounds its numbers before any operation is seen."""

    def __torch_function__(self, function: Any, _types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if (
            function in (torch.tensor, torch.as_tensor)
            and args
            and not isinstance(args[0], torch.Tensor)
            and result.is_floating_point()
        ):
            return torch.tensor(args[0], dtype=torch.float64).to(result.dtype)
        return result


def _within_layer(path: str) -> str:
    return re.sub(r"^.*?\.\d+(\.|$)", "", path)


def _twin_of(model: torch.nn.Module, activations: torch.dtype) -> torch.nn.Module:
    """A copy whose weights say that they have this type, and only point to the real ones."""
    memo: dict[int, Any] = {}
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            raise InputError(
                f"{name} is stored as {weight.dtype}; give the model with its weights dequantised"
            )
        memo[id(weight)] = Value.of(
            Known(weight.detach(), "the weight " + _within_layer(name), True), activations
        )
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() or buffer.is_complex():
            values = buffer.detach().cpu()
            known = Known(values, "the buffer " + _within_layer(name), False, is_sinusoid(values))
            memo[id(buffer)] = Value.of(known, torch.complex64 if buffer.is_complex() else torch.float32)
        else:
            memo[id(buffer)] = buffer.cpu().clone()
    for module in model.modules():  # One that is left from training cannot be copied with its gradient.
        memo |= {
            id(x): x.detach() for x in vars(module).values() if isinstance(x, torch.Tensor) and x.grad_fn
        }
    return copy.deepcopy(model, memo).eval()


@contextlib.contextmanager
def _running(twin: torch.nn.Module, recorder: Recorder) -> Iterator[None]:
    """Tells the recorder which module runs. Afterwards the modules forget what they kept of the pass."""
    saved = [(module, dict(vars(module)), dict(module._buffers)) for module in twin.modules()]
    try:
        with contextlib.ExitStack() as undo:
            for path, module in twin.named_modules():
                enter = functools.partial(lambda name, *_: recorder.modules.append(name), _within_layer(path))
                undo.enter_context(module.register_forward_pre_hook(enter))
                undo.enter_context(module.register_forward_hook(lambda *_: recorder.modules.__delitem__(-1)))
            # The tensors are small, and torch's threads would spin between them.
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            undo.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # They would be about the types that the source is told of.
            undo.enter_context(torch.backends.mkldnn.flags(enabled=False))  # It has fused kernels for RNNs.
            with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), ExactLiterals(), Tracing(recorder):
                yield
    finally:
        for module, attributes, buffers in saved:
            vars(module).clear()
            vars(module).update(attributes, _buffers=buffers)


def _logits_in(output: Any) -> torch.Tensor:
    logits = result_of(getattr(output, "logits", output))
    if logits is None:
        raise Unsupported("its forward must return logits, alone or first in a tuple")
    return logits


def _refusal(error: Exception, tokens: int) -> str:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    where = next((line_of(code, line) for code, line in reversed(frames) if is_model_code(code)), "")
    why = (
        str(error)
        if isinstance(error, Unsupported | InputError)
        else f"tracing it on {tokens} tokens fails with {type(error).__name__}: {error}"
    )
    return " ".join(why.split()) + (f" ({where})" if where else "")


class Source:
    """`name` starts its messages. C++ reads the attributes and calls the methods."""

    def __init__(self, model: torch.nn.Module, caller: Caller, family: str, name: str) -> None:
        self.family = family
        self._model, self._caller, self._name = model, caller, name
        self._twins: dict[bool, torch.nn.Module] = {}
        self._sites = Sites()
        self._lock = threading.Lock()  # of the twins, which have hooks while they are traced
        self._chosen: dict[str, tuple[Graph, object]] = {}
        self._anatomy: Anatomy | None = None
        self._chains: dict[str, list[str]] | None = None
        self._last_length = 0
        self._narrow_type, has_cache = torch.bfloat16, caller.has_cache
        with self._refusing():
            length, longer = probe_lengths(model)
            tokens = probe_tokens(length)
            try:
                self._anatomy = self._probe(tokens, probe_tokens(longer))
            except RuntimeError:  # Source that was written for f32 may mix its types in any other.
                self._narrow_type, self._twins, caller.has_cache = torch.float32, {}, has_cache
                self._anatomy = self._probe(tokens, probe_tokens(longer))
            self._require_true_reading(tokens)
            layers, _ = self._trace(tokens)
            if exports := exports_of(layers):
                self._sites.exports = exports
                layers, _ = self._trace(tokens)
            head, _ = self._trace([0])
            if not torch.allclose(
                self._last_logits(1), self._last_logits(3), rtol=1e-9, atol=1e-9, equal_nan=True
            ):
                raise Unsupported(
                    "what follows its last layer does not treat each token alone; make that a layer"
                )
            twin = self._twin(True)
            kinds = [type(twin.get_submodule(path)).__name__ for path in self._anatomy.layers]
            paths = {each.name: each.path for each in self._anatomy.modules}
            paths |= {f"layers.{index}.output": path for index, path in enumerate(self._anatomy.layers)}
            self.schema = json.dumps({"layers": kinds, "tensors": schema_of(layers, head, paths)})
            self._chains = {
                name: names for each in (layers, head) for names in each.own_names() for name in names
            }
        self.vocabulary = head.rows["logits"][-1]
        self.conventions = caller.conventions(twin)
        self.conventions += ["rope-frequencies-bf16", "rope-frequencies-f16"] if self._sites.rotations else []

    def fingerprint(self) -> str:
        """Of every weight, in the form of the built-in loader's. A bf16 file and its f32 copy share one."""
        digest = hashlib.sha256()
        for weight in self._model.parameters():
            for part in (
                weight.pieces() if isinstance(weight, Rows) else weight.detach().flatten().split(1 << 20)
            ):
                digest.update(part.cpu().float().contiguous().numpy())
        return digest.hexdigest()[:32]

    def whole(self, tokens: list[int], narrow: bool) -> Graph:
        with self._refusing():
            return self._graph(tokens, narrow, 0, None)[0]

    def stepwise(self, steps: list[tuple[int, list[int]]], narrow: bool) -> list[Graph | None]:
        graphs: list[Graph | None] = [None] * len(steps)
        after: dict[int, tuple[int, Any]] = {-1: (0, None)}  # by step: the length and the cache
        for index, (parent, tokens) in enumerate(steps):
            if parent not in after or not self._caller.has_cache:
                continue
            position, cache = after[parent]
            if tokens:
                try:
                    graphs[index], cache = self._graph(tokens, narrow, position, cache)
                except Exception:  # Then whole sequences are traced, and those must work.
                    return [None] * len(steps)
            after[index] = position + len(tokens), cache
        return graphs

    def _graph(
        self, tokens: list[int], narrow: bool, position: int, cache: Any, choices: Choices | None = None
    ) -> tuple[Graph, Any]:
        """Returns the cache after the pass too, and leaves the one that it is given as it is."""
        with self._lock:
            stages, after = self._trace(tokens, narrow, position, copy.deepcopy(cache), choices)
        graph = stages.finish()
        if self._sites.forks:
            if any(not 0 < block <= (stages.layers or 0) for block in +stages.recorder.chosen):
                raise Unsupported("Python reads a choice that is made outside the layers")
            # The collector cannot see a cycle through C++.
            graph.let_choose(
                functools.partial(Source._graph_with, weakref.proxy(self), (tokens, narrow, position, cache))
            )
        return graph, copy.deepcopy(after)

    def _graph_with(
        self, step: tuple[list[int], bool, int, Any], block: int, choices: list[list[float]]
    ) -> Graph:
        """The lanes of a replay mostly make the same choices, so the last few graphs are kept."""
        key = repr((*step[:3], id(step[3]), block, choices))
        if (found := self._chosen.get(key)) is None:
            with self._refusing():
                found = self._graph(*step, {block: choices})[0], step
            if len(self._chosen) >= _KEPT_GRAPHS:
                self._chosen.clear()
            self._chosen[key] = found
        return found[0]

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A model's code raises whatever it likes.
            raise InputError(f"{self._name}: {_refusal(error, self._last_length)}") from error

    def _twin(self, narrow: bool) -> torch.nn.Module:
        if narrow not in self._twins:
            self._twins[narrow] = _twin_of(self._model, self._narrow_type if narrow else torch.float32)
            self._caller.adapt(self._twins[narrow])
        return self._twins[narrow]

    def _probe(self, tokens: list[int], longer: list[int]) -> Anatomy:
        twin = self._twin(True)

        def watch(*args: Any) -> tuple[Calls, Any]:
            with watching(twin) as calls:
                return calls, self._trace(*args)[1]

        # Of the ways to trace it, the first that works. A cache and one graph for all choices are faster.
        has_cache = self._caller.has_cache
        for self._caller.has_cache, forks in itertools.product(
            [True, False] if has_cache else [False], [False, True]
        ):
            self._sites = Sites(forks)
            try:
                prefill, cache = watch(tokens)
                break
            except Exception as error:
                if not self._caller.has_cache and (forks or not isinstance(error, NeedsValues)):
                    raise
        passes = {len(tokens): prefill, len(longer): watch(longer)[0]}
        if self._caller.has_cache:
            with contextlib.suppress(Exception):
                passes[1], _ = watch(tokens[:1], True, len(tokens), copy.deepcopy(cache))
        anatomy = Anatomy(twin, passes, self._caller.taken_names(twin))
        # Entries of a cache that are not numbered as the layers are have no common name.
        if self._caller.has_cache and any(
            layer >= len(anatomy.layers) for layer in self._caller.layers_in(cache, twin)
        ):
            self._caller.has_cache = False
        return anatomy

    def _require_true_reading(self, tokens: list[int]) -> None:
        """Holds the graph against PyTorch itself, so that no engine is blamed for a misreading."""
        if sum(weight.numel() for weight in self._model.parameters()) > _MOST_TRIED_WEIGHTS:
            return
        try:
            real = copy.deepcopy(self._model).cpu().double().eval()
            self._caller.adapt(real)
            with torch.no_grad(), InFloat64():
                expected = _logits_in(self._caller.call_plainly(real, torch.tensor([tokens])))
        except Exception:  # Not all source runs in float64.
            return
        choices: list[list[float]] = []
        while True:
            recorder = Recorder(self._sites, 0, tokens, torch.float32)
            recorder.stages, recorder.choices = Stages(recorder, None, None), {0: choices}
            logits = recorder.addresses(self._logits(self._twin(False), recorder, None)[0])
            if len(choices) == len(recorder.forks):
                break
            choices.append(recorder.evaluate(recorder.forks[len(choices)]).flatten().tolist())
        # A tie may go the other way for a token or two.
        error = ((recorder.evaluate(logits) - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
        if error > _SAME_LOGITS:
            raise Unsupported(
                f"firstdiff misreads it: PyTorch's own logits are {error:.2g} of their size away"
            )

    def _last_logits(self, count: int) -> torch.Tensor:
        """Of so many tokens, where the last layer's output is made up. The last token's never changes."""
        assert self._anatomy
        twin, recorder = self._twin(True), Recorder(self._sites, 0, probe_tokens(count), self._narrow_type)
        recorder.stages = Stages(recorder, None, None)

        def make_up(_name: str, output: torch.Tensor, layout: Layout) -> None:
            with _disable_current_modes():
                rows = torch.arange(output.numel(), 0, -1).sin().view(count, layout.outer, -1)
                recorder.addresses(output).copy_(
                    recorder.constant(rows).transpose(0, 1).reshape(output.shape)
                )

        with self._anatomy.tapping(twin, self._anatomy.frame[-2:-1], make_up):
            logits = self._logits(twin, recorder, None)[0]
        last = recorder.addresses(logits).flatten(0, -2)[-1]
        if not recorder.is_static(last):
            raise Unsupported(
                "its logits depend on more than the last layer's output; each layer must return the whole "
                "residual stream, and not only what it adds"
            )
        return recorder.evaluate(last)

    def _logits(self, twin: torch.nn.Module, recorder: Recorder, cache: Any) -> tuple[torch.Tensor, Any]:
        tokens = torch.tensor([recorder.tokens])
        with _running(twin, recorder):
            self._last_length = len(recorder.tokens)
            output, cache = self._caller.call(twin, tokens, recorder.stages, cache)
        return _logits_in(output), cache

    def _trace(
        self,
        tokens: list[int],
        narrow: bool = True,
        position: int = 0,
        cache: Any = None,
        choices: Choices | None = None,
    ) -> tuple[Stages, Any]:
        twin, anatomy = self._twin(narrow), self._anatomy
        recorder = Recorder(self._sites, position, tokens, self._narrow_type if narrow else torch.float32)
        stages = Stages(recorder, len(anatomy.layers) if anatomy else None, self._chains)
        recorder.choices, recorder.stages = choices or {}, stages
        with contextlib.ExitStack() as undo:
            if anatomy:
                undo.enter_context(self._caller.tapping(twin, stages))
                undo.enter_context(anatomy.tapping(twin, anatomy.modules + anatomy.frame, stages.tap))
            logits, cache = self._logits(twin, recorder, cache)
        stages.tap("logits", logits, Layout(1, tuple(logits.shape[-1:])))
        return stages, cache
