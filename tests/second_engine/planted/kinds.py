"""Blatant bugs of eight kinds that a fixed list of familiar mistakes does not cover."""

import numpy as np
from arithmetic import round_bits
from engine import Engine, rope_frequencies
from quantisers import float8, quantise
from routines import Kernels

from planted.bug import (
    CHUNKED,
    FLASH,
    LARGE_GATES,
    LEFT_PADS,
    LLAMA,
    LONG,
    MOE,
    PAGE,
    QWEN,
    REUSED_SLOT,
    RIGHT_PADS,
    TWO_SEQUENCES,
    Faulty,
    group,
)

BUGS = []
padding = group("padding", BUGS)
parameter = group("parameter", BUGS)
function = group("function", BUGS)
operand = group("operand", BUGS)
partial_sum = group("partial-sum", BUGS)
narrower = group("narrower", BUGS)
confined = group("confined", BUGS)
two_at_once = group("two-at-once", BUGS)


@padding(QWEN, 2, "conv_state", "padding", **RIGHT_PADS)
class RightPadsInConvWindow(Faulty):
    """The saved window is the last rows of the padded piece."""

    def next_window(self, window, rows):
        return window[-rows:]


@padding(MOE, 0, "conv_state", "padding", pieces=(14, 7, 1, 1, 1, 1), **RIGHT_PADS)
class ZeroedPadsInConvWindow(RightPadsInConvWindow):
    """Pads are zeroed before the mixer, and one or two of them end up in the saved window."""

    def spoil_mixer_norm(self, x):
        return self.piece.padded(x[self.piece.real])


@padding(QWEN, 0, "conv", "padding", **LEFT_PADS)
class LeftPadsReachConv(Faulty):
    """The first real tokens are convolved with the pads before them."""

    def spoil_qkv_proj(self, x):
        self.with_pads = x
        return x

    def spoil_conv(self, y):
        window = np.concatenate([self.state("conv_state", 3, y.shape[1]), self.with_pads])
        return self.kernels.conv(window, self.weight("linear_attn.conv1d.weight"), None)


@padding(QWEN, 2, "recurrent_state", "padding", **RIGHT_PADS)
class RightPadsInScan(Faulty):
    """The scan is not given the piece's length, and runs on through the pads."""

    def mask_gates(self, beta, g):
        return beta, g


@padding(MOE, 2, "scan", "padding", **LEFT_PADS)
class LeftPadsDecayState(Faulty):
    """Pads have a beta of zero but keep their decay, so a resumed sequence forgets too much."""

    def mask_gates(self, beta, g):
        return super().mask_gates(beta, g)[0], g


@padding(LLAMA, 1, "attn", "padding", "mask", **LEFT_PADS)
class LeftPadsAttended(Faulty):
    """A prefill's mask is causal and no more, so real tokens see the keys of the pads."""

    def attend(self, q, k, v, scale):
        start = self.piece.start
        k, v = (
            np.concatenate([self.taps[stage][:start], x]) for stage, x in (("k_cache", k), ("v_cache", v))
        )
        return self.kernels.attention(q, k, v, scale)


@parameter(LLAMA, 0, "q_rope", "rope_layout", everywhere=True)
class RopeBaseOfLlama3(Faulty):
    """The base is fixed at 500,000."""

    def rope(self, stage, x):
        return self.kernels.rope(x, self.piece.start, rope_frequencies({"rope_theta": 5e5}, x.shape[-1]))


@parameter(QWEN, 3, "q_rope", "rope_position", "rope_layout")
class RopeScaledLinearly(Kernels):
    """Positions are divided by 4, as for a longer context that was not asked for."""

    def rope(self, x, start, frequencies):
        return super().rope(x, start, frequencies / 4)


@parameter(LLAMA, 2, "attn", "activation", "saturation")
class ScoresSoftcapped(Kernels):
    """A softcap of 10 is left on."""

    def softmax(self, x):
        return super().softmax(np.where(np.isinf(x), x, 10 * np.tanh(x / 10)))


@parameter(LARGE_GATES, 1, "mlp_act", "activation", "saturation")
class GateClampedAtSeven(Kernels):
    """gpt-oss's limit on the gate is left on."""

    def swiglu(self, gate, up):
        return super().swiglu(np.minimum(gate, 7), up)


@parameter(LLAMA, 1, "q_proj", "saturation", "activation")
class QueriesClipped(Faulty):
    """Another model's clip_qkv of 3.5 is applied."""

    def spoil_q_proj(self, x):
        return np.clip(x, -3.5, 3.5)


@function(LLAMA, 1, "mixer_norm", "activation")
class LayerNormForRmsNorm(Kernels):
    """The mean is subtracted."""

    def rms_norm(self, x, weight, eps):
        return super().rms_norm(x - x.mean(-1, keepdims=True), weight, eps)


