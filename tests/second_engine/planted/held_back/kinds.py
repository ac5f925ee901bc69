"""Held-back bugs of the eight blatant kinds."""

import numpy as np
from arithmetic import round_bits
from engine import Engine, rope_frequencies
from quantisers import float8, quantise
from routines import Kernels

from planted.bug import (
    CHUNKED,
    LEFT_PADS,
    PAGE,
    RIGHT_PADS,
    TWO_SEQUENCES,
    Faulty,
    group,
)
from planted.held_back.models import BIASED, LLAMA, MOE, QWEN

BUGS = []
padding = group("padding", BUGS)
parameter = group("parameter", BUGS)
function = group("function", BUGS)
operand = group("operand", BUGS)
partial_sum = group("partial-sum", BUGS)
narrower = group("narrower", BUGS)
confined = group("confined", BUGS)
two_at_once = group("two-at-once", BUGS)


@padding(QWEN, 1, "recurrent_state", "padding", **RIGHT_PADS)
class RightPadsDecayState(Faulty):
    """Beta is masked for the pads after a piece, and the decay is not."""

    def mask_gates(self, beta, g):
        return super().mask_gates(beta, g)[0], g


@padding(MOE, 1, "conv", "padding", pieces=(17, 6, 1, 1, 1, 1), **LEFT_PADS)
class ZeroPadsPushWindowOut(Faulty):
    """Zeroed pads lie between the carried window and the first real token."""

    def spoil_conv(self, y):
        rows = self.piece.padded(self.taps["qkv_proj"])
        window = np.concatenate([self.state("conv_state", 3, y.shape[1]), rows])
        return self.kernels.conv(window, self.weight("linear_attn.conv1d.weight"), None)


@padding(LLAMA, 1, "attn", "padding", "mask", pieces=(21, 1, 1, 1, 1), **RIGHT_PADS)
class DecodeSeesRightPads(Faulty):
    """The pads' keys and values stay in a buffer that every decode step reads as well."""

    def attend(self, q, k, v, scale):
        if not self.is_decode:
            self.pads = {"k_cache": k[self.piece.count :], "v_cache": v[self.piece.count :]}
        return super().attend(q, k, v, scale)

    def read_cache(self, stage, new_rows):
        cache = super().read_cache(stage, new_rows)
        return np.concatenate([self.pads[stage], cache]) if self.is_decode else cache


@parameter(LLAMA, 2, "q_rope", "rope_layout")
class RopeBaseByNtk(Faulty):
    """The base is stretched for a context twice as long, though the prompt is short."""

    def rope(self, stage, x):
        size = x.shape[-1]
        base = LLAMA.theta * 2 ** (size / (size - 2))
        return self.kernels.rope(x, self.piece.start, rope_frequencies({"rope_theta": base}, size))


@parameter(LLAMA, 0, "attn", "saturation", "activation", everywhere=True)
class ScoresClampedAgainstOverflow(Kernels):
    """Scores are cut off at 3 in place of subtracting their maximum."""

    def softmax(self, x):
        return super().softmax(np.minimum(x, 3))


@parameter(QWEN, None, "logits", "activation", "saturation")
class LogitsSoftcappedAtFifteen(Engine):
    """Another model's softcap of 15 is applied."""

    def logits(self, x):
        return self.kernels.store(15 * np.tanh(super().logits(x) / 15))


@function(QWEN, 2, "scan_gated", "activation")
class GroupNormForGatedNorm(Faulty):
    """Each head's mean is subtracted, as the library's other gated norm does."""

    def gated_norm(self, y, z):
        return super().gated_norm(y - y.mean(-1, keepdims=True), z)


@function(LLAMA, 1, "attn", "activation", "update_order")
class KeySplitsAveraged(Kernels):
    """A decode step takes a softmax over each half of the keys, and averages the two results."""

    def attention(self, q, k, v, scale):
        if len(q) > 1:
            return super().attention(q, k, v, scale)
        half = len(k) // 2
        first = super().attention(q, k[:half], v[:half], scale)
        return self.store((first + super().attention(q, k[half:], v[half:], scale)) / 2)


@function(LLAMA, 2, "mlp_norm", "update_order", "term_dropped")
class MlpBesideMixer(Faulty):
    """The MLP's norm reads the residual from before the mixer's term, as in GPT-NeoX."""

    def norm(self, name, x):
        return super().norm(name, self.taps["input"] if name == "post_attention_layernorm" else x)


@operand(LLAMA, 1, "mlp_norm", "wrong_weight")
class MlpNormWithMixerWeight(Faulty):
    """Both norms of the layer get the first one's weight."""

    def weight(self, name):
        return super().weight(name.replace("post_attention_layernorm", "input_layernorm"))


@operand(QWEN, 2, "conv", "wrong_weight")
class ConvWeightOfFirstScan(Faulty):
    """The convolution's weight is packed once, and every delta net uses that copy."""

    def weight(self, name):
        return self.weights[f"layers.1.{name}"] if "conv1d" in name else super().weight(name)


@operand(MOE, 1, "experts_out", "wrong_row", "layout")
class ExpertResultsNotUnsorted(Faulty):
    """Rows are sorted by their best expert for the grouped GEMM, and are never put back."""

    def spoil_experts_out(self, y):
        return y[np.argsort(self.taps["router"].argmax(1), kind="stable")]


