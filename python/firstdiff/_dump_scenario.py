"""Runs a Python engine through a scenario and into a dump folder, where there is no native code to do it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ._bridge import Bridge
from ._errors import InputError
from .dump import DumpWriter

_MOST_SEQUENCES = 256
# The keys that each operation needs, those that it may have, and what the engine must be able to do for it.
_OPS = {
    "eval": ((), ("seq", "tokens", "batch", "pad", "width"), None),
    "reset": ((), ("seq",), "reset"),
    "fork": (("from",), ("seq",), "fork"),
    "save": (("snapshot",), ("seq",), "snapshot"),
    "restore": (("snapshot",), ("seq",), "snapshot"),
    "rollback": (("count",), ("seq",), "rollback"),
    "generate": (("prompt", "max_tokens"), ("seq", "stop", "follows"), "generate"),
}


def _number(value: Any, what: str, least: int = 0, most: int = 2**31 - 1) -> int:
    if type(value) is not int or not least <= value <= most:
        raise InputError(f"{what} must be a whole number from {least} to {most}, not {json.dumps(value)}")
    return value


def _require_keys(item: Any, needed: tuple[str, ...], optional: tuple[str, ...] = ()) -> None:
    if not isinstance(item, dict):
        raise InputError(f"expected an object, not {json.dumps(item)[:40]}")
    for key in item:
        if key not in needed + optional:
            raise InputError(f"unknown key {json.dumps(key)}")
    for key in needed:
        if key not in item:
            raise InputError(f'"{key}" is missing')


@dataclass
class Plan:
    """A scenario's steps, checked before anything runs, and what they ask of an engine."""

    vocabulary: int
    steps: list[dict[str, Any]] = field(default_factory=list)
    needs: set[str] = field(default_factory=set)
    lengths: dict[int, int] = field(default_factory=dict)  # by sequence
    context: int = 0
    _snapshots: dict[int, int] = field(default_factory=dict)

    def add(self, step: Any) -> None:
        op = step.get("op") if isinstance(step, dict) else None
        if not isinstance(op, str) or op not in _OPS:
            raise InputError(f'"op" must be one of {", ".join(_OPS)}')
        needed, optional, need = _OPS[op]
        _require_keys(step, ("op", *needed), optional)
        step = dict(step) if "batch" in step else {"op": op, "seq": 0, **step}
        if op == "eval":
            self._add_eval(step)
        else:
            seq = _number(step["seq"], "seq", 0, _MOST_SEQUENCES - 1)
            self.lengths[seq] = self._length_after(step, self.lengths.get(seq, 0))
        self.needs |= {need} if need else set()
        self.context = max(self.context, *self.lengths.values())
        self.steps.append(step)

    def _count(self, tokens: Any, what: str, least: int = 1) -> int:
        if not isinstance(tokens, list) or len(tokens) < least:
            raise InputError(f"{what} must be a list of tokens" + ", with at least one" * least)
        return len([_number(token, "a token", 0, self.vocabulary - 1) for token in tokens])

    def _add_eval(self, step: dict[str, Any]) -> None:
        if "batch" in step:
            _require_keys(step, ("op", "batch"), ("pad", "width"))
            if not isinstance(step["batch"], list) or not step["batch"]:
                raise InputError("batch must be a list of pieces, with at least one")
            for piece in step["batch"]:
                _require_keys(piece, ("tokens",), ("seq",))
            step["batch"] = [{"seq": 0, **piece} for piece in step["batch"]]
        counts: dict[int, int] = {}
        for piece in step.get("batch", [step]):
            if (seq := _number(piece["seq"], "seq", 0, _MOST_SEQUENCES - 1)) in counts:
                raise InputError(f"sequence {seq} is in the batch twice")
            counts[seq] = self._count(piece.get("tokens"), "tokens")
            self.lengths[seq] = self.lengths.get(seq, 0) + counts[seq]
        if "pad" in step or "width" in step:
            if step.get("pad") not in ("left", "right"):
                raise InputError('pad must be "left" or "right"')
            step["width"] = _number(step.get("width", max(counts.values())), "width", max(counts.values()))
            self.needs.add(f"pad_{step['pad']}")
        elif "batch" in step:
            self.needs.add("batch")

    def _length_after(self, step: dict[str, Any], length: int) -> int:
        match step["op"]:
            case "fork":
                if (source := _number(step["from"], "from")) == step["seq"] or source not in self.lengths:
                    raise InputError(f"sequence {step['seq']} cannot be forked from sequence {source}")
                return self.lengths[source]
            case "save":
                self._snapshots[_number(step["snapshot"], "snapshot")] = length
                return length
            case "restore":
                if _number(step["snapshot"], "snapshot") not in self._snapshots:
                    raise InputError(f"snapshot {step['snapshot']} was never saved")
                return self._snapshots[step["snapshot"]]
            case "rollback":
                return length - _number(step["count"], "count", 1, length)
            case "generate":
                if not isinstance(step.get("follows", False), bool):
                    raise InputError('"follows" must be true or false')
                self._count(step.get("stop", []), "stop", 0)
                return self._count(step["prompt"], "prompt") + _number(step["max_tokens"], "max_tokens", 1)
        return 0

    def require(self, bridge: Bridge) -> None:
        """Raises InputError if the engine cannot run these steps."""
        most, lacking = bridge.declared.max_rollback, self.needs - set(bridge.capabilities)
        if most is not None and any(step.get("count", 0) > most for step in self.steps):
            lacking.add("rollback")
        if lacking:
            raise InputError(
                f"the scenario needs {', '.join(sorted(lacking))}, which the engine lacks for this model"
            )


