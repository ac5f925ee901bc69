"""Turns the harness's operations into calls of a Python engine's methods."""

import functools
import json
import operator
from typing import Any, Protocol

import numpy as np

from ._arrays import as_json, float_bits
from ._caller import tap_place
from ._engine import EngineConfig, EngineInfo, Generation, Padding, Tap
from ._errors import InputError

# By the names of fd_capability.
_METHODS = {
    "batch": ["eval_batch"],
    "reset": ["reset"],
    "fork": ["fork"],
    "snapshot": ["save", "restore"],
    "rollback": ["rollback"],
    "generate": ["generate"],
}


class Sink(Protocol):
    """Takes what an engine gives. It is native code, except where Python writes a dump by itself."""

    def tensor(
        self,
        seq: int,
        name: str,
        dtype: str,
        shape: tuple[int, ...],
        data: memoryview,
        file: str,
        line: int,
        /,
    ) -> None: ...
    def did(self, step: str, /) -> None: ...
    def token(self, token: int, /) -> None: ...
    def recomputed(self, position: int, /) -> None: ...


class Bridge:
    def __init__(self, engine: Any, config: EngineConfig) -> None:
        self._engine = engine
        self._config = config
        self._wants_states = self._has("states")
        self._unseen: set[int] = set()  # sequences that generate left in a state that it did not report
        name = type(engine).__qualname__
        if not self._has("eval"):
            raise InputError(f"{name} is not an engine: it has no method eval(seq, tokens, tap)")
        if self._has("save") != self._has("restore"):
            raise InputError(f"{name} must have both of save and restore, or neither")
        info = getattr(engine, "info", EngineInfo())
        if not isinstance(info, EngineInfo):
            raise InputError(f"{name}.info must be a firstdiff.EngineInfo, not {type(info).__name__}")
        can = [what for what, methods in _METHODS.items() if all(map(self._has, methods))]
        if self._has("eval_padded"):
            if not set(info.pad_sides) <= {"left", "right"}:
                raise InputError(f'{name}.info.pad_sides must list "left" or "right", not {info.pad_sides!r}')
            can += [f"pad_{side}" for side in info.pad_sides]
        if info.multi_sequence or "fork" in can or "batch" in can or self._has("eval_padded"):
            can.append("sequences")
        if info.adapter:
            can.append("adapter")
        self.declared, self.capabilities = info, can
        self._precision = json.dumps(dict(info.precision) if info.precision else None)

    @functools.cached_property
    def info(self) -> Any:
        from . import _native

        info = self.declared
        return _native.EngineInfo(
            name=info.name or type(self._engine).__qualname__,
            gpu=info.gpu or "",
            precision=self._precision,
            conventions=list(info.conventions),
            capabilities=self.capabilities,
            max_rollback=-1 if info.max_rollback is None else info.max_rollback,
        )

    def apply(self, text: str, sink: Sink) -> None:
        step = json.loads(text)
        engine, seq = self._engine, step.get("seq")
        if step["op"] in ("reset", "fork", "restore"):
            self._unseen.discard(seq)
        match step["op"]:
            case "eval" if "batch" in step or "pad" in step:
                tokens = {piece["seq"]: piece["tokens"] for piece in step.get("batch", [step])}
                taps = {each: self._tap(sink, each) for each in tokens}
                if "pad" in step:
                    engine.eval_padded(tokens, taps, Padding(step["pad"], step["width"]))
                else:
                    engine.eval_batch(tokens, taps)
            case "eval":
                engine.eval(seq, step["tokens"], self._tap(sink, seq))
            case "reset":
                engine.reset(seq)
            case "fork":
                engine.fork(seq, step["from"])
            case "save":
                engine.save(seq, step["snapshot"])
            case "restore":
                engine.restore(seq, step["snapshot"])
            case "rollback":
                position = engine.rollback(seq, step["count"])
                if position is not None:
                    sink.recomputed(operator.index(position))
            case "generate":
                self._generate(step, sink)

    def states(self, seq: int, sink: Sink) -> None:
        if self._wants_states and seq not in self._unseen:
            self._engine.states(seq, self._tap(sink, seq))

    def _has(self, method: str) -> bool:
        return callable(getattr(self._engine, method, None))

    def _tap(self, sink: Sink, seq: int) -> Tap:
        return functools.partial(self._send, sink, seq)

    def _send(self, sink: Sink, seq: int, name: str, value: Any) -> None:
        if self._config.taps or name == "logits":
            dtype, array = float_bits(name, value)
            sink.tensor(seq, name, dtype, array.shape, array.reshape(-1).view(np.uint8).data, *tap_place())

    def _generate(self, step: dict[str, Any], sink: Sink) -> None:
        seq = step["seq"]

        def did(op: str, /, **fields: Any) -> None:
            self._unseen.discard(seq)
            if "recomputed_from" in fields:
                sink.recomputed(operator.index(fields.pop("recomputed_from")))
            sink.did(json.dumps({"op": op, "seq": seq, **fields}, default=as_json))

        self._unseen.add(seq)
        request = Generation(
            seq=seq,
            prompt=step["prompt"],
            max_tokens=step["max_tokens"],
            stop=step.get("stop", []),
            tap=self._tap(sink, seq),
            did=did,
        )
        for token in self._engine.generate(request):
            sink.token(operator.index(token))
