"""The engine named "mlx"."""

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten

from .._adapter import adapting, call_engine
from .._engine import EngineConfig, EngineInfo, Generation, Padding, Tap
from .._errors import InputError, describe
from . import _model
from ._batch import Batch, can_batch
from ._caches import (
    as_file,
    can_save,
    can_trim,
    from_file,
    leaves,
    make_caches,
    mixers_with_caches,
    offered,
    states_of,
)
from ._calls import Call, Recorder
from ._stages import Names, tensors_of

_CHOICES = {
    "kv-bits": ["2", "4", "8"],
    "kv-group-size": ["32", "64", "128"],
    "names": ["common", "modules", "layers"],
    "trust-remote-code": ["yes", "no"],
}
_OPTIONS = sorted([*_CHOICES, "prefill-step-size"])

_RELEASE = f"mlx-lm {mlx_lm.__version__}"


def _require_options(options: Mapping[str, str]) -> None:
    for key, value in options.items():
        if key not in _OPTIONS:
            raise InputError(f"the mlx engine has no option {key}; it has {', '.join(_OPTIONS)}")
        if key in _CHOICES and value not in _CHOICES[key]:
            *others, last = _CHOICES[key]
            raise InputError(f"engine option {key}={value}: expected {', '.join(others)} or {last}")
        if key == "prefill-step-size" and not (value.isdecimal() and int(value) > 0):
            raise InputError(f"engine option {key}={value}: expected a number of tokens, from 1 up")
    if "kv-group-size" in options and "kv-bits" not in options:
        raise InputError("engine option kv-group-size needs kv-bits")


class _Stored(list[Any]):
    """Caches that went into mlx-lm's prompt cache. The copies that it hands out tell where they came from."""

    snapshot: int
    length: int


