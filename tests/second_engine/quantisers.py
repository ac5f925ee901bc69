"""Quantisers for caches, inputs and weights, in f32 as kernels have them, and the folders that they write."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from arithmetic import Array, round_bits, round_to
from checkpoint import read_safetensors, write_safetensors
from routines import Kernels

IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)


@dataclass
class Blocks:
    """Values as scale · level + offset. The last axis is one block."""

    level: Array
    scale: Array
    offset: Array | float = 0.0

    def values(self, dtype: str) -> Array:
        """Dequantises in `dtype`, with a rounding after the product and one after the sum."""
        return round_to(dtype, round_to(dtype, self.scale * self.level) + self.offset)


def float8(x: Array, name: str) -> Array:
    bits, least, largest = (4, 2.0**-9, 448) if name == "fp8_e4m3" else (3, 2.0**-16, 57344)
    x = np.clip(x, -largest, largest).astype(np.float32)
    return np.where(np.abs(x) < least * 2 ** (bits - 1), np.round(x / least) * least, round_bits(x, bits))


def divided(x: Array, scale: Array) -> Array:
    return np.asarray(x * np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0))


def quantise(name: str, x: Array, dtype: str = "f32", scale: float | None = 1.0) -> Blocks:
    """`name` is as in a declaration. An FP8 `scale` of None is set by the last axis's largest value."""
    kind, _, block = name.partition(":")
    x = x.astype(np.float32).reshape(len(x), -1, int(block or (x.shape[-1] if "fp8" in kind else 32)))
    low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    peak = np.where(-low > high, low, high)
    if "fp8" in kind:
        step = np.abs(peak) / (448 if kind == "fp8_e4m3" else 57344) if scale is None else 0 * peak + scale
        return Blocks(float8(divided(x, step), kind), step)
    if kind in ("q8_0", "int8"):
        step = np.abs(peak) / 127
        return Blocks(np.round(divided(x, step)), round_to("f16" if kind == "q8_0" else dtype, step))
    if kind == "iq4_nl":
        level = IQ4[np.abs(divided(x, peak / -127)[..., None] - IQ4).argmin(-1)]
        fit = divided((x**3 * level).sum(-1, keepdims=True), ((x * level) ** 2).sum(-1, keepdims=True))
        return Blocks(level, round_to("f16", fit))
    top = 2 ** int(kind.removeprefix("affine").removeprefix("q")[0]) - 1
    if kind.endswith("_0"):
        step = peak / -((top + 1) // 2)
        return Blocks(np.minimum(np.floor(divided(x, step) + 0.5), top // 2), round_to("f16", step))
    step = (high - low) / top
    if kind.endswith("_1"):
        return Blocks(np.floor(divided(x - low, step) + 0.5), round_to("f16", step), round_to("f16", low))
    step = -peak / np.round(np.abs(peak) / step)
    return Blocks(np.clip(np.round((x - peak) / step), 0, top), round_to(dtype, step), round_to(dtype, peak))


def hadamard(x: Array, size: int) -> Array:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.float32(2**0.5)
    return (x.reshape(-1, len(matrix)) @ matrix).reshape(x.shape)


def caching(
    name: str,
    scale: float | None = 1.0,
    rotation: int = 0,
    fresh: bool = False,
    spoil: Callable[[Blocks], Blocks] = lambda blocks: blocks,
    on_reading: float = 1.0,
) -> type[Kernels]:
    """Kernels with a quantised cache. With `fresh`, a step reads its own rows as they were before that."""

    class Caching(Kernels):
        def to_cache(self, rows: Array) -> Array:
            blocks = spoil(quantise(name, hadamard(rows, rotation), self.dtype, scale))
            return self.store(hadamard(blocks.values(self.dtype).reshape(rows.shape), rotation))

        def from_cache(self, cache: Array, new_rows: Array) -> Array:
            return on_reading * (np.concatenate([cache[: -len(new_rows)], new_rows]) if fresh else cache)

    return Caching


def with_inputs(
    name: str, scale: float | None = None, limit: float = np.inf, factor: float = 1.0
) -> type[Kernels]:
    """Kernels whose products quantise their input."""

    class QuantisedInputs(Kernels):
        def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
            levelled = quantise(name, np.clip(x, -limit, limit), "f32", scale).values("f32")
            return super().linear(np.float32(factor) * levelled.reshape(x.shape), weight, bias)

    return QuantisedInputs


def pack(codes: Array) -> Array:
    """Eight nibbles of the last axis into each word, the first lowest."""
    nibbles = codes.astype(np.uint32).reshape(*codes.shape[:-1], -1, 8) << np.arange(
        0, 32, 4, dtype=np.uint32
    )
    return np.asarray(np.bitwise_or.reduce(nibbles, -1))


AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
GROUP = 32


@dataclass
class Matrix:
    """A weight matrix in 4 bits: w[r, c] = scale[r, group[c]] · (code[r, c] - zero[r, group[c]])."""

    code: Array
    scale: Array
    zero: Array
    group: Array

    @classmethod
    def of(cls, weight: Array, act_order: bool) -> Matrix:
        order = (
            np.random.RandomState(0).permutation(weight.shape[1]) if act_order else np.arange(weight.shape[1])
        )
        blocks = weight[:, order].reshape(len(weight), -1, GROUP)
        scale = round_to("f16", (blocks.max(-1) - blocks.min(-1)) / 15)
        zero = np.clip(np.round(-blocks.min(-1) / scale), 1, 15)
        group = np.argsort(order) // GROUP
        return cls(np.clip(np.round(weight / scale[:, group]) + zero[:, group], 0, 15), scale, zero, group)

    def values(self) -> Array:
        return np.asarray(self.scale[:, self.group] * (self.code - self.zero[:, self.group]), np.float32)

    def stored(self, method: str) -> dict[str, Array]:
        if method == "awq":
            code, zero = (
                x.T.reshape(x.shape[1], -1, 8)[..., AWQ_ORDER].reshape(x.T.shape)
                for x in (self.code, self.zero)
            )
            return {
                "qweight": pack(code).view(np.int32),
                "qzeros": pack(zero).view(np.int32),
                "scales": self.scale.T,
            }
        return {
            "qweight": pack(self.code).T.view(np.int32),
            "qzeros": pack(self.zero.T - 1).view(np.int32),
            "scales": self.scale.T,
            "g_idx": self.group.astype(np.int32),
        }


def write_like(source: Path, name: str, tensors: dict[str, Array], dtype: str, **settings: Any) -> Path:
    folder = source.parent / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | settings)
    )
    write_safetensors(folder / "model.safetensors", tensors, dtype)
    return folder


Repack = Callable[[Path], tuple[Path, Path]]


def in_4_bits(method: str, misread: Callable[[Matrix], Matrix] = lambda right: right) -> Repack:
    """An AWQ folder, or GPTQ with act-order, and an engine that has dequantised it, perhaps wrongly."""

    def repack(source: Path) -> tuple[Path, Path]:
        loaded, stored = {}, {}
        for name, weight in read_safetensors(source / "model.safetensors").items():
            loaded[name] = stored[name] = round_to("f16", weight)
            if name.endswith("_proj.weight"):
                matrix = Matrix.of(stored.pop(name), method == "gptq")
                stored |= {name.removesuffix("weight") + key: x for key, x in matrix.stored(method).items()}
                loaded[name] = misread(matrix).values()
        own = {"zero_point": True, "version": "gemm"} if method == "awq" else {"desc_act": True, "sym": False}
        config = {"quant_method": method, "bits": 4, "group_size": GROUP} | own
        return write_like(source, "loaded", loaded, "f32"), write_like(
            source, "given", stored, "f16", quantization_config=config
        )

    return repack


def as_mlx(dtype: str) -> Repack:
    """MLX's affine mode, with the embedding, and an engine that dequantises in `dtype`."""

    def repack(source: Path) -> tuple[Path, Path]:
        loaded, stored = {}, {}
        for name, weight in read_safetensors(source / "model.safetensors").items():
            loaded[name] = stored[name] = weight
            if weight.ndim == 2:
                blocks = quantise(f"affine4:{GROUP}", weight, "bf16")
                loaded[name] = blocks.values(dtype).reshape(weight.shape)
                stored[name] = pack(blocks.level.reshape(weight.shape))
                for key, factors in ("scales", blocks.scale), ("biases", np.asarray(blocks.offset)):
                    stored[name.removesuffix("weight") + key] = factors[..., 0]
        config = {"group_size": GROUP, "bits": 4, "mode": "affine"}
        return write_like(source, "loaded", loaded, "f32"), write_like(
            source, "given", stored, "bf16", quantization=config
        )

    return repack


def changed(change: Callable[[str, Array], Array]) -> Repack:
    """An engine that has loaded other matrices than the model's."""

    def repack(source: Path) -> tuple[Path, Path]:
        weights = read_safetensors(source / "model.safetensors")
        loaded = {name: change(name, x) if x.ndim == 2 else x for name, x in weights.items()}
        return write_like(source, "loaded", loaded, "f32"), source

    return repack
