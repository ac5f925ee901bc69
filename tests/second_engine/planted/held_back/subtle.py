"""Held-back bugs that change their tensor by under 0.8 %."""

import numpy as np
from arithmetic import round_bits
from engine import Engine, rope_frequencies
from routines import LOG2_E, Kernels

from planted.bug import (
    LONG,
    Faulty,
    group,
    truncate_to_bf16,
)
from planted.held_back.models import LLAMA, MOE, QWEN, SMALL_EMBEDDING

BUGS = []
bug = group("subtle", BUGS)


@bug(SMALL_EMBEDDING, 0, "mixer_norm", "norm_eps", everywhere=True)
class EpsilonOutsideRoot(Kernels):
    """The norm divides by the root plus ε."""

    def rms_norm(self, x, weight, eps):
        return weight * self.between(x / (np.sqrt(self.sum_of_squares(x) / x.shape[-1]) + eps))


@bug(QWEN, 3, "k_norm", "norm_eps")
class KeyNormWithMachineEpsilon(Faulty):
    """No ε is passed, so the library takes that of bf16, which is 2^-7."""

    def norm(self, name, x):
        eps = 2**-7 if name.endswith("k_norm") else self.eps
        return self.kernels.store(self.kernels.rms_norm(x, self.norm_weight(name), eps))


@bug(QWEN, 1, "scan", "scale")
class QueryScaleToThreeDigits(Faulty):
    """The inverse root of 32 is written as 0.176."""

    def spoil_scan(self, y):
        return y * (0.176 * 32**0.5)


@bug(LLAMA, 1, "q_rope", "rope_layout", **LONG)
class RopeBaseInBf16(Faulty):
    """The base of 500,000 passes through bf16, and becomes 499,712."""

    def rope(self, stage, x):
        return self.kernels.rope(x, self.piece.start, rope_frequencies({"rope_theta": 499712}, x.shape[-1]))


@bug(LLAMA, 2, "mlp_act", "activation", "precision")
class SigmoidFromSchraudolphExp(Kernels):
    """The exponential is made by writing its argument into a float's bits."""

    def sigmoid(self, x):
        power = -x * LOG2_E - 0.057
        return 1 / (1 + np.exp2(np.floor(power)) * (1 + power - np.floor(power)))


@bug(QWEN, 2, "scan", "activation", "precision")
class SoftplusIsExpWhenSmall(Kernels):
    """Under -1.5 the softplus is taken to be exp(x)."""

    def softplus(self, x):
        return np.where(x < -1.5, self.exp(x), super().softplus(x))


@bug(LLAMA, 1, "attn", "precision")
class AttentionTruncated(Kernels):
    """Attention's result is cast to bf16 by a shift."""

    def attention(self, q, k, v, scale):
        return truncate_to_bf16(Kernels("f32").attention(q, k, v, scale))


@bug(MOE, 0, "mixer_residual", "precision", everywhere=True)
class ResidualTruncated(Faulty):
    """The residual's sum is cast to bf16 by a shift."""

    def add(self, stage, residual, term):
        return truncate_to_bf16(residual + term)


@bug(LLAMA, 2, "mixer_norm", "precision")
class NormSumInBf16(Kernels):
    """Each of four threads keeps its running sum of squares in bf16."""

    def sum_of_squares(self, x):
        total = np.zeros_like(x[..., :4])
        for i in range(0, x.shape[-1], 4):
            total = round_bits(total + x[..., i : i + 4] ** 2, 8)
        return total.sum(-1, keepdims=True)


@bug(LLAMA, 1, "attn", "term_dropped", "mask", "precision")
class SmallWeightsSkipped(Kernels):
    """Values whose weight is under 0.003 are not loaded."""

    def softmax(self, x):
        weights = super().softmax(x)
        return weights * (weights >= 0.003)


@bug(LLAMA, None, "final_norm", "term_dropped", "norm_axis")
class FinalNormLacksLastTerm(Engine):
    """The sum of squares stops one channel short."""

    def norm(self, name, x):
        mean = self.kernels.sum_of_squares(x[:, :-1]) / x.shape[1]
        return self.kernels.store(self.norm_weight(name) * x / np.sqrt(mean + self.eps))
