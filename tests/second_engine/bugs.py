"""Kernels with one bug each."""

from __future__ import annotations

import numpy as np
from arithmetic import Array, round_bits, round_to
from routines import Kernels


class NormSkipsChannels(Kernels):
    """The reduction leaves out its last 128 channels."""

    def sum_of_squares(self, x: Array) -> Array:
        return super().sum_of_squares(x[..., :-128])


class NormSumStagnates(Kernels):
    """The running sum is kept in f16, where past 2,048 it loses every term under 1."""

    def sum_of_squares(self, x: Array) -> Array:
        total = np.zeros_like(x[..., :1])
        for i in range(x.shape[-1]):
            total = round_to("f16", total + x[..., i : i + 1] ** 2)
        return total


class NormTooLarge(Kernels):
    """A constant factor, of the size that NormSkipsChannels has on average at width 4,096."""

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        return super().rms_norm(x, weight, eps) * 1.016


class ProjectionTooLarge(Kernels):
    def row_parallel_linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        return self.store(super().row_parallel_linear(x, weight, bias) * 1.1)


class WrongSoftmaxScale(Kernels):
    """The scale is that of a head half as large."""

    def attention(self, q: Array, k: Array, v: Array, scale: float) -> Array:
        return super().attention(q, k, v, scale * 2**0.5)


class GeluForSilu(Kernels):
    def silu(self, x: Array) -> Array:
        return np.asarray(0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))))


class SigmoidClamped(Kernels):
    """A table that ends at ±5, where a sigmoid is still 0.7 % from its limit."""

    def sigmoid(self, x: Array) -> Array:
        return super().sigmoid(np.clip(x, -5, 5))


class RopeOneLate(Kernels):
    def rope(self, x: Array, start: int, frequencies: Array) -> Array:
        return super().rope(x, start + 1, frequencies)


class RopeTablesInF16(Kernels):
    def cos_sin(self, angle: Array) -> tuple[Array, Array]:
        cos, sin = super().cos_sin(angle)
        return round_bits(cos, 11), round_bits(sin, 11)


class LastTermDropped(Kernels):
    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        return super().linear(x[:, :-1], weight[:, :-1], bias)


class TwoOfThreeTf32Products(Kernels):
    """The small part of the activations is lost, which leaves TF32's precision."""

    def three_tf32_products(self, a: Array, b: Array) -> list[tuple[Array, Array]]:
        return super().three_tf32_products(a, b)[1:]


class ScanStartsFromZero(Kernels):
    """A piece of several tokens ignores the state that the last piece left."""

    def delta_net(
        self, q: Array, k: Array, v: Array, beta: Array, g: Array, state: Array
    ) -> tuple[Array, Array]:
        return super().delta_net(q, k, v, beta, g, state * (len(q) == 1))


class ChunkSkipsFirstDecay(Kernels):
    """The state does not decay across a chunk's edge."""

    def delta_chunk(
        self, q: Array, k: Array, v: Array, beta: Array, g: Array, state: Array, scale: float
    ) -> tuple[Array, Array]:
        g = np.concatenate([0 * g[:, :1], g[:, 1:]], 1)
        return super().delta_chunk(q, k, v, beta, g, state, scale)


class InverseLacksCorner(Kernels):
    """The two halves of a chunk's inverse are never merged."""

    def invert(self, lower: Array) -> Array:
        inverse = super().invert(lower)
        inverse[:, 32:, :32] = 0
        return inverse