class MlxEngine:
    """A sequence has caches of its own, except while it is a row of the batch.

    `model` is a model of mlx-lm that is loaded already, from the checkpoint that is being checked. It is run
    as it is: its own type takes the place of `config`'s precision.
    """

    def __init__(self, config: EngineConfig, model: Any = None) -> None:
        _require_options(config.options)
        settings = _model.read_config(config.model)
        names: Any = config.options.get("names", "common" if _model.is_built_in(settings) else "layers")
        if names == "common" and not _model.is_built_in(settings):
            raise InputError(f"engine option names=common: {settings['model_type']} is not a built-in family")
        if model is None:
            trusted = config.options.get("trust-remote-code") == "yes"
            model = _model.load(config.model, settings, config.precision, trusted)
        self.model = model
        self._options = config.options
        self._names: Names = names
        self._layers = list(getattr(model, "layers", []))
        self._recorder = Recorder(model, detailed=config.taps)
        self._sequences: dict[int, list[Any]] = {}
        self._batch = Batch()
        self._snapshots: dict[int, Callable[[], list[Any]]] = {}  # each makes the caches anew
        self._numbers = itertools.count()  # of the entries in the prompt cache
        self._prompt_cache: Any = None
        self._is_between_events = False
        self.info = self._describe(settings, config.context)
        if not can_batch(self._new_caches()):
            vars(self).update(eval_batch=None, eval_padded=None)

    def _describe(self, settings: dict[str, Any], context: int) -> EngineInfo:
        dtype = _model.usual_type(self.model)
        _model.require_kernels(self.model, dtype)
        precision: dict[str, Any] = {"activations": dtype, "accumulate": "f32", **self._state_types()}
        if not _model.is_quantised(self.model):
            precision["weights"] = dtype
        if _model.has_gelu(settings):  # mlx.nn rounds each step of it, and 1 + tanh then cancels.
            precision["stages"] = {stage: {"accumulate": dtype} for stage in ("mlp_act", "ple_act")}
        return EngineInfo(
            name=f"mlx-lm {mlx_lm.__version__}",
            gpu=_model.gpu_name(),
            precision=precision,
            conventions=_model.conventions_of(self.model, settings),
            max_rollback=None if can_trim(self._new_caches(), context) else 0,
            adapter=True,
            pad_sides=["right"],
        )

    def _state_types(self) -> dict[str, Any]:
        """They show in the caches after a pass. MLX is lazy, so that pass is never computed."""
        declared: dict[str, Any] = {}
        try:
            self.model(mx.array([[0, 0]]), cache=(caches := make_caches(self.model)))
        except Exception:  # The first step will raise it again, as the engine's failure.
            return declared
        for name, state in states_of(self._layers, caches).items() if self._names == "common" else ():
            if name.endswith("recurrent_state"):
                declared["recurrent_state"] = _model.TYPE_NAMES[str(state.dtype)]
        if "kv-bits" not in self._options:
            return declared
        try:
            self.model(mx.array([[0, 0]]), cache=(caches := self._new_caches()))
        except Exception as error:
            raise InputError(
                f"engine option kv-bits: mlx-lm refuses it for this model: {describe(error)}"
            ) from error
        users = mixers_with_caches(self._layers, caches)
        kinds = {
            id(cache): f"affine{cache.bits}:{cache.group_size}" for cache in caches if hasattr(cache, "bits")
        }
        if not kinds:
            raise InputError("engine option kv-bits: mlx-lm can quantise none of this model's caches")
        if len(kinds) == sum(hasattr(cache, "keys") for cache in leaves(caches)):
            return declared | {"kv_cache": next(iter(kinds.values()))}
        layers = {
            str(index): {"kv_cache": kinds[id(cache)]} for index, _, cache in users if id(cache) in kinds
        }
        return declared | {"layers": layers}

    @adapting(_RELEASE)
    def eval(self, seq: int, tokens: list[int], tap: Tap) -> None:
        with self._recorder.recording(lambda forward: self._send(forward, [(tap, len(tokens))])):
            call_engine(self.model, mx.array([tokens]), cache=self._caches(seq))

    def eval_batch(self, tokens: dict[int, list[int]], taps: dict[int, Tap]) -> None:
        self.eval_padded(tokens, taps, Padding("right", max(map(len, tokens.values()))))

    @adapting(_RELEASE)
    def eval_padded(self, tokens: dict[int, list[int]], taps: dict[int, Tap], padding: Padding) -> None:
        def run(inputs: Any, caches: list[Any]) -> None:
            rows = [(taps[seq], len(tokens[seq])) for seq in batch.members]
            with self._recorder.recording(lambda forward: self._send(forward, rows)):
                call_engine(self.model, inputs, cache=caches)

        batch = self._batch
        has_empty = any(seq not in batch.members and self._is_empty(seq) for seq in tokens)
        self._sequences |= batch.remove(batch.leaving(tokens, padding.width, has_empty))
        batch.add({seq: self._caches(seq) for seq in tokens if seq not in batch.members})
        for seq in tokens:
            self._sequences.pop(seq, None)
        batch.run(tokens, padding.width, run)

    @adapting(_RELEASE)
    def states(self, seq: int, tap: Tap) -> None:
        if self._names == "common" and not self._is_between_events:
            states = states_of(self._layers, self._peek(seq))
            call_engine(mx.eval, states)
            for name, state in states.items():
                tap(name, state)

    @adapting(_RELEASE)
    def reset(self, seq: int) -> None:
        self._replace(seq, self._new_caches())

    @adapting(_RELEASE)
    def fork(self, seq: int, source: int) -> None:
        self._replace(seq, call_engine(copy.deepcopy, self._peek(source)))

    @adapting(_RELEASE)
    def save(self, seq: int, snapshot: int) -> None:
        caches = self._peek(seq)
        if can_save() and not self._is_empty(seq):  # mlx-lm's file is not meant for empty caches.
            self._snapshots[snapshot] = functools.partial(from_file, as_file(caches))
        else:
            self._snapshots[snapshot] = functools.partial(copy.deepcopy, copy.deepcopy(caches))

    @adapting(_RELEASE)
    def restore(self, seq: int, snapshot: int) -> None:
        self._replace(seq, self._snapshots[snapshot]())

    @adapting(_RELEASE)
    def rollback(self, seq: int, count: int) -> None:
        call_engine(offered("trim_prompt_cache"), self._caches(seq), count)

    @adapting(_RELEASE)
    def generate(self, request: Generation) -> list[int]:
        """Runs mlx-lm's loop between a look-up in its prompt cache and an insertion, as its server does."""

        def report(forward: Call) -> None:
            self._sequences[request.seq] = forward.named["cache"]  # Early releases make their own.
            self._send(forward, [(request.tap, forward.input.shape[1])])
            request.did("eval", tokens=forward.input[0].tolist())

        rest = self._fetch(request)
        loop = offered("generate_step", "generate", "utils")
        arguments = {
            "max_tokens": request.max_tokens,
            "prompt_cache": self._sequences[request.seq],
            "prefill_step_size": int(self._options.get("prefill-step-size", 0)),
            # The loop chooses among log-probabilities. In 16 bits, two different logits can share one.
            "logits_processors": [lambda _tokens, logits: logits.astype(mx.float32)],
        }
        taken = {key: x for key, x in arguments.items() if x and key in inspect.signature(loop).parameters}
        made: list[int] = []
        with (
            self._recorder.recording(report),
            contextlib.closing(loop(mx.array(rest), self.model, **taken)) as steps,
        ):
            while len(made) < request.max_tokens and not (made and made[-1] in request.stop):
                if (step := call_engine(next, steps, None)) is None:
                    break
                made.append(int(step[0]))
        if self._prompt_cache is not None:
            stored = _Stored(copy.deepcopy(list(self._sequences[request.seq])))
            stored.snapshot, stored.length = next(self._numbers), len(request.prompt + made)
            call_engine(self._prompt_cache.insert_cache, "model", request.prompt + made, stored)
            request.did("save", snapshot=stored.snapshot)
        return made

    def _fetch(self, request: Generation) -> list[int]:
        """Starts the sequence from what the prompt cache gives. Returns the tokens that are left to run."""
        if self._prompt_cache is None and (kind := offered("LRUPromptCache", "models.cache", "server")):
            self._prompt_cache = kind()
        found, rest = None, request.prompt
        if self._prompt_cache is not None:
            found, rest = call_engine(self._prompt_cache.fetch_nearest_cache, "model", request.prompt)
        if found is None:
            self.reset(request.seq)
            request.did("reset")
            return rest
        self._replace(request.seq, list(found))
        trimmed = found.length - (len(request.prompt) - len(rest))
        # The look-up has copied and trimmed in one call, so the states between the two cannot be seen.
        self._is_between_events = trimmed > 0
        request.did("restore", snapshot=found.snapshot)
        self._is_between_events = False
        if trimmed > 0:
            request.did("rollback", count=trimmed)
        return rest

    def _send(self, forward: Call, rows: list[tuple[Tap, int]]) -> None:
        """`rows` has the tap and the number of real tokens for each row of the batch."""
        tensors = tensors_of(forward, self._layers, self._names)
        call_engine(mx.eval, tensors)
        for row, (tap, count) in enumerate(rows):
            for name, x in tensors.items():
                tap(name, x[row, :count])

    def _new_caches(self) -> list[Any]:
        caches = make_caches(self.model)
        if "kv-bits" not in self._options:
            return caches
        kind = {
            "bits": int(self._options["kv-bits"]),
            "group_size": int(self._options.get("kv-group-size", 64)),
        }
        return [cache.to_quantized(**kind) if hasattr(cache, "to_quantized") else cache for cache in caches]

    def _caches(self, seq: int) -> list[Any]:
        """The sequence's own caches, to be changed. It leaves the batch for that."""
        if seq in self._batch.members:
            self._sequences |= self._batch.remove([seq])
        if seq not in self._sequences:
            self._sequences[seq] = self._new_caches()
        return self._sequences[seq]

    def _peek(self, seq: int) -> list[Any]:
        """Its caches, to be read."""
        return self._batch.extract(seq) if seq in self._batch.members else self._caches(seq)

    def _replace(self, seq: int, caches: list[Any]) -> None:
        self._caches(seq)
        self._sequences[seq] = caches

    def _is_empty(self, seq: int) -> bool:
        contents = tree_flatten([vars(cache) for cache in leaves(self._peek(seq))])
        return not any(isinstance(x, mx.array) and x.size for _, x in contents)
