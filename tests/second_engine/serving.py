"""The engine as one that serves long contexts is built: in micro-batches, tiles and shares, with windows.

Nothing here holds all the scores of a step, so a step may have tens of thousands of tokens.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from arithmetic import Array, round_to
from engine import STATES, Layer, Piece, rope_frequencies
from routines import LOG2_E, Kernels, swap

NO_SCORE = -1e30  # Where a softmax starts. With -inf, a tile that is all hidden would give NaN.


class Partial(NamedTuple):
    """A softmax over some of the keys, in base 2: its top score, sum of weights and weighted values."""

    top: Array
    total: Array
    weighted: Array


class Tiled(Kernels):
    """FlashAttention in prefill, flash decoding in decode, and Mamba-2 in chunks."""

    query_tile, key_tile = 256, 128
    share = 512  # In decode, each run of so many keys has its own softmax, and these are then merged.
    folds_scale = False  # The scale goes into q, which is rounded again.
    operands: str | None = None  # The type of attention's operands, if it is not that of the activations.
    mamba_chunk = 256

    def operand(self, x: Array) -> Array:
        return round_to(self.operands or self.dtype, x)

    def hides(self, query: Array, key: Array, window: int) -> Array:
        return (key > query) | (key <= query - window) if window else key > query

    def keys_for(self, first: int, last: int, window: int) -> range:
        """The positions that are visited for the queries from `first` to `last`."""
        return range(max(0, first - window + 1) if window else 0, last + 1)

    def shares(self, keys: range) -> list[range]:
        return [keys[i : i + self.share] for i in range(0, len(keys), self.share)]

    def tiled_attention(self, q: Array, k: Array, v: Array, scale: float, end: int, window: int) -> Array:
        """q is [T, H, d], and k and v are [S, G, d]. The last row of each is at position `end` - 1."""
        k, v = self.share_heads(k, q.shape[1]), self.share_heads(v, q.shape[1])
        scale *= LOG2_E
        if self.folds_scale:
            q, scale = self.operand(q * scale), 1.0
        if self.operands:
            q, k, v = (self.operand(x) for x in (q, k, v))
        start, oldest = end - len(q), end - len(k)
        q, k, v = (np.ascontiguousarray(x.swapaxes(0, 1)) for x in (q, k, v))

        def over(queries: range, keys: range) -> Partial:
            own = q[:, queries.start - start : queries.stop - start]
            top = np.full_like(own[..., :1], NO_SCORE)
            part = Partial(top, 0 * top, np.zeros((*own.shape[:2], v.shape[-1]), self.register))
            for i in range(0, len(keys), self.key_tile):
                tile = keys[i : i + self.key_tile]
                rows = slice(tile.start - oldest, tile.stop - oldest)
                hidden = self.hides(np.array(queries)[:, None], np.array(tile), window)
                scores = np.where(hidden, -np.inf, self.matmul(own, swap(k[:, rows])) * scale)
                part = self.take_tile(part, scores, v[:, rows])
            return part

        results = []
        for first in range(start, end, self.query_tile):
            queries = range(first, min(end, first + self.query_tile))
            keys = self.keys_for(first, queries[-1], window)
            keys = keys[max(0, oldest - keys.start) :]
            parts = [over(queries, share) for share in (self.shares(keys) if end - start == 1 else [keys])]
            results.append(self.merge(parts))
        return self.store(np.concatenate(results, 1).swapaxes(0, 1))

    def take_tile(self, part: Partial, scores: Array, v: Array) -> Partial:
        top = np.maximum(part.top, scores.max(-1, keepdims=True))
        rescale, weights = np.exp2(part.top - top), np.exp2(scores - top)
        total = self.add_weights(part.total * rescale, weights)
        return Partial(top, total, part.weighted * rescale + self.matmul(self.operand(weights), v))

    def add_weights(self, total: Array, weights: Array) -> Array:
        return total + weights.sum(-1, keepdims=True)

    def merge(self, parts: list[Partial]) -> Array:
        """Each share's result is stored as an activation first, as in vLLM's paged attention."""
        top = np.max([part.top for part in parts], 0)
        totals = [part.total * np.exp2(part.top - top) for part in parts]
        results = [self.store(part.weighted / part.total) for part in parts]
        return np.asarray(sum(y * (total / sum(totals)) for y, total in zip(results, totals, strict=True)))

    def mamba(
        self, x: Array, b: Array, c: Array, dt: Array, rate: Array, state: Array
    ) -> tuple[Array, Array]:
        """Every product takes operands in the type of the activations. The carried state stays in f32."""
        if len(x) == 1:
            return super().mamba(x, b, c, dt, rate, state)
        outputs = []
        for t in range(0, len(x), self.mamba_chunk):
            u, key, query, step = (
                y[t : t + self.mamba_chunk].swapaxes(0, 1) for y in (x, b, c, dt[..., None])
            )
            log_decay = np.cumsum(-rate[:, None, None] * step, 1)
            within = self.store(query @ swap(key) * self.decays(log_decay) * swap(step)) @ u
            outputs.append((within + query @ self.store(state) * np.exp(log_decay)).swapaxes(0, 1))
            written = self.store(key * np.exp(log_decay[:, -1:] - log_decay) * step)
            state = state * np.exp(log_decay[:, -1:]) + swap(written) @ u
        return np.concatenate(outputs), state

    def decays(self, log_decay: Array) -> Array:
        """From token j of a chunk to token i."""
        return np.tril(np.exp(np.minimum(log_decay - swap(log_decay), 0)))


def scaled_rope(config: dict[str, Any], head_size: int, length: int) -> tuple[Array, float]:
    """The frequencies, and the factor on cos and sin, for a step that ends at this length."""
    rope = config["rope_parameters"]
    kind, factor = rope["rope_type"], rope.get("factor", 1)
    context = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
    frequencies = rope_frequencies(config, head_size)
    pairs = np.arange(len(frequencies))
    if kind == "longrope":
        divisors = np.array(rope["long_factor" if length > context else "short_factor"])
        return frequencies / divisors, math.sqrt(1 + math.log(factor) / math.log(context))
    if kind == "dynamic":
        growth = factor * max(length, context) / context - (factor - 1)
        return frequencies * growth ** (-pairs / (len(pairs) - 1)), 1.0
    if kind == "yarn":  # Pairs that turn 32 times in the context are kept, and those that turn once slowed.
        fast, slow = (len(pairs) * math.log(context / (n * math.tau), rope["rope_theta"]) for n in (32, 1))
        slowed = np.interp(pairs, [max(math.floor(fast), 0), math.ceil(slow)], [0, 1])
        return frequencies * (1 - slowed + slowed / factor), 1 + 0.1 * math.log(factor)
    return frequencies, 1.0


class Serving(Layer):
    """It takes no pads. `step` is what the engine was given, and `piece` the micro-batch that is running."""

    kernels: Tiled
    micro_batch = 512
    sliding = (
        "whole"  # What a sliding layer keeps: "whole", "trimmed" to the window, or a "ring" of that size.
    )
    fresh = False  # A micro-batch attends to its own keys as RoPE left them in registers, and to its values.

    @property
    def window(self) -> int:
        slides = "sliding_window" in self.config and "sliding" in self.config["layer_types"][self.index]
        return self.config["sliding_window"] if slides else 0

    @property
    def end(self) -> int:
        return self.piece.start + self.piece.count

    def forward(self, residual: Array, piece: Piece) -> Array:
        self.step, self.in_reach = piece, {}
        outputs, taps = [], []
        for i in range(0, piece.count, self.micro_batch):
            rows = residual[i : i + self.micro_batch]
            outputs.append(super().forward(rows, replace(piece, start=piece.start + i, count=len(rows))))
            taps.append(self.taps)
        self.taps = {
            stage: last if stage in STATES else np.concatenate([each[stage] for each in taps])
            for stage, last in taps[-1].items()
        }
        return np.concatenate(outputs)

    def positions(self) -> Array:
        return np.arange(self.piece.start, self.end, dtype=self.kernels.register)

    def length_for_rope(self) -> int:
        return self.step.start + self.step.count

    def rope(self, stage: str, x: Array) -> Array:
        kernels = self.kernels
        frequencies, amplitude = scaled_rope(self.config, x.shape[-1], self.length_for_rope())
        angles = self.positions()[:, None, None] * frequencies.astype(kernels.register)
        cos, sin = (amplitude * each for each in kernels.cos_sin(angles))
        self.unrounded = kernels.rotate(x, cos, sin)  # That of the keys comes last.
        return kernels.store(self.unrounded)

    def write_cache(self, stage: str, earlier: Array, rows: Array) -> Array:
        if self.window and self.sliding == "ring":
            earlier = self.unroll(earlier)
        self.in_reach[stage] = held = np.concatenate([earlier, rows])
        if not self.window or self.sliding == "whole":
            return held
        return self.roll(held[-self.window :]) if self.sliding == "ring" else held[-self.window :]

    def roll(self, rows: Array) -> Array:
        """Position p goes to row p modulo the window."""
        return np.roll(rows, self.end % len(rows), 0)

    def unroll(self, ring: Array) -> Array:
        return np.roll(ring, -self.piece.start, 0)

    def read_cache(self, stage: str, new_rows: Array) -> Array:
        held = self.in_reach[stage]
        if not self.fresh:
            return self.kernels.from_cache(held, new_rows)
        return np.concatenate([held[: -len(new_rows)], self.unrounded if stage == "k_cache" else new_rows])

    def attend(self, q: Array, k: Array, v: Array, scale: float) -> Array:
        k, v = self.read_cache("k_cache", k), self.read_cache("v_cache", v)
        return self.kernels.tiled_attention(q, k, v, scale, self.end, self.window)


def variant(*bases: type, **settings: Any) -> Any:
    """A subclass with other values for the settings that stand at the top of Tiled and Serving."""
    return type(bases[0].__name__, bases, settings)