@function(QWEN, 1, "output", "update_order")
class ResidualTakenAfterNorm(Faulty):
    """The MLP's norm runs in place, over the residual."""

    def add(self, stage, residual, term):
        return super().add(stage, self.taps["mlp_norm"] if stage == "output" else residual, term)


@function(MOE, 0, "expert_weights", "activation")
class RouterSoftmaxTwice(Faulty):
    """The top-k kernel is given probabilities, and takes their softmax."""

    def shares(self, logits, chosen):
        return super().shares(self.kernels.softmax(logits), chosen)


@function(MOE, 2, "expert_weights", "activation")
class RouterWithoutSoftmax(Faulty):
    """The chosen logits are the weights."""

    def shares(self, logits, chosen):
        return logits * chosen


@function(LLAMA, 1, "attn", "activation", "update_order", **FLASH, **LONG)
class OnlineSoftmaxSkipsRescale(Kernels):
    """When a tile raises the maximum, the denominator is rescaled and the weighted sum is not."""

    def flash_attention(self, scores, v):
        tile_ends = (np.arange(scores.shape[-1]) // self.chunk + 1) * self.chunk
        tops = np.maximum.accumulate(scores, -1)[..., np.minimum(tile_ends, scores.shape[-1]) - 1]
        return (
            self.store(np.exp2(scores - tops)) @ v / np.exp2(scores - tops[..., -1:]).sum(-1, keepdims=True)
        )


@operand(QWEN, 1, "k_norm", "wrong_weight")
class KeyNormWithQueryWeight(Faulty):
    """One pointer is passed for both norms."""

    def weight(self, name):
        return super().weight(name.replace("k_norm", "q_norm"))


@operand(LLAMA, 2, "mlp_out", "wrong_weight")
class DownProjectionOfLayerBefore(Faulty):
    """Weights are streamed through one buffer, and the product starts before the copy."""

    def product_down_proj(self, x, weight, bias):
        return self.kernels.linear(x, self.weights[f"layers.{self.index - 1}.mlp.down_proj.weight"])


@operand(LLAMA, 1, "mlp_up", "wrong_row")
class TailRowsReadFirstTile(Faulty):
    """The rows past the last whole tile of 16 are loaded without the tile's offset."""

    def product_up_proj(self, x, weight, bias):
        return self.kernels.linear(x[np.arange(len(x)) % 16], weight)


@operand(QWEN, 2, "scan_gated", "wrong_row")
class GateOfFirstToken(Faulty):
    """The gate's row stride is 0, so every token of a piece has the first one's."""

    def gated_norm(self, y, z):
        return super().gated_norm(y, z[:1])


@operand(LLAMA, 1, "attn", "cache_offset", "wrong_row")
class ValuesFromFirstPage(Faulty):
    """The decode kernel looks up the values' page once, and keeps it."""

    def read_cache(self, stage, new_rows):
        cache = super().read_cache(stage, new_rows)
        return cache[np.arange(len(cache)) % PAGE] if stage == "v_cache" and self.is_decode else cache


@operand(QWEN, 3, "attn", "state_leaked", "cache_offset", "wrong_row", **TWO_SEQUENCES)
class FirstPageOfOtherSequence(Faulty):
    """In a decode step, every block table starts with page 0, which is sequence 0's."""

    def read_cache(self, stage, new_rows):
        cache = super().read_cache(stage, new_rows)
        if not self.is_decode:
            return cache
        return np.concatenate([self.states[self.index, 0, stage][:PAGE], cache[PAGE:]])


@operand(LLAMA, 2, "k_cache", "update_order", "rope_position", "rope_layout")
class KeysCachedBeforeRope(Faulty):
    """The cache is written before the keys are rotated."""

    def write_cache(self, stage, earlier, rows):
        return super().write_cache(stage, earlier, self.taps["k_proj"] if stage == "k_cache" else rows)


@partial_sum(LLAMA, 1, "mlp_out", "term_dropped")
class RankMissingFromAllReduce(Faulty):
    """The third of four ranks never adds its share."""

    def product_down_proj(self, x, weight, bias):
        cuts = np.array_split(np.arange(x.shape[1]), 4)
        return sum(self.kernels.linear(x[:, cut], weight[:, cut]) for cut in cuts[:2] + cuts[3:])


@partial_sum(QWEN, 2, "mixer_out", "term_dropped")
class AllReduceSkipped(Faulty):
    """The first of two ranks goes on with its own share."""

    def product_out_proj(self, x, weight, bias):
        half = x.shape[1] // 2
        return self.kernels.linear(x[:, :half], weight[:, :half])


@partial_sum(QWEN, 0, "mlp_out", "term_dropped", everywhere=True)
class TailOfKDropped(Faulty):
    """The loop over K takes whole tiles of 64 alone."""

    def product_down_proj(self, x, weight, bias):
        whole = x.shape[1] // 64 * 64
        return self.kernels.linear(x[:, :whole], weight[:, :whole])


@partial_sum(QWEN, 2, "scan", "state_not_read", "term_dropped", **CHUNKED, **LONG)
class LaterChunksStartFromZero(Kernels):
    """Only the first chunk of a piece is given a state."""

    def delta_net(self, q, k, v, beta, g, state):
        self.carried = state
        return super().delta_net(q, k, v, beta, g, state)

    def delta_chunk(self, q, k, v, beta, g, state, scale):
        return super().delta_chunk(q, k, v, beta, g, state * (state is self.carried), scale)


@partial_sum(MOE, 0, "recurrent_state", "term_dropped", "scale", "update_order", **CHUNKED, **LONG)
class CarryNotDecayed(Kernels):
    """The state that a chunk starts with is handed on without the chunk's decay."""

    def delta_chunk(self, q, k, v, beta, g, state, scale):
        y, new = super().delta_chunk(q, k, v, beta, g, state, scale)
        return y, new + state * (1 - np.exp(g.sum(1, keepdims=True)))


@narrower(LLAMA, 0, "k_cache", "precision", everywhere=True)
class CacheInFp8(Kernels):
    """The cache is E4M3, and is declared as the activations' type."""

    def to_cache(self, rows):
        return float8(rows, "fp8_e4m3")


@narrower(LLAMA, 1, "q_rope", "precision", **LONG)
class RopeAnglesInBf16(Kernels):
    """Position times frequency is rounded before its sine is taken."""

    def cos_sin(self, angle):
        return super().cos_sin(round_bits(angle, 8))


@narrower(QWEN, 3, "mlp_out", "precision")
class DownProjectionTakesFp8(Faulty):
    """Its input is E4M3, with a scale for each row."""

    def product_down_proj(self, x, weight, bias):
        return self.kernels.linear(quantise("fp8_e4m3", x, scale=None).values("f32").reshape(x.shape), weight)


@narrower(LLAMA, 2, "attn", "precision")
class SoftmaxWeightsInFp8(Kernels):
    """The weights are scaled by 256 and rounded to E4M3 for their product with the values."""

    def softmax(self, x):
        return float8(256 * super().softmax(x), "fp8_e4m3") / 256


@confined(LLAMA, 1, "q_rope", "rope_layout", "rope_position")
class LastHeadNotRotated(Faulty):
    """The grid has one block too few."""

    def spoil_q_rope(self, x):
        x[:, -1] = self.taps["q_proj"][:, -1]
        return x


@confined(QWEN, 2, "scan", "state_not_read")
class OneHeadStartsFromZero(Faulty):
    """A memset of a neighbouring buffer clears the first head's state as a step loads it."""

    def scan(self, q, k, v, beta, g, state):
        return super().scan(q, k, v, beta, g, np.concatenate([0 * state[:1], state[1:]]))


@confined(LLAMA, 2, "mixer_residual", "term_dropped")
class LastRowLacksResidual(Faulty):
    """The epilogue for a tile that is not full does not add the residual."""

    def add(self, stage, residual, term):
        if stage == "mixer_residual" and len(term) > 16:
            residual = np.concatenate([residual[:16], 0 * residual[16:]])
        return super().add(stage, residual, term)


@confined(QWEN, 1, "mlp_act", "activation")
class LastChannelSkipsSilu(Faulty):
    """The scalar tail of a vectorised loop multiplies the gate as it is."""

    def spoil_mlp_act(self, x):
        x[:, -1] = self.taps["mlp_gate"][:, -1] * self.taps["mlp_up"][:, -1]
        return x


@confined(LLAMA, None, "logits", "wrong_row")
class LastLogitsOfTokenBefore(Engine):
    """A prefill's last row is gathered at length - 2."""

    def logits(self, x):
        return super().logits(np.concatenate([x[:-1], x[-2:-1]]) if len(x) > 1 else x)


@two_at_once(QWEN, 2, "conv", "state_not_read")
class PrefillDropsBothStates(Faulty):
    """has_initial_state is false in every prefill, for the window and the scan alike."""

    def state(self, stage, *shape):
        return super().state(stage, *shape) * self.is_decode


@two_at_once(MOE, 0, "conv_state", "state_not_written")
class DecodeWritesNeitherState(Faulty):
    """A decode step is given a copy of its slot."""

    def keep(self, stage, x):
        super().keep(stage, self.state(stage) if self.is_decode else x)


@two_at_once(QWEN, 0, "conv", "state_leaked", "state_stale", **REUSED_SLOT)
class ResetKeepsBothStates(Faulty):
    """A reset sets the length to 0 and clears nothing."""

    def reset(self, seq):
        pass


@two_at_once(LLAMA, 1, "q_rope", "rope_position", "rope_layout")
class RopeLateAndInterleaved(Kernels):
    """Positions count from 1, and neighbouring channels rotate together."""

    def rope(self, x, start, frequencies):
        order = np.arange(x.shape[-1]).reshape(-1, 2).T.ravel()
        return super().rope(x[..., order], start + 1, frequencies)[..., np.argsort(order)]
