"""Every format is read as forward passes of unnamed sequences. This names those, and writes the dump."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .._errors import InputError
from ..dump import DumpWriter

TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32", torch.float64: "f64"}
_MOST_SEQUENCES = 256

Step = dict[str, Any]


@dataclass
class Piece:
    """One sequence's tokens in a pass."""

    start: int  # the position of the first
    tokens: list[int]
    best: int | None = None  # the next token by its logits, if those are known


@dataclass
class Pass:
    file: Path
    pieces: list[Piece]


@dataclass
class Rank:
    # By the number of a pass: for each of its pieces, the tensors by name.
    tensors: Callable[[int], list[dict[str, Any]]]
    place: dict[str, int] = field(default_factory=dict)  # the manifest's "rank"


@dataclass
class Source:
    engine: str
    dtype: torch.dtype
    passes: list[Pass]
    ranks: list[Rank]
    advice: str  # how to get a dump whose sequences can be told apart
    mapping: dict[str, Any] | None = None
    is_finished: bool = True


@dataclass
class _Sequence:
    number: int
    tokens: list[int]
    last_pass: int = -1
    best: int | None = None


def _continued(pieces: list[Piece], candidates: list[_Sequence]) -> list[_Sequence] | None:
    """Which sequences these pieces continue, when all are at the same position. None if nothing tells.

    A batch keeps its sequences in the order in which they began. Where there are too many, some have
    ended: those whose best token is not taken up, or else those that were idle longest.
    """
    count = len(pieces)
    if len(candidates) <= count:
        return candidates
    firsts = [piece.tokens[0] for piece in pieces]
    followed = [each for each in candidates if each.best in firsts]
    if [each.best for each in followed] == firsts:
        return followed
    recent = sorted(candidates, key=lambda each: -each.last_pass)
    is_clear = recent[count - 1].last_pass > recent[count].last_pass
    if is_clear or all(each.tokens == recent[0].tokens for each in recent):
        return sorted(recent[:count], key=lambda each: each.number)
    return None


class _Planner:
    """Infers from positions which sequence each piece belongs to."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self._sequences: list[_Sequence] = []

    def plan(self, number: int, each: Pass) -> tuple[list[Step], list[int]]:
        """The steps that must come before the pass, and the sequence of each of its pieces."""
        steps: list[Step] = []
        owners: dict[int, _Sequence] = {}  # by the index of a piece
        for start in {piece.start for piece in each.pieces} - {0}:
            indices = [index for index, piece in enumerate(each.pieces) if piece.start == start]
            candidates = [sequence for sequence in self._sequences if len(sequence.tokens) == start]
            found = _continued([each.pieces[index] for index in indices], candidates)
            if found is None:
                raise self._refusal(
                    each, f"several sequences of {start} tokens could be the one that goes on"
                )
            owners |= zip(indices, found, strict=False)
        for index, piece in enumerate(each.pieces):
            if index not in owners:
                owners[index] = self._begin(each, piece.start, steps)
        for index, piece in enumerate(each.pieces):
            owner = owners[index]
            owner.tokens, owner.last_pass, owner.best = owner.tokens + piece.tokens, number, piece.best
        return steps, [owners[index].number for index in range(len(each.pieces))]

    def _begin(self, each: Pass, start: int, steps: list[Step]) -> _Sequence:
        """A new sequence that starts past position 0 has its first tokens from a prefix cache."""
        if len(self._sequences) == _MOST_SEQUENCES:
            raise InputError(f"{each.file}: a dump holds at most {_MOST_SEQUENCES} sequences; run fewer")
        new = _Sequence(len(self._sequences), [])
        if start:
            sources = [sequence for sequence in self._sequences if len(sequence.tokens) >= start]
            if len({tuple(sequence.tokens[:start]) for sequence in sources}) != 1:
                why = "several earlier ones could have given it" if sources else "no earlier pass has"
                raise self._refusal(
                    each, f"a sequence starts at position {start}, and {why} the tokens before"
                )
            new.tokens = sources[0].tokens[:start]
            steps.append({"op": "fork", "seq": new.number, "from": sources[0].number})
            if surplus := len(sources[0].tokens) - start:
                steps.append({"op": "rollback", "seq": new.number, "count": surplus})
        self._sequences.append(new)
        return new

    def _refusal(self, each: Pass, why: str) -> InputError:
        return InputError(f"{each.file}: {why}; {self._advice}")


def _folders(dump: Path, count: int) -> list[Path]:
    """One for each rank. What an earlier dump with other ranks has left would be judged with them."""
    folders = [dump] if count == 1 else [dump / f"rank{number}" for number in range(count)]
    for path in sorted(dump.iterdir()) if dump.is_dir() else ():
        is_rank = re.fullmatch(r"rank[0-9]+", path.name) and path not in folders
        if is_rank or (path.name == "manifest.json" and count > 1):
            raise InputError(
                f"{path}: it is of a dump with other ranks; remove that, or choose another folder"
            )
    return folders


def write(source: Source, dump: Path) -> None:
    planner = _Planner(source.advice)
    plans = [planner.plan(number, each) for number, each in enumerate(source.passes)]
    precision = {"activations": TYPES[source.dtype], "weights": TYPES[source.dtype]}
    for rank, folder in zip(source.ranks, _folders(dump, len(source.ranks)), strict=True):
        fields: dict[str, Any] = {"rank": rank.place} if len(source.ranks) > 1 else {}
        with DumpWriter(
            folder, precision=precision, mapping=source.mapping, engine=source.engine, **fields
        ) as writer:
            for number, (steps, seqs) in enumerate(plans):
                pieces = source.passes[number].pieces
                batch = [{"seq": seq, "tokens": x.tokens} for seq, x in zip(seqs, pieces, strict=True)]
                for step in [*steps, {"op": "eval", **(batch[0] if len(batch) == 1 else {"batch": batch})}]:
                    writer.step(step)
                for seq, tensors in zip(seqs, rank.tensors(number), strict=True):
                    for name, value in tensors.items():
                        writer.tensor(name, value, seq=seq)
            writer.close(finished=source.is_finished)
