"""The bugs that most ports of a model have at some time."""

import numpy as np
from engine import Engine, rope_frequencies
from routines import Kernels, swap

from planted.bug import BIASED, LLAMA, MOE, QWEN, REUSED_SLOT, Faulty, group

BUGS = []
bug = group("ordinary", BUGS)


@bug(LLAMA, 0, "q_rope", "rope_position", everywhere=True)
class DecodeAtPositionZero(Kernels):
    """A decode step's position ignores the length of the cache."""

    def rope(self, x, start, frequencies):
        return super().rope(x, 0 if len(x) == 1 else start, frequencies)


@bug(QWEN, 1, "k_rope", "rope_position")
class KeysRotatedOneLate(Faulty):
    """The keys' kernel reads the length after it has counted the first new token."""

    def rope(self, stage, x):
        start = self.piece.start + (stage == "k_rope")
        return self.kernels.rope(x, start, rope_frequencies(self.config, x.shape[-1]))


@bug(LLAMA, 2, "q_rope", "rope_position")
class SecondPrefillRestartsPositions(Kernels):
    """Every prefill counts its positions from 0."""

    def rope(self, x, start, frequencies):
        return super().rope(x, start if len(x) == 1 else 0, frequencies)


@bug(LLAMA, 0, "q_rope", "rope_layout", everywhere=True)
class InterleavedPairs(Kernels):
    """Neighbouring channels rotate together, as in GPT-J."""

    def rope(self, x, start, frequencies):
        order = np.arange(x.shape[-1]).reshape(-1, 2).T.ravel()
        return super().rope(x[..., order], start, frequencies)[..., np.argsort(order)]


@bug(LLAMA, 1, "q_rope", "rope_layout", "rope_position")
class RotatesBackwards(Kernels):
    """The sine has the wrong sign."""

    def rope(self, x, start, frequencies):
        return super().rope(x, start, -frequencies)


@bug(QWEN, 3, "q_rope", "rope_layout")
class FrequenciesFromHeadSize(Kernels):
    """Partial RoPE divides its exponents by the head's size, not by the rotated width."""

    def rope(self, x, start, frequencies):
        return super().rope(x, start, frequencies ** (2 * len(frequencies) / x.shape[-1]))


@bug(MOE, 1, "q_rope", "rope_layout")
class WholeHeadRotated(Faulty):
    """partial_rotary_factor is ignored."""

    def rope(self, stage, x):
        return self.kernels.rope(x, self.piece.start, rope_frequencies({}, x.shape[-1]))


@bug(LLAMA, 0, "attn", "head_mapping", everywhere=True)
class KvHeadsTiled(Kernels):
    """Head h reads the key head h mod G."""

    def share_heads(self, x, heads):
        return x[:, np.arange(heads) % x.shape[1]]


@bug(LLAMA, 1, "attn", "mask")
class MaskAlignedTopLeft(Kernels):
    """A prefill's mask is not shifted by the cached length."""

    def is_hidden(self, query, key):
        return key > (query - query[0] if len(query) > 1 else query)


@bug(QWEN, 1, "attn", "mask")
class MaskShowsNextToken(Kernels):
    """The diagonal is one too high."""

    def is_hidden(self, query, key):
        return key > query + 1


@bug(LLAMA, 2, "attn", "mask")
class DecodeMissesOwnKey(Kernels):
    """The decode kernel is given the length from before the step."""

    def is_hidden(self, query, key):
        return key >= query if len(query) == 1 else key > query


@bug(LLAMA, 1, "attn", "scale")
class SoftmaxScaleFromHiddenSize(Kernels):
    """Scores are divided by the root of all heads' size."""

    def attention(self, q, k, v, scale):
        return super().attention(q, k, v, scale / q.shape[1] ** 0.5)


@bug(LLAMA, 1, "v_cache", "cache_offset")
class ValueWrittenOneEarly(Faulty):
    """A decode step writes its value over the last one, and leaves its own row empty."""

    def write_cache(self, stage, earlier, rows):
        if stage == "v_cache" and self.is_decode:
            return np.concatenate([earlier[:-1], rows, 0 * rows])
        return super().write_cache(stage, earlier, rows)


