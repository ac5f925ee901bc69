"""Batches for transformers: a rectangle of tokens, an attention mask, and one cache with a row for each.

A scenario may batch any sequences together. So each keeps a cache of its own, which is joined with the others
for a pass and taken apart afterwards. That only moves values, and the pads that a scenario asks for stay in
the cache behind their mask, as they do in a user's batch.
"""

import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from ._engine import Padding, Tap

_PAD = 0
_BY_POSITION = ("keys", "values")  # [row, head, position, size]
_FIXED = ("conv_states", "recurrent_states")


@dataclass
class Sequence:
    tokens: list[int]
    cache: Any
    real: list[bool] = field(default_factory=list)  # for each position of the cache, whether it is no pad

    def append(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.real += [True] * len(tokens)

    def truncate(self, count: int) -> int:
        """Forgets the last tokens. Returns how many positions that takes from the cache."""
        first = [position for position, is_real in enumerate(self.real) if is_real][-count]
        removed = len(self.real) - first
        del self.tokens[-count:], self.real[first:]
        return removed

    def without_pads(self, rows: torch.Tensor) -> torch.Tensor:
        """`rows` are the last positions of the cache."""
        return rows if all(self.real) else rows[self.real[-len(rows) :]]


def _tensors_of(cache: Any) -> Iterator[tuple[tuple[int, str, Any], dict[Any, Any], Any]]:
    """Each tensor that has a row for each sequence: what it is, the dict that holds it, and its key there."""
    for index, layer in enumerate(cache.layers):
        for name in (*_BY_POSITION, *_FIXED):
            held = vars(layer).get(name)
            holder, keys = (held, list(held)) if isinstance(held, dict) else (vars(layer), [name])
            for key in keys:
                if isinstance(x := holder.get(key), torch.Tensor) and x.dim() > 1:
                    yield (index, name, key), holder, key


def _joined(sequences: list[Sequence]) -> Any:
    """The shorter caches are filled with zeros on the left, so that all end at the same position."""
    owned = [{what: holder[key] for what, holder, key in _tensors_of(each.cache)} for each in sequences]
    cache = copy.deepcopy(max(sequences, key=lambda each: len(each.real)).cache)
    for what, holder, key in _tensors_of(cache):
        rows = holder[key].new_zeros(len(sequences), *holder[key].shape[1:])
        for row, own in zip(rows, owned, strict=True):
            if what in own:
                first = row.shape[1] - own[what].shape[2] if what[1] in _BY_POSITION else 0
                row[:, first:] = own[what][0]
        holder[key] = rows
    return cache


def _row_of(joined: Any, row: int, kept: list[bool]) -> Any:
    """One sequence's cache, with only the positions that are `kept`."""
    shared = {id(holder[key]): holder[key] for _, holder, key in _tensors_of(joined)}
    cache = copy.deepcopy(joined, shared)
    for (_, name, _), holder, key in _tensors_of(cache):
        x = holder[key][row : row + 1]
        holder[key] = x[:, :, kept[len(kept) - x.shape[2] :]] if name in _BY_POSITION else x.clone()
    for layer in cache.layers:
        for name, length in vars(layer).items():
            if name.startswith("cumulative_length") and length > 0:
                vars(layer)[name] = length - kept.count(False)
    return cache


def _attends(cache: Any) -> list[bool]:
    return [isinstance(layer, transformers.DynamicLayer) for layer in cache.layers]


def passes_for(sequences: Mapping[int, Sequence], tokens: Mapping[int, list[int]]) -> list[list[int]]:
    """The sequences that share each pass, for a batch that leaves its padding to the engine.

    Only full attention can mask pads that come between a sequence's tokens. They would fill a conv window or
    a sliding one, so in such a model only new sequences are padded, and the others go by the length of their
    pieces. A divergence is then never due to padding that the adapter chose.
    """
    cache = next(iter(sequences.values())).cache
    if all(type(layer) is transformers.DynamicLayer for layer in cache.layers):
        return [list(tokens)]
    groups: dict[int, list[int]] = {}
    for seq, piece in tokens.items():
        groups.setdefault(len(piece) if sequences[seq].real else 0, []).append(seq)
    return list(groups.values())


class Batch:
    """One forward pass. Without `padding`, it pads on the left and leaves no pad in a cache."""

    def __init__(self, sequences: list[Sequence], pieces: list[list[int]], padding: Padding | None) -> None:
        self._sequences, self._pieces, self._keeps_pads = sequences, pieces, padding is not None
        padding = padding or Padding("left", max(map(len, pieces)))
        self._width, self._past = padding.width, max(len(each.real) for each in sequences)

        def filled(piece: list[Any], pad: Any) -> list[Any]:
            pads = [pad] * (padding.width - len(piece))
            return pads + piece if padding.side == "left" else piece + pads

        self._ids = [filled(piece, _PAD) for piece in pieces]
        self._real = [filled([True] * len(piece), False) for piece in pieces]
        self.cache = _joined(sequences)

    def inputs(self, model: Any) -> dict[str, torch.Tensor]:
        """All but the cache. Positions are counted from the mask, as `generate` does."""
        rows = [
            [False] * (self._past - len(each.real)) + each.real + real
            for each, real in zip(self._sequences, self._real, strict=True)
        ]
        mask = torch.tensor(rows, dtype=torch.long, device=model.device)
        inputs = {"input_ids": torch.tensor(self._ids, device=model.device)}
        inputs["attention_mask"] = mask if any(_attends(self.cache)) else mask[:, -self._width :]
        if "position_ids" in inspect.signature(type(model).forward).parameters:
            inputs["position_ids"] = (mask.cumsum(-1) - 1).masked_fill(mask == 0, 0)[:, -self._width :]
        return inputs

    def splitting(self, taps: list[Tap]) -> Tap:
        """Gives each tap the rows of its own tokens."""

        def split(name: str, value: Any, /) -> None:
            rows = value.reshape(len(taps), self._width, -1)
            for tap, own, real in zip(taps, rows, self._real, strict=True):
                tap(name, own[real])

        return split

    def finish(self) -> None:
        for row, (each, real) in enumerate(zip(self._sequences, self._real, strict=True)):
            new = [True] * self._width if self._keeps_pads else real
            kept = [False] * (self._past - len(each.real)) + [True] * len(each.real) + new
            each.cache = _row_of(self.cache, row, kept)
            each.tokens += self._pieces[row]
            each.real += itertools.compress(real, new)
