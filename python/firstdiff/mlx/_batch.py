"""Sequences that share batch caches, which are handled as mlx-lm's BatchGenerator handles them."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from .._adapter import call_engine
from ._caches import leaves, offered


class _QuantisedBatch:
    """mlx-lm's quantised attention takes a batch, but mlx-lm has no batch cache to give it one.

    This keeps the codes, the scales and the biases in three of its BatchKVCaches, which do all the padding.
    """

    def __init__(self, caches: list[Any]) -> None:
        self.group_size, self.bits = caches[0].group_size, caches[0].bits
        self._parts = [_merge([self._part(cache, index) for cache in caches]) for index in range(3)]

    @staticmethod
    def _part(cache: Any, index: int) -> Any:
        part = offered("KVCache")()
        if cache.keys is not None:
            part.keys, part.values, part.offset = cache.keys[index], cache.values[index], cache.offset
        return part

    @property
    def offset(self) -> Any:
        return self._parts[0].offset

    def make_mask(self, *args: Any, **kwargs: Any) -> Any:
        return call_engine(self._parts[0].make_mask, *args, **kwargs)

    def update_and_fetch(self, keys: Any, values: Any) -> tuple[Any, ...]:
        new = (
            call_engine(mx.quantize, x, group_size=self.group_size, bits=self.bits) for x in (keys, values)
        )
        fetched = [
            call_engine(part.update_and_fetch, *pair) for part, *pair in zip(self._parts, *new, strict=True)
        ]
        return tuple(zip(*fetched, strict=True))

    def prepare(self, **padding: Any) -> None:
        _each(self._parts, "prepare", **padding)

    def finalize(self) -> None:
        _each(self._parts, "finalize")

    def filter(self, rows: list[int]) -> None:
        _each(self._parts, "filter", rows)

    def extend(self, other: "_QuantisedBatch") -> None:
        for part, more in zip(self._parts, other._parts, strict=True):
            call_engine(part.extend, more)

    def extract(self, row: int) -> Any:
        parts = _each(self._parts, "extract", row)
        cache = offered("QuantizedKVCache")(group_size=self.group_size, bits=self.bits)
        cache.keys, cache.values = tuple(part.keys for part in parts), tuple(part.values for part in parts)
        cache.offset = parts[0].offset
        return cache


def _each(caches: list[Any], method: str, *args: Any, **kwargs: Any) -> list[Any]:
    return [call_engine(getattr(cache, method), *args, **kwargs) for cache in caches]


def _merge(caches: list[Any]) -> Any:
    """One layer's batch cache, from those of single sequences."""
    if hasattr(caches[0], "merge"):
        return call_engine(caches[0].merge, caches)
    return _QuantisedBatch(caches)


def can_batch(caches: list[Any]) -> bool:
    """Earlier releases batch fresh prompts alone, or merge no empty caches."""
    return offered("PromptProcessingBatch", "generate") is not None and all(
        hasattr(cache, "merge") or hasattr(cache, "bits") for cache in [*caches, *leaves(caches)]
    )


class Batch:
    """The batch caches last from one pass to the next, while sequences join and leave."""

    def __init__(self) -> None:
        self.members: list[int] = []  # the sequence in each row
        self._caches: list[Any] = []
        self._has_decoded = False

    def extract(self, seq: int) -> list[Any]:
        """A copy of a member's caches, as those of a single sequence."""
        return _each(self._caches, "extract", self.members.index(seq))

    def remove(self, leaving: list[int]) -> dict[int, list[Any]]:
        """Takes these members out, and gives their caches."""
        caches = {seq: self.extract(seq) for seq in leaving}
        rows = [row for row, seq in enumerate(self.members) if seq not in caches]
        if leaving and rows:
            _each(self._caches, "filter", rows)
        self.members = [self.members[row] for row in rows]
        return caches

    def leaving(self, tokens: dict[int, list[int]], width: int, has_empty: bool) -> list[int]:
        """The members that cannot stay for this pass.

        mlx-lm has one batch for prompts and one for decoding. That one takes no more prompts, and no sequence
        that is still empty. Such a pass gets a batch that is merged anew.
        """
        is_new = self._has_decoded and (width > 1 or has_empty)
        return [seq for seq in self.members if is_new or seq not in tokens]

    def add(self, joining: dict[int, list[Any]]) -> None:
        if not joining:
            return
        merged = [_merge(list(caches)) for caches in zip(*joining.values(), strict=True)]
        if self.members:
            for cache, more in zip(self._caches, merged, strict=True):
                call_engine(cache.extend, more)
        else:
            self._caches = merged
        self.members += joining

    def run(
        self, tokens: dict[int, list[int]], width: int, forward: Callable[[Any, list[Any]], None]
    ) -> None:
        """One pass over all the members, with pads on the right up to `width`."""
        lengths = [len(tokens[seq]) for seq in self.members]
        pads = [width - length for length in lengths]
        if any(pads):
            _each(self._caches, "prepare", lengths=lengths, right_padding=pads)
        forward(
            mx.array([tokens[seq] + [0] * (width - len(tokens[seq])) for seq in self.members]), self._caches
        )
        if any(pads):
            _each(self._caches, "finalize")
        self._has_decoded = width == 1
