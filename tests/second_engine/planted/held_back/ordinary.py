"""Held-back bugs of the kinds that most ports of a model have at some time."""

import numpy as np
from engine import Engine
from routines import Kernels, swap

from planted.bug import (
    TWO_SEQUENCES,
    Faulty,
    group,
)
from planted.held_back.models import BIASED, LLAMA, MOE, QWEN

BUGS = []
bug = group("ordinary", BUGS)


@bug(LLAMA, 0, "q_rope", "rope_position", everywhere=True)
class PositionsCountFromOne(Kernels):
    """Positions are the running sum of the mask, and 1 is never subtracted."""

    def rope(self, x, start, frequencies):
        return super().rope(x, start + 1, frequencies)


@bug(QWEN, 3, "q_rope", "rope_position")
class PositionFrozenAtCapture(Kernels):
    """The decode graph keeps the position with which it was captured."""

    captured = None

    def rope(self, x, start, frequencies):
        if len(x) == 1:
            start = self.captured = self.captured or start
        return super().rope(x, start, frequencies)


@bug(QWEN, 0, "q_rope", "rope_layout")
class LastChannelsRotated(Kernels):
    """The rotary part is taken from the end of the head, as in DeepSeek."""

    def rope(self, x, start, frequencies):
        width = 2 * len(frequencies)
        return np.roll(super().rope(np.roll(x, width, -1), start, frequencies), -width, -1)


@bug(LLAMA, 1, "v_cache", "rope_layout")
class ValuesRotatedToo(Faulty):
    """The kernel that rotates and stores the keys is also used for the values."""

    def write_cache(self, stage, earlier, rows):
        return super().write_cache(stage, earlier, self.rope(stage, rows) if stage == "v_cache" else rows)


@bug(LLAMA, 2, "attn", "mask")
class PrefillNotCausal(Kernels):
    """The flag `causal` is left at its default of false."""

    def is_hidden(self, query, key):
        return key > query[-1] + 0 * query


@bug(MOE, 2, "attn", "mask")
class WindowLeftOn(Kernels):
    """A token sees the last 20 positions alone."""

    def is_hidden(self, query, key):
        return (key > query) | (key <= query - 20)


@bug(QWEN, 3, "attn", "scale")
class SoftmaxScaleTwice(Kernels):
    """The caller scales the queries, and the kernel scales the scores."""

    def attention(self, q, k, v, scale):
        return super().attention(q, k, v, scale * scale)


@bug(LLAMA, 1, "attn", "head_mapping")
class AllHeadsReadFirstKvHead(Kernels):
    """The cache's head stride is 0, as for a model with one key head."""

    def share_heads(self, x, heads):
        return super().share_heads(x[:, :1], heads)


@bug(LLAMA, 2, "k_cache", "cache_offset")
class SecondPrefillWritesFromRowZero(Faulty):
    """A prefill's slots ignore the cached length."""

    def write_cache(self, stage, earlier, rows):
        if self.is_decode:
            return super().write_cache(stage, earlier, rows)
        cache = np.concatenate([earlier, 0 * rows])
        cache[: len(rows)] = rows
        return cache


@bug(BIASED, 1, "mlp_out", "scale")
class BiasAddedByEachRank(Faulty):
    """Both ranks add the bias before the all-reduce."""

    def product_down_proj(self, x, weight, bias):
        return self.kernels.linear(x, weight, 2 * bias)


@bug(MOE, 1, "output", "term_dropped")
class MlpOverwritesResidual(Faulty):
    """The last GEMM has a beta of 0, not 1."""

    def add(self, stage, residual, term):
        return super().add(stage, residual * (stage != "output"), term)


@bug(LLAMA, 1, "mlp_act", "activation")
class SiluLacksItsFactor(Kernels):
    """The gate is sigmoid(x), not x times that."""

    def silu(self, x):
        return self.sigmoid(x)


