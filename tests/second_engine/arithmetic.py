"""Number types, matrix products and elementary functions, rounded as real hardware rounds them.

An engine is a type for its activations and a set of *kinds*. A kind is one way in which production
kernels depart from the plainest f32 code. The GPU's arithmetic is emulated from published descriptions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ANY = ("f32", "f16", "bf16")
HALF = ("f16", "bf16")

# For each part of an engine, the kinds that it may have (one at most), and the activations that each suits.
KINDS: dict[str, dict[str, tuple[str, ...]]] = {
    "products": {
        "tensor-cores": HALF,  # The f32 accumulator truncates.
        "tf32": ("f32",),  # PyTorch with allow_tf32.
        "3xtf32": ("f32",),  # CUTLASS: three TF32 products into one truncating accumulator.
        "3xtf32-nearest": ("f32",),  # The same, with the blocks added outside the tensor core.
        "f16-inputs": ("f32",),  # f32 activations, rounded on their way into the tensor cores.
        "f16-sums": ("f16",),  # cuBLAS with CUBLAS_COMPUTE_16F.
        "split-k": ANY,
        "serial-sums": ("f32",),  # llama2.c: one term after another.
    },
    "gpu": {"ampere": ANY},  # Its tensor cores truncate twice as often as Hopper's.
    "ranks": {"all-reduce": ANY},
    "norm": {"serial-norm": ANY},
    "fusion": {"fused-residual": HALF, "unfused": HALF},  # The latter rounds after each operation.
    "attention": {"eager-attention": ANY, "flash-attention": ANY, "f16-attention": ("f32", "f16")},
    "rope": {"16-bit-rope": HALF, "fast-sincos": ANY},
    "sigmoid": {"exact-tanh": ANY, "approx-tanh": ANY},
    "exp": {"gpu-exp": ANY},
    "scan": {"chunked-delta": ANY},
}

RANKS = 8

# The stages that multiply by a matrix of weights.
PRODUCT_STAGES = (
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "z_proj", "a_proj", "b_proj", "conv_in", "dt_proj"),
    *("mixer_out", "mlp_gate", "mlp_up", "mlp_out", "router", "experts_out", "shared_out", "logits"),
)


def round_bits(x: Array, bits: int) -> Array:
    """Rounds f32 values to `bits` significant bits, with ties to even. bf16 has 8, and TF32 has 11."""
    dropped = 24 - bits
    word = np.asarray(x, np.float32).view(np.uint32)
    half = np.uint32((1 << (dropped - 1)) - 1) + ((word >> np.uint32(dropped)) & np.uint32(1))
    rounded: Array = (word + half) & np.uint32((1 << 32) - (1 << dropped))
    return rounded.view(np.float32)


def round_to(dtype: str, x: Array) -> Array:
    """The nearest values of `dtype`. Those of the 16-bit types are held in f32."""
    if dtype == "bf16":
        return round_bits(x, 8)
    if dtype == "f16":
        return x.astype(np.float16).astype(np.float32)
    return np.asarray(x, np.float64 if dtype == "f64" else np.float32)


def truncate_to_tf32(x: Array) -> Array:
    """What a tensor core sees of an f32 value that nobody has rounded for it."""
    return (np.asarray(x, np.float32).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def truncate_to_f32(x: Array) -> Array:
    """Rounds f64 values toward zero to f32's 24 bits."""
    return (x.view(np.uint64) & np.uint64(0xFFFFFFFFE0000000)).view(np.float64)