@bug(MOE, 1, "k_cache", "state_not_written")
class DecodeKeyNotWritten(Faulty):
    """The fused decode kernel stores the value and forgets the key."""

    def write_cache(self, stage, earlier, rows):
        return super().write_cache(
            stage, earlier, 0 * rows if stage == "k_cache" and self.is_decode else rows
        )


@bug(LLAMA, 2, "attn", "non_finite")
class SpareRowsMaskedByProduct(Kernels):
    """The last page's spare rows hold NaN, and a decode step hides them by a weight of zero."""

    def attention(self, q, k, v, scale):
        return super().attention(q, k, v, scale) + (np.nan if len(q) == 1 else 0)


@bug(BIASED, 1, "v_proj", "term_dropped")
class ValueBiasDropped(Faulty):
    """The fused QKV kernel adds the biases of q and k alone."""

    def product_v_proj(self, x, weight, bias):
        return self.kernels.linear(x, weight)


@bug(LLAMA, 1, "mixer_out", "layout")
class OutputProjectionTransposed(Faulty):
    """A square matrix is handed to a column-major GEMM as it is."""

    def product_o_proj(self, x, weight, bias):
        return self.kernels.linear(x, weight.T)


@bug(LLAMA, 2, "mixer_out", "layout")
class HeadsNotMovedBack(Faulty):
    """Attention's result is [head, token, size], and is read as [token, head, size]."""

    def product_o_proj(self, x, weight, bias):
        by_head = x.reshape(len(x), self.config["num_attention_heads"], -1).swapaxes(0, 1)
        return self.kernels.linear(by_head.reshape(x.shape), weight)


@bug(QWEN, 2, "output", "term_dropped")
class ResidualSkipsMixer(Faulty):
    """The MLP's result is added to the layer's input."""

    def add(self, stage, residual, term):
        return super().add(stage, self.taps["input"], term)


@bug(LLAMA, 1, "mixer_residual", "scale")
class ResidualAddedTwice(Faulty):
    """The GEMM's epilogue adds the residual, and the next kernel adds it again."""

    def add(self, stage, residual, term):
        return super().add(stage, 2 * residual if stage == "mixer_residual" else residual, term)


@bug(LLAMA, 2, "mlp_act", "layout", "update_order", "activation")
class GateAndUpSwapped(Kernels):
    """The activation takes the two halves of its buffer in the wrong order."""

    def swiglu(self, gate, up):
        return super().swiglu(up, gate)


@bug(LLAMA, 0, "mlp_act", "activation", everywhere=True)
class GeluInMlp(Kernels):
    """The MLP's kernel is Gemma's."""

    def silu(self, x):
        return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


@bug(QWEN, 0, "mixer_norm", "norm_offset", everywhere=True)
class NormsGetOneTwice(Faulty):
    """The converter has added 1 to the norms' weights, and the kernel adds it again."""

    def norm_weight(self, name):
        return 1 + super().norm_weight(name)


@bug(QWEN, 3, "k_norm", "norm_offset")
class KeyNormLacksOne(Faulty):
    """The keys' norm multiplies by w, not by 1 + w."""

    def norm_weight(self, name):
        return super().norm_weight(name) - name.endswith("k_norm")


@bug(QWEN, 1, "q_norm", "norm_axis")
class QueryNormOverAllHeads(Kernels):
    """One statistic serves all of a token's heads."""

    def sum_of_squares(self, x):
        total = super().sum_of_squares(x)
        return total.mean(1, keepdims=True) if x.ndim == 3 else total


@bug(QWEN, 3, "q_norm", "layout")
class QueryAndGateInHalves(Faulty):
    """The projection is split into all queries and then all gates, though they alternate by head."""

    def query_and_gate(self, q, size):
        halves = q.reshape(len(q), 2, -1, size)
        return halves[:, 0], halves[:, 1]