@bug(QWEN, 1, "conv", "activation", everywhere=True)
class ConvWithoutSilu(Kernels):
    """The convolution's activation is left at its default of none."""

    def conv(self, window, weight, bias):
        return self.store(sum(window[j : len(window) - 3 + j] * weight[:, 0, j] for j in range(4)))


@bug(QWEN, 2, "scan_gated", "norm_offset")
class GatedNormGetsOne(Faulty):
    """The gated norm multiplies by 1 + w, as the model's other norms do."""

    def weight(self, name):
        return super().weight(name) + (name == "linear_attn.norm.weight")


@bug(MOE, 1, "scan_gated", "norm_axis")
class GatedNormOverAllHeads(Kernels):
    """The gated norm takes one statistic for the whole row."""

    def sum_of_squares(self, x):
        total = super().sum_of_squares(x)
        return total.mean(1, keepdims=True) if x.ndim == 3 else total


@bug(QWEN, 1, "conv_state", "layout")
class WindowSavedNewestFirst(Faulty):
    """A prefill saves its last rows while it counts backwards."""

    def next_window(self, window, rows):
        return super().next_window(window, rows)[:: 1 if self.is_decode else -1]


@bug(QWEN, 2, "scan", "state_stale")
class DecodeReadsOlderBuffer(Faulty):
    """The state has two buffers, and a decode step reads the one from before the last step."""

    before = None

    def scan(self, q, k, v, beta, g, state):
        older, self.before = self.before, state
        return super().scan(q, k, v, beta, g, older if self.is_decode else state)


@bug(MOE, 0, "scan", "scale")
class ScanLacksQueryScale(Faulty):
    """The delta net's queries are not divided by the root of their size."""

    def spoil_scan(self, y):
        return y * self.config["linear_key_head_dim"] ** 0.5


@bug(QWEN, 1, "scan", "term_dropped")
class DeltaRuleWithoutRecall(Kernels):
    """The value is written as it is, and what the state already holds for its key is not subtracted."""

    def delta_step(self, q, k, v, beta, decay, state):
        state = state * decay + swap(k) * (beta * v)
        return q @ state, state


@bug(QWEN, 2, "scan", "update_order")
class DecayAfterWrite(Kernels):
    """The state takes the token first, and decays afterwards."""

    def delta_step(self, q, k, v, beta, decay, state):
        state = super().delta_step(q, k, v, beta, 1, state)[1] * decay
        return q @ state, state


@bug(MOE, 1, "scan", "state_leaked", **TWO_SEQUENCES)
class DecodeReadsSlotZero(Faulty):
    """The decode kernel loads the recurrent state without the slot's offset."""

    def state(self, stage, *shape):
        if stage == "recurrent_state" and self.is_decode:
            return self.states[self.index, 0, stage]
        return super().state(stage, *shape)


@bug(MOE, 2, "experts_out", "layout")
class ExpertRowsTakenAsInterleaved(Faulty):
    """An expert's gate and up rows are read in turn, as in gpt-oss, though they lie in halves."""

    def weight(self, name):
        weight = super().weight(name)
        return np.concatenate([weight[:, ::2], weight[:, 1::2]], 1) if "gate_up" in name else weight


@bug(MOE, 0, "experts_out", "update_order")
class ShareAppliedToInput(Faulty):
    """An expert's weight multiplies its input, as in Llama 4."""

    def expert(self, expert, x, share):
        return super().expert(expert, self.kernels.store(x * share), 1)


@bug(QWEN, 0, "attn_gated", "term_dropped", "activation")
class AttentionGateSkipped(Faulty):
    """The output gate is never applied."""

    def gated_attention(self, y, gate):
        return y


@bug(LLAMA, None, "embed", "scale")
class EmbeddingScaledAsInGemma(Engine):
    """The embeddings are multiplied by the root of the hidden size."""

    def embed(self, tokens):
        return self.kernels.store(super().embed(tokens) * self.config["hidden_size"] ** 0.5)
