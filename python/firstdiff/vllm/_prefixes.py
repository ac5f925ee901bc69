"""Spells a hit in vLLM's prefix cache as operations that the judge knows."""

from dataclasses import dataclass
from typing import Any

from ._sessions import Piece

Step = tuple[str, dict[str, Any]]


@dataclass
class _Pass:
    start: int
    tokens: list[int]  # the whole sequence after it
    is_saved: bool  # as the snapshot with the number of this pass


def _shared(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class Prefixes:
    """The passes of a scenario. Whatever the prefix cache holds must come from them."""

    def __init__(self) -> None:
        self._passes: list[_Pass] = []

    def note(self, piece: Piece, *, is_saved: bool = False) -> int:
        """Returns the number of the pass."""
        self._passes.append(_Pass(len(piece.before), piece.before + piece.tokens, is_saved))
        return len(self._passes) - 1

    def steps_to(self, prefix: list[int]) -> list[Step]:
        """What takes an empty sequence to the states that a hit on `prefix` must give.

        If each of its tokens has been run exactly once, those are the very states of that run. Otherwise
        vLLM may rightly take blocks from runs that rounded differently. They are then judged as those of
        a rollback that runs every token again.
        """
        ends = [_shared(each.tokens, prefix) for each in self._passes]
        is_unique = sum(
            max(0, end - each.start) for end, each in zip(ends, self._passes, strict=True)
        ) == len(prefix)
        for number, each in enumerate(self._passes):
            surplus = len(each.tokens) - len(prefix)
            if each.is_saved and ends[number] == len(prefix) and (is_unique or surplus):
                rollback = {"count": surplus} | ({} if is_unique else {"recomputed_from": 0})
                return [("restore", {"snapshot": number})] + [("rollback", rollback)] * (surplus > 0)
        # No generate has run these tokens and gone on. Wrong states still diverge in a pass without taps.
        return [("eval", {"tokens": prefix})]
