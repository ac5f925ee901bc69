"""Scenarios built in code."""

import json
import operator
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ._engine import Side
from ._errors import InputError


def _tokens(tokens: Iterable[int]) -> list[int]:
    return [operator.index(token) for token in tokens]


def _padding(pad: Side | None, width: int | None) -> dict[str, Any]:
    fields = {"pad": pad, "width": None if width is None else operator.index(width)}
    return {key: value for key, value in fields.items() if value is not None}


@dataclass
class Scenario:
    """What an engine is asked to do. Each method adds a step and returns the scenario:

        Scenario("undo").eval([5, 9, 2]).rollback(1).eval([7])

    The steps are spelt as in a scenario file, and are checked when they are run.
    """

    name: str = "custom"
    steps: list[dict[str, Any]] = field(default_factory=list)
    repeat: Literal["bitwise", "taps-off"] | None = None  # run twice, and require the same bits

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[^/\0]+", self.name):
            raise InputError(f"{self.name!r} cannot name a scenario, since it cannot name a file")

    def eval(
        self, tokens: Iterable[int], *, seq: int = 0, pad: Side | None = None, width: int | None = None
    ) -> "Scenario":
        """One forward pass. With `pad`, the engine fills the tokens up to `width` on that side."""
        return self._add("eval", seq, {"tokens": _tokens(tokens), **_padding(pad, width)})

    def eval_batch(
        self, tokens: Mapping[int, Iterable[int]], *, pad: Side | None = None, width: int | None = None
    ) -> "Scenario":
        """One forward pass over several sequences. By default, `width` is that of the longest piece."""
        batch = [{"seq": operator.index(seq), "tokens": _tokens(piece)} for seq, piece in tokens.items()]
        self.steps.append({"op": "eval", "batch": batch, **_padding(pad, width)})
        return self

    def reset(self, *, seq: int = 0) -> "Scenario":
        return self._add("reset", seq, {})

    def fork(self, source: int, *, seq: int) -> "Scenario":
        """Makes `seq` a copy of sequence `source`."""
        return self._add("fork", seq, {"from": operator.index(source)})

    def save(self, snapshot: int, *, seq: int = 0) -> "Scenario":
        return self._add("save", seq, {"snapshot": operator.index(snapshot)})

    def restore(self, snapshot: int, *, seq: int = 0) -> "Scenario":
        return self._add("restore", seq, {"snapshot": operator.index(snapshot)})

    def rollback(self, count: int, *, seq: int = 0) -> "Scenario":
        return self._add("rollback", seq, {"count": operator.index(count)})

    def generate(
        self,
        prompt: Iterable[int],
        max_tokens: int,
        *,
        stop: Iterable[int] = (),
        seq: int = 0,
        follows: bool = False,
    ) -> "Scenario":
        """If it `follows`, the sequence's last prompt and its output overwrite this one's start."""
        fields = {"prompt": _tokens(prompt), "max_tokens": operator.index(max_tokens), "stop": _tokens(stop)}
        return self._add("generate", seq, fields | ({"follows": True} if follows else {}))

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `--scenario` takes."""
        Path(path).write_text(as_json_text(self) + "\n")

    def _add(self, op: str, seq: int, fields: dict[str, Any]) -> "Scenario":
        self.steps.append({"op": op, "seq": operator.index(seq), **fields})
        return self


def as_json_text(scenario: Scenario) -> str:
    repeat = {"repeat": scenario.repeat} if scenario.repeat else {}
    return json.dumps({**repeat, "steps": scenario.steps})