@operand(LLAMA, 2, "attn", "cache_offset", "wrong_row", pieces=(37, 5, 1, 1))
class KeyPagesInPoolOrder(Faulty):
    """A decode step reads keys by the pool's order, in which the first two pages are swapped."""

    def read_cache(self, stage, new_rows):
        cache = super().read_cache(stage, new_rows)
        if stage == "k_cache" and self.is_decode:
            return np.concatenate([cache[PAGE : 2 * PAGE], cache[:PAGE], cache[2 * PAGE :]])
        return cache


@partial_sum(QWEN, 1, "qkv_proj", "term_dropped")
class SplitKSliceOverwritten(Faulty):
    """The second of three slices of K is stored, not added, so the first is lost."""

    def product_in_proj_qkv(self, x, weight, bias):
        third = x.shape[1] // 3
        return self.kernels.linear(x[:, third:], weight[:, third:])


@partial_sum(MOE, 2, "experts_out", "term_dropped")
class ExpertRankMissing(Faulty):
    """The rank with the last two experts is left out of the combine."""

    def expert(self, expert, x, share):
        return super().expert(expert, x, share * (expert < 6))


@partial_sum(QWEN, 2, "scan", "state_stale", "state_not_read", "term_dropped", **CHUNKED, pieces=(9, 75, 1))
class EveryChunkGetsInitialState(Kernels):
    """Each chunk's output reads the state with which the piece began."""

    def delta_net(self, q, k, v, beta, g, state):
        self.initial = state
        return super().delta_net(q, k, v, beta, g, state)

    def delta_chunk(self, q, k, v, beta, g, state, scale):
        y = super().delta_chunk(q, k, v, beta, g, self.initial, scale)[0]
        return y, super().delta_chunk(q, k, v, beta, g, state, scale)[1]


@narrower(QWEN, 3, "v_cache", "precision")
class ValuesCachedInE5m2(Faulty):
    """The values, and not the keys, are cached in E5M2."""

    def write_cache(self, stage, earlier, rows):
        return super().write_cache(stage, earlier, float8(rows, "fp8_e5m2") if stage == "v_cache" else rows)


@narrower(LLAMA, 1, "mixer_out", "precision")
class AllReduceInFp8(Faulty):
    """Two ranks exchange their shares in E4M3, with a scale for each row."""

    def product_o_proj(self, x, weight, bias):
        cuts = np.array_split(np.arange(x.shape[1]), 2)
        shares = (self.kernels.linear(x[:, cut], weight[:, cut]) for cut in cuts)
        return sum(quantise("fp8_e4m3", y, scale=None).values("f32").reshape(y.shape) for y in shares)


@narrower(LLAMA, 2, "q_rope", "precision", "rope_position", pieces=(270, 1, 1))
class PositionsInBf16(Kernels):
    """Positions are made in the model's type, which has no odd number past 256."""

    def rope(self, x, start, frequencies):
        positions = round_bits(np.arange(start, start + len(x)), 8)
        rows = [
            Kernels.rope(self, row[None], int(p), frequencies) for row, p in zip(x, positions, strict=True)
        ]
        return np.concatenate(rows)


@confined(LLAMA, 1, "attn", "head_mapping")
class OneHeadReadsNeighbouringGroup(Kernels):
    """A group's boundary is tested with <=, so the fourth head reads the first key head."""

    def share_heads(self, x, heads):
        return x[:, [0, 0, 0, 0, 1, 1]]


@confined(QWEN, 3, "mlp_norm", "norm_offset")
class FirstRowNormLacksOne(Faulty):
    """The peeled first iteration of the loop over rows multiplies by w, not by 1 + w."""

    def spoil_mlp_norm(self, x):
        weight = self.weight("post_attention_layernorm.weight")
        if not self.is_decode:
            x[0] = self.kernels.rms_norm(self.taps["mixer_residual"][0], weight, self.eps)
        return x


@confined(BIASED, 2, "k_proj", "term_dropped")
class LastChannelLacksBias(Faulty):
    """The bias is loaded under a bound that is one too low."""

    def product_k_proj(self, x, weight, bias):
        return self.kernels.linear(x, weight, np.append(bias[:-1], np.float32(0)))


@two_at_once(MOE, 1, "conv", "state_leaked", **TWO_SEQUENCES)
class PrefillStartsFromOtherSlot(Faulty):
    """A new sequence takes over both states of the one that ran before it."""

    def state(self, stage, *shape):
        if self.piece.start == 0 and self.piece.seq == 1:
            return self.states[self.index, 0, stage]
        return super().state(stage, *shape)


@two_at_once(LLAMA, 2, "attn", "mask", "scale")
class UnscaledAndOwnKeyHidden(Kernels):
    """The decode kernel has no softmax scale, and also stops one key short."""

    def attention(self, q, k, v, scale):
        return super().attention(q, k, v, scale) if len(q) > 1 else super().attention(q, k[:-1], v[:-1], 1.0)


@two_at_once(QWEN, 1, "conv", "state_not_read")
class DecodeStartsFromNothing(Faulty):
    """A decode step is taken for a new sequence, and reads neither state."""

    def state(self, stage, *shape):
        return super().state(stage, *shape) * (not self.is_decode)