@bug(MOE, 1, "attn_gated", "activation")
class AttentionGateIsSilu(Faulty):
    """The gate's sigmoid is the delta net's SiLU."""

    def gated_attention(self, y, gate):
        return self.kernels.store(y * self.kernels.silu(gate))


@bug(QWEN, 0, "conv", "layout", everywhere=True)
class ConvTapsReversed(Kernels):
    """A true convolution, where the model has a correlation."""

    def conv(self, window, weight, bias):
        return super().conv(window, weight[..., ::-1], bias)


@bug(QWEN, 2, "conv_state", "update_order")
class ConvWindowHoldsOutputs(Faulty):
    """The convolution runs in place, and a prefill saves its window afterwards."""

    def next_window(self, window, rows):
        return super().next_window(window, rows) if self.is_decode else self.taps["conv"][-rows:]


@bug(MOE, 2, "conv", "state_not_read")
class PrefillIgnoresConvWindow(Faulty):
    """Every prefill starts with zeros in its window."""

    def state(self, stage, *shape):
        return super().state(stage, *shape) * (stage != "conv_state" or self.is_decode)


@bug(QWEN, 2, "recurrent_state", "state_not_written")
class DecodeKeepsOldState(Faulty):
    """A decode step updates a copy of the state."""

    def scan(self, q, k, v, beta, g, state):
        y, new = super().scan(q, k, v, beta, g, state)
        return y, state if self.is_decode else new


@bug(QWEN, 0, "scan", "layout")
class DecodeReadsStateTransposed(Faulty):
    """The decode kernel takes the square state for [value, key]."""

    def scan(self, q, k, v, beta, g, state):
        if not self.is_decode:
            return super().scan(q, k, v, beta, g, state)
        y, state = super().scan(q, k, v, beta, g, swap(state))
        return y, swap(state)


@bug(MOE, 0, "scan", "head_mapping")
class KeyHeadsTiled(KvHeadsTiled):
    """Value head j reads the key head j mod Hk, as in a GGUF file."""


@bug(QWEN, 2, "scan", "update_order")
class OutputBeforeUpdate(Kernels):
    """The query reads the state before its own token is written."""

    def delta_step(self, q, k, v, beta, decay, state):
        return q @ (state * decay), super().delta_step(q, k, v, beta, decay, state)[1]


@bug(QWEN, 0, "scan", "term_dropped")
class DecayBiasDropped(Faulty):
    """dt_bias is never added."""

    def weight(self, name):
        return super().weight(name) * (not name.endswith("dt_bias"))


@bug(MOE, 2, "scan", "state_leaked", "state_stale", **REUSED_SLOT)
class ResetKeepsRecurrentState(Faulty):
    """A reset clears the conv window alone."""

    def reset(self, seq):
        del self.states[self.index, seq, "conv_state"]


@bug(QWEN, 2, "scan_gated", "update_order")
class GateBeforeNorm(Faulty):
    """The gated norm is Mamba-2's."""

    def gated_norm(self, y, z):
        weight = self.weight("linear_attn.norm.weight")
        return self.kernels.store(self.kernels.rms_norm(y * self.kernels.silu(z), weight, self.eps))


@bug(MOE, 1, "expert_weights", "scale")
class SharesNotNormalised(Faulty):
    """The chosen experts keep their shares of the whole softmax."""

    def shares(self, logits, chosen):
        return self.kernels.softmax(logits) * chosen


@bug(MOE, 2, "experts_out", "head_mapping", "wrong_weight")
class ExpertIdsOffByOne(Faulty):
    """Each token is sent to the expert after the one that it chose."""

    def expert(self, expert, x, share):
        return super().expert((expert + 1) % self.config["num_experts"], x, share)


@bug(MOE, 0, "mlp_out", "term_dropped")
class SharedExpertNotAdded(Faulty):
    """The shared expert runs on a second stream, and its result is never joined."""

    def shared_gate(self, x):
        return 0 * super().shared_gate(x)


@bug(QWEN, None, "final_norm", "norm_offset")
class FinalNormLacksOne(Engine):
    """The last norm multiplies by w, not by 1 + w."""

    def norm_weight(self, name):
        return self.weight(name + ".weight")
