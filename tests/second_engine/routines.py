"""Norms, RoPE, attention, convolutions and scans, each in the forms that real engines give it.

T is the number of tokens in a piece, S the length of the sequence, H the heads and d their size.
"""

from __future__ import annotations

import math

import numpy as np
from arithmetic import HALF, Arithmetic, Array, round_to, truncate_to_tf32

LOG2_E = math.log2(math.e)


def swap(x: Array) -> Array:
    """Transposes the last two axes."""
    return x.swapaxes(-1, -2)


class Kernels(Arithmetic):
    chunk = 64  # Tokens in a chunk of the delta net, and keys in a tile of FlashAttention.

    def sum_of_squares(self, x: Array) -> Array:
        if "serial-norm" in self.kinds:
            return np.cumsum(x * x, -1)[..., -1:]  # llama2.c adds one channel after another, in f32.
        return np.asarray((x * x).sum(-1, keepdims=True))

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        """Not stored, since a gate may follow in the same kernel."""
        scale = 1 / np.sqrt(self.sum_of_squares(x) / float(x.shape[-1]) + eps)
        return np.asarray(weight * self.between(x * scale))

    def swiglu(self, gate: Array, up: Array) -> Array:
        return self.store(self.between(self.silu(gate)) * up)

    def rope(self, x: Array, start: int, frequencies: Array) -> Array:
        """Rotates the pairs (m, m + R/2) among the first R channels of x [T, H, d]."""
        positions = np.arange(start, start + len(x), dtype=self.register)
        cos, sin = self.cos_sin(positions[:, None, None] * frequencies.astype(self.register))
        return self.store(self.rotate(x, cos, sin))

    def rotate(self, x: Array, cos: Array, sin: Array) -> Array:
        if "16-bit-rope" in self.kinds:
            cos, sin = self.store(cos), self.store(sin)
        a, b, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], -1)
        first = self.between(a * cos) - self.between(b * sin)
        second = self.between(a * sin) + self.between(b * cos)
        return np.concatenate([first, second, rest], -1)

    def to_cache(self, rows: Array) -> Array:
        return round_to(self.cache_type, rows)

    def from_cache(self, cache: Array, new_rows: Array) -> Array:
        """What attention reads, given the step's rows as they were before the cache took them."""
        return cache

    def share_heads(self, x: Array, heads: int) -> Array:
        """Gives each head of x [T, G, d] to a run of neighbours."""
        return x.repeat(heads // x.shape[1], 1)

    def is_hidden(self, query: Array, key: Array) -> Array:
        """The mask, for a column of the queries' positions and a row of the keys'."""
        return key > query

    def attention(self, q: Array, k: Array, v: Array, scale: float) -> Array:
        """Causal attention of the last T tokens, q [T, H, d], over caches [S, G, d]."""
        k, v = self.share_heads(k, q.shape[1]), self.share_heads(v, q.shape[1])
        q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
        count, length = q.shape[1], k.shape[1]
        hidden = self.is_hidden(np.arange(length - count, length)[:, None], np.arange(length))
        mask: Array = np.where(hidden, -np.inf, 0).astype(self.register)
        if "f16-attention" in self.kinds:
            y = self.f16_attention(round_to("f16", q) @ swap(k) * scale, v)
        elif "flash-attention" in self.kinds:
            y = self.flash_attention(self.matmul(q, swap(k)) * (scale * LOG2_E) + mask, v)
        elif "eager-attention" in self.kinds:
            # transformers stores the scores before and after their scale, and the softmax's weights.
            scores = self.store(self.store(self.matmul(q, swap(k))) * scale)
            y = self.matmul(self.store(self.softmax(scores + mask)), v)
        else:
            y = self.softmax(q @ swap(k) * scale + mask) @ v
        return self.store(y.swapaxes(0, 1))

    def flash_attention(self, scores: Array, v: Array) -> Array:
        """An online softmax in base 2. Its weights are rounded for the product, but not for their sum."""
        top = np.full_like(scores[..., :1], -np.inf)
        total = np.zeros_like(top)
        y = np.zeros((*scores.shape[:2], v.shape[-1]), np.float32)
        for s in range(0, v.shape[1], self.chunk):
            tile = scores[..., s : s + self.chunk]
            new_top = np.maximum(top, tile.max(-1, keepdims=True))
            rescale, weights = np.exp2(top - new_top), np.exp2(tile - new_top)
            total = total * rescale + weights.sum(-1, keepdims=True)
            y = y * rescale + self.matmul(self.store(weights), v[:, s : s + self.chunk])
            top = new_top
        return np.asarray(y / total)

    def f16_attention(self, scores: Array, v: Array) -> Array:
        """An online softmax that adds one value after another to a sum in f16, as llama.cpp b9222 does."""
        heads, count, length = scores.shape
        tops = np.maximum.accumulate(scores, -1)
        weights = self.exp(scores - tops)
        rescales = self.exp(-np.diff(tops, prepend=tops[..., :1]))
        total = np.zeros((heads, count, 1), np.float32)
        y = np.zeros((heads, count, v.shape[-1]), np.float32)
        for s in range(length):
            rows = slice(max(0, s - (length - count)), count)  # The tokens that can see position s.
            seen, weight, rescale = y[:, rows], weights[:, rows, s, None], rescales[:, rows, s, None]
            moved = rescale[..., 0] != 1
            seen[moved] = round_to("f16", seen[moved] * rescale[moved])
            seen[...] = round_to("f16", seen + weight * v[:, s, None])
            total[:, rows] = total[:, rows] * rescale + weight
        return y / total

    def conv(self, window: Array, weight: Array, bias: Array | None) -> Array:
        """A causal convolution and SiLU. `window` is the K-1 earlier rows and then the T new ones."""
        taps = weight.shape[-1]
        count = len(window) - taps + 1
        y = np.asarray(sum(window[j : j + count] * weight[:, 0, j] for j in range(taps)))
        return self.store(self.silu(self.between(y if bias is None else y + bias)))

    def l2_norm(self, x: Array) -> Array:
        return np.asarray(x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6))

    def delta_net(
        self, q: Array, k: Array, v: Array, beta: Array, g: Array, state: Array
    ) -> tuple[Array, Array]:
        """The gated delta rule's output and new state [H, dk, dv]. g [T, H] is the log of the decay."""
        q, k = self.l2_norm(q), self.l2_norm(k)
        scale = float(q.shape[-1] ** -0.5)
        outputs = []
        if "chunked-delta" in self.kinds and len(q) > 1:
            by_head = [
                x.swapaxes(0, 1) for x in (self.store(q), self.store(k), v, beta[..., None], g[..., None])
            ]
            for t in range(0, len(q), self.chunk):
                q_part, k_part, v_part, beta_part, g_part = (x[:, t : t + self.chunk] for x in by_head)
                y, state = self.delta_chunk(q_part, k_part, v_part, beta_part, g_part, state, scale)
                outputs.append(y.swapaxes(0, 1))
            return self.store(np.concatenate(outputs)), state
        decay = self.exp(g)
        for t in range(len(q)):
            rows = q[t, :, None] * scale, k[t, :, None], v[t, :, None]
            y, state = self.delta_step(*rows, beta[t, :, None, None], decay[t, :, None, None], state)
            outputs.append(y[:, 0])
        return self.store(np.stack(outputs)), state

    def delta_step(
        self, q: Array, k: Array, v: Array, beta: Array, decay: Array, state: Array
    ) -> tuple[Array, Array]:
        """One token. q, k and v are [H, 1, d], and beta and decay [H, 1, 1]."""
        state = state * decay
        state = state + swap(k) * (beta * (v - k @ state))
        return q @ state, state

    def delta_chunk(
        self, q: Array, k: Array, v: Array, beta: Array, g: Array, state: Array, scale: float
    ) -> tuple[Array, Array]:
        """One chunk, with heads first, rounded where flash-linear-attention 0.6.2 rounds it.

        Every product takes operands in the type of the activations. Only the state that goes from chunk to
        chunk stays in f32. In f32, this is the algorithm that transformers uses without that library.
        """
        store = self.store
        log_decay = np.cumsum(g, 1) * LOG2_E
        since_start, until_end = np.exp2(log_decay), np.exp2(log_decay[:, -1:] - log_decay)
        decays = np.tril(np.exp2(np.minimum(log_decay - swap(log_decay), 0)))  # From token j to token i.
        # gated_delta_rule/chunk_fwd_intra.py
        inverse = store(self.invert(np.tril(k @ swap(k) * decays * beta, -1)))
        u = store(inverse @ store(v * beta))
        w = store(inverse @ store(store(k * beta) * since_start))
        # common/chunk_delta_h.py
        stored_state = store(state)
        change = u - w @ stored_state
        state = state * since_start[:, -1:] + swap(k) @ store(change * until_end)
        # common/chunk_o.py
        y = q @ stored_state * since_start * scale + store(q @ swap(k) * decays * scale) @ store(change)
        return y, state

    def invert(self, lower: Array) -> Array:
        """(I + lower)⁻¹: blocks of 16 by substitution, which are then merged in pairs.

        With 16-bit activations the merging products take TF32 operands, as they do before Triton 3.6.
        """
        size = lower.shape[-1]
        inverse: Array = np.zeros_like(lower) + np.eye(size, dtype=lower.dtype)
        if size <= 16:
            for i in range(1, size):
                inverse[:, i : i + 1, :i] = -lower[:, i : i + 1, :i] @ inverse[:, :i, :i]
            return inverse

        def dot(a: Array, b: Array) -> Array:
            return truncate_to_tf32(a) @ truncate_to_tf32(b) if self.dtype in HALF else a @ b

        n = 32 if size > 32 else 16
        inverse[:, :n, :n], inverse[:, n:, n:] = self.invert(lower[:, :n, :n]), self.invert(lower[:, n:, n:])
        inverse[:, n:, :n] = -dot(dot(inverse[:, n:, n:], lower[:, n:, :n]), inverse[:, :n, :n])
        return inverse

    def mamba(
        self, x: Array, b: Array, c: Array, dt: Array, rate: Array, state: Array
    ) -> tuple[Array, Array]:
        """Mamba-2's output, not yet stored, and its new state [H, N, P], token by token."""
        decay = self.exp(-rate * dt)
        outputs = []
        for t in range(len(x)):
            state = state * decay[t, :, None, None] + (b[t] * dt[t, :, None])[:, :, None] * x[t, :, None]
            outputs.append((c[t, :, None] @ state)[:, 0])
        return np.stack(outputs), state