def sum_in_blocks(pairs: list[tuple[Array, Array]], block: int, accumulator: str) -> Array:
    """The sum of a @ b over `pairs`, taking `block` terms of each in turn into one accumulator.

    A tensor core multiplies exactly, adds a block of products to the accumulator, and then truncates
    (Fasi et al., "Numerical behavior of NVIDIA tensor cores", 2021). `accumulator` is "truncating", or
    the type to which each step is rounded.
    """
    pairs = [(a.astype(np.float64), b.astype(np.float64)) for a, b in pairs]
    total: Array = np.zeros(1)
    for k in range(0, pairs[0][0].shape[-1], block):
        for a, b in pairs:
            total = total + a[..., k : k + block] @ b[..., k : k + block, :]
            total = truncate_to_f32(total) if accumulator == "truncating" else round_to(accumulator, total)
    return total.astype(np.float32)


class Arithmetic:
    """The operations that kernels are made of. Results are in f32 registers until `store` rounds them.

    With the type f64 and no kinds, everything is computed in f64.
    """

    def __init__(self, dtype: str, kinds: Iterable[str] = ()) -> None:
        self.dtype = dtype
        self.kinds = frozenset(kinds)
        self.register = np.float64 if dtype == "f64" else np.float32
        suits = {kind: types for part in KINDS.values() for kind, types in part.items()}
        for kind in self.kinds:
            if dtype not in suits.get(kind, ()):
                raise ValueError(f"there is no kind {kind} in {dtype}")
        self.weight_type = "f16" if "f16-inputs" in self.kinds else dtype
        self.cache_type = "f16" if "f16-attention" in self.kinds else dtype

    def declaration(self, choices: bool = True) -> dict[str, Any]:
        """The manifest's `precision`. Without `choices`, it is silent on approximations and truncation."""
        declared: dict[str, Any] = {"activations": self.dtype}
        stages: dict[str, Any] = {}
        if self.weight_type in HALF:
            declared["weights"] = self.weight_type
        if "tf32" in self.kinds:
            declared["matmul_input"] = "tf32"
        if "f16-inputs" in self.kinds:
            declared["matmul_input"] = "f16"
        if "f16-sums" in self.kinds:
            stages |= {stage: {"accumulate": "f16"} for stage in PRODUCT_STAGES}
        if "f16-attention" in self.kinds:
            declared["kv_cache"] = "f16"
            stages["attn"] = {"accumulate": "f16", "matmul_input": "f16"}
        if stages:
            declared["stages"] = stages
        if choices:
            if self.kinds & {"3xtf32", "3xtf32-nearest"}:
                declared["matmul_input"] = "3xtf32"
            if self.kinds & {"3xtf32", "f16-inputs"}:
                declared["accumulator"] = "truncating"
            functions = {"approx-tanh": "tanh", "fast-sincos": "sincos"}
            if approximate := [name for kind, name in functions.items() if kind in self.kinds]:
                declared["approximate"] = approximate
        return declared

    def store(self, x: Array) -> Array:
        """Writes registers to memory, in the type of the activations."""
        return round_to(self.dtype, x)

    def between(self, x: Array) -> Array:
        """A value between two operations, which reaches memory only if they are not fused."""
        return self.store(x) if "unfused" in self.kinds else x

    def matmul(self, a: Array, b: Array) -> Array:
        """a @ b with f32 sums, for weights and for attention."""
        block = 8 if "ampere" in self.kinds else 16  # TF32 values are twice as wide, so half as many fit.
        if self.kinds & {"tensor-cores", "f16-sums"}:
            return sum_in_blocks([(a, b)], block, "truncating")
        if "f16-inputs" in self.kinds:
            return sum_in_blocks([(round_to("f16", a), round_to("f16", b))], block, "truncating")
        if "tf32" in self.kinds:
            return sum_in_blocks([(round_bits(a, 11), round_bits(b, 11))], block // 2, "truncating")
        if self.kinds & {"3xtf32", "3xtf32-nearest"}:
            accumulator = "truncating" if "3xtf32" in self.kinds else "f32"
            return sum_in_blocks(self.three_tf32_products(a, b), block // 2, accumulator)
        if "split-k" in self.kinds:
            cuts = np.array_split(np.arange(a.shape[-1]), 4)
            return np.asarray(sum(a[..., cut] @ b[..., cut, :] for cut in cuts))
        if "serial-sums" in self.kinds:
            total = a[..., :1] * b[..., :1, :]
            for k in range(1, a.shape[-1]):
                total += a[..., k : k + 1] * b[..., k : k + 1, :]
            return total
        return a @ b

    def three_tf32_products(self, a: Array, b: Array) -> list[tuple[Array, Array]]:
        """Splits each operand into a big and a small TF32 value, and leaves out small times small."""
        big_a, big_b = truncate_to_tf32(a), truncate_to_tf32(b)
        return [(round_bits(a - big_a, 11), big_b), (big_a, round_bits(b - big_b, 11)), (big_a, big_b)]

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        """x Wᵀ + bias, stored."""
        y = (
            sum_in_blocks([(x, weight.T)], 16, "f16")
            if "f16-sums" in self.kinds
            else self.matmul(x, weight.T)
        )
        return self.store(y if bias is None else self.between(y) + bias)

    def row_parallel_linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        """The product that ends a mixer or an MLP, whose terms tensor parallelism deals out to ranks.

        Each rank stores its share. A ring all-reduce then adds them one by one, storing after each hop.
        """
        if "all-reduce" not in self.kinds:
            return self.linear(x, weight, bias)
        first, *others = np.array_split(np.arange(x.shape[-1]), RANKS)
        total = self.linear(x[:, first], weight[:, first], bias)
        for cut in others:
            total = self.store(total + self.linear(x[:, cut], weight[:, cut]))
        return total

    def exp(self, x: Array) -> Array:
        if "gpu-exp" not in self.kinds:
            return np.asarray(np.exp(x))
        # CUDA's expf is 2^whole · ex2.approx(fraction), where two FMAs make the fraction from the two
        # halves of log2(e). The hardware's ex2 is taken to be too large by 0.25·2^-24 on average.
        wide = np.clip(x.astype(np.float64), -110, 89)
        whole = np.floor(wide * math.log2(math.e))
        fraction = (wide * 1.4426950216293335 - whole).astype(np.float32)
        fraction = (wide * 1.925963033500011e-08 + fraction).astype(np.float32)
        return np.asarray(np.exp2(whole + fraction) * (1 + 2.0**-26), np.float32)

    def sigmoid(self, x: Array) -> Array:
        if not self.kinds & {"exact-tanh", "approx-tanh"}:
            return np.asarray(1 / (1 + self.exp(-x)))
        tanh = np.tanh(x.astype(np.float64) / 2).astype(np.float32)
        if "approx-tanh" in self.kinds:
            tanh = round_bits(tanh, 11)  # PTX promises a relative error of 2^-11 for tanh.approx.
        return np.asarray(0.5 + 0.5 * tanh)

    def silu(self, x: Array) -> Array:
        return np.asarray(x * self.sigmoid(x))

    def softplus(self, x: Array) -> Array:
        return np.where(x > 20, x, np.log1p(self.exp(np.minimum(x, 20))))

    def softmax(self, x: Array) -> Array:
        weights = self.exp(x - x.max(-1, keepdims=True))
        return np.asarray(weights / weights.sum(-1, keepdims=True))

    def cos_sin(self, angle: Array) -> tuple[Array, Array]:
        if "fast-sincos" not in self.kinds:
            return np.cos(angle), np.sin(angle)
        # __sinf and __cosf turn the angle into revolutions, rounding toward zero, so their error grows
        # with it. Within ±π, CUDA promises an absolute error of 2^-21.4; a grid of 2^-21 stays under that.
        turns = truncate_to_f32(angle.astype(np.float64) * float(np.float32(0.5 / math.pi)))
        cos, sin = (np.round(f(2 * math.pi * turns) * 2**21) / 2**21 for f in (np.cos, np.sin))
        return cos.astype(np.float32), sin.astype(np.float32)