def read_plan(file: Path, vocabulary: int) -> Plan:
    plan, place = Plan(vocabulary), ""
    try:
        scenario = json.loads(file.read_bytes())
        if isinstance(scenario, dict) and "repeat" in scenario:
            raise InputError('a dump cannot hold the second run that "repeat" asks for')
        _require_keys(scenario, ("steps",))
        if not isinstance(scenario["steps"], list) or not scenario["steps"]:
            raise InputError("steps must be a list, with at least one")
        for index, step in enumerate(scenario["steps"]):
            place = f"step {index}: "
            plan.add(step)
    except json.JSONDecodeError as error:
        raise InputError(f"{file}: not plain JSON, without comments or trailing commas: {error}") from error
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: {place}{getattr(error, 'strerror', None) or error}") from error
    return plan


class DumpSink:
    """Stands in for the native sink. A step is written when it is done, since `did` follows its tensors."""

    def __init__(self, bridge: Bridge, dump: DumpWriter) -> None:
        self._bridge, self._dump = bridge, dump
        self._waiting: list[tuple[int, str, str, tuple[int, ...], bytes, tuple[str, int]]] = []
        self._outcome: dict[str, Any] = {}
        self._in_use: set[int] = set()
        self._texts: dict[int, list[int]] = {}  # the prompt and the output of each sequence's last generate

    def run(self, step: dict[str, Any]) -> None:
        self._outcome = {"generated": []} if step["op"] == "generate" else {}
        step = dict(step)
        if step.pop("follows", False):
            text = self._texts.get(step["seq"], [])[: len(step["prompt"])]
            step["prompt"] = text + step["prompt"][len(text) :]
        self._bridge.apply(json.dumps(step), self)
        if step["op"] == "generate":
            self._texts[step["seq"]] = step["prompt"] + self._outcome["generated"]
        self._write(step | self._outcome)

    def tensor(
        self, seq: int, name: str, dtype: str, shape: tuple[int, ...], data: Any, file: str, line: int
    ) -> None:
        self._waiting.append((seq, name, dtype, shape, bytes(data), (file, line)))

    def did(self, step: str) -> None:
        self._write(json.loads(step) | {"inner": True})

    def token(self, token: int) -> None:
        self._outcome["generated"].append(token)

    def recomputed(self, position: int) -> None:
        self._outcome["recomputed_from"] = position

    def _write(self, step: dict[str, Any]) -> None:
        self._in_use |= {piece["seq"] for piece in step.get("batch", [step])}
        for seq in sorted(self._in_use):
            self._bridge.states(seq, self)
        self._dump.step(step)
        for seq, name, dtype, shape, data, place in self._waiting:
            self._dump.bits(name, dtype, shape, data, seq=seq, place=place)
        self._waiting.clear()
