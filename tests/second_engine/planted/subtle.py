"""Bugs that change their tensor by under 0.8 %, which is about what two roundings to bf16 may do."""

from dataclasses import replace

import numpy as np
from arithmetic import round_bits, sum_in_blocks
from engine import Engine
from routines import LOG2_E, Kernels

from planted.bug import FLASH, LLAMA, MOE, QWEN, SMALL_EMBEDDING, Faulty, group, truncate_to_bf16

BUGS = []
bug = group("subtle", BUGS)


@bug(SMALL_EMBEDDING, 0, "mixer_norm", "norm_eps", everywhere=True)
class NormEpsilonOfLlama2(Kernels):
    """ε is fixed at 1e-5, where the model has 1e-6."""

    def rms_norm(self, x, weight, eps):
        return super().rms_norm(x, weight, 1e-5)


@bug(QWEN, 2, "scan_gated", "norm_eps")
class GatedNormEpsilonPowerOfTwo(Kernels):
    """The gated norm's ε is written as 2^-20, which is 5 % short of 1e-6."""

    def rms_norm(self, x, weight, eps):
        return super().rms_norm(x, weight, 2**-20 if x.ndim == 3 else eps)


@bug(LLAMA, 1, "mixer_norm", "scale")
class NormDividesByOneLess(Kernels):
    """The mean square is taken over n - 1, like a sample's variance."""

    def sum_of_squares(self, x):
        return super().sum_of_squares(x) * (x.shape[-1] / (x.shape[-1] - 1))


@bug(MOE, 1, "mixer_norm", "term_dropped", "norm_axis")
class NormSumLacksFirstChannel(Kernels):
    """The reduction starts at 1."""

    def sum_of_squares(self, x):
        return super().sum_of_squares(x[..., 1:])


@bug(LLAMA, 2, "mixer_norm", "activation", "precision")
class FastInverseSquareRoot(Kernels):
    """The root is Quake's, with one step of Newton's method."""

    def rms_norm(self, x, weight, eps):
        mean = self.sum_of_squares(x) / np.float32(x.shape[-1]) + np.float32(eps)
        guess = (np.uint32(0x5F3759DF) - (mean.view(np.uint32) >> np.uint32(1))).view(np.float32)
        return weight * self.between(x * (guess * (1.5 - 0.5 * mean * guess * guess)))


@bug(LLAMA, 1, "mlp_act", "activation", "precision")
class SigmoidFromTable(Kernels):
    """It is interpolated between 33 points from -8 to 8."""

    def sigmoid(self, x):
        points = np.linspace(-8, 8, 33)
        return np.interp(x, points, 1 / (1 + np.exp(-points))).astype(np.float32)


@bug(LLAMA, 2, "attn", "activation", "precision")
class SoftmaxWithQuadraticExp(Kernels):
    """The fraction of exp2 is a parabola through its ends, with a coefficient of 0.3."""

    def softmax(self, x):
        power = np.maximum((x - x.max(-1, keepdims=True)) * LOG2_E, -200)
        fraction = power - np.floor(power)
        weights = np.exp2(np.floor(power)) * (1 + 0.7 * fraction + 0.3 * fraction**2)
        return weights / weights.sum(-1, keepdims=True)


@bug(QWEN, 0, "conv", "activation", "precision")
class SigmoidFromPade(Kernels):
    """The sigmoid comes from x (15 + x²) / (15 + 6 x²), which is near tanh for a small x."""

    def sigmoid(self, x):
        half = x / 2
        return 0.5 + 0.5 * np.clip(half * (15 + half**2) / (15 + 6 * half**2), -1, 1)


@bug(LLAMA, 1, "mlp_out", "precision")
class ProductTruncated(Faulty):
    """The epilogue casts to bf16 by a shift."""

    def product_down_proj(self, x, weight, bias):
        return truncate_to_bf16(self.kernels.matmul(x, weight.T))


@bug(QWEN, 0, "mixer_norm", "precision", everywhere=True)
class NormsTruncated(Faulty):
    """Every norm casts to bf16 by a shift."""

    def norm(self, name, x):
        return truncate_to_bf16(self.kernels.rms_norm(x, self.norm_weight(name), self.eps))


@bug(QWEN, 3, "mlp_out", "precision")
class AccumulatorInBf16(Faulty):
    """The running sum goes back to bf16 after every 16 terms."""

    def product_down_proj(self, x, weight, bias):
        return sum_in_blocks([(x, weight.T)], 16, "bf16")


@bug(QWEN, 2, "recurrent_state", "precision")
class StateStoredInBf16(Faulty):
    """The state's pool has the model's type, though f32 is declared."""

    def keep(self, stage, x):
        super().keep(stage, round_bits(x, 8) if stage == "recurrent_state" else x)


@bug(LLAMA, 1, "q_rope", "precision", "rope_layout")
class RopeFrequenciesInBf16(Kernels):
    """The buffer of frequencies was cast with the model."""

    def rope(self, x, start, frequencies):
        return super().rope(x, start, round_bits(frequencies, 8))


@bug(LLAMA, 2, "attn", "scale", **FLASH)
class Log2eToThreeDigits(Kernels):
    """The softmax in base 2 multiplies its scores by 1.44."""

    def attention(self, q, k, v, scale):
        return super().attention(q, k, v, scale * 1.44 / LOG2_E)


@bug(MOE, 2, "expert_weights", "scale", "norm_eps")
class SharesDividedWithEpsilon(Faulty):
    """The chosen shares are divided by their sum plus 0.002."""

    def shares(self, logits, chosen):
        shares = self.kernels.softmax(logits) * chosen
        return shares / (shares.sum(1, keepdims=True) + 0.002)


@bug(replace(LLAMA, layers="aa", hidden=32, mlp=18944, heads=2, kv_heads=1), 1, "mlp_out", "term_dropped")
class LastTermOfWideSum(Faulty):
    """The loop over the 18,944 channels of Qwen2.5-7B's MLP stops one short."""

    def product_down_proj(self, x, weight, bias):
        return self.kernels.linear(x[:, :-1], weight[:, :-1])


@bug(LLAMA, None, "logits", "activation", "saturation")
class LogitsSoftcapped(Engine):
    """Gemma 2's softcap of 30 is left on."""

    def logits(self, x):
        return self.kernels.store(30 * np.tanh(super().logits(x) / 30))
