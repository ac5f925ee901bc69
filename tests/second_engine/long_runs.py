"""Right engines on steps of hundreds to thousands of tokens, and the models on which they run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from arithmetic import HALF, round_to
from checkpoint import RandomModel
from quantisers import caching
from runs import Run, make_steps
from serving import Serving, Tiled, variant

ONE_LAYER = RandomModel("llama", 21, "a", mlp=64)
DENSE = replace(ONE_LAYER, layers="aa")
SLIDING = replace(DENSE, family="qwen3", seed=22, layers="aw", window=600)
DELTA = replace(DENSE, family="qwen3_5", seed=23, layers="sa", scan_heads=2, scan_groups=1)
MAMBA = replace(DELTA, family="granitemoehybrid", seed=25, scan_heads=4, scan_size=16)
SLOW = (1000, 30000)  # Tokens in which a state decays.


def scaled(scaling: str, original_context: int = 600) -> RandomModel:
    return replace(DENSE, seed=24, scaling=scaling, original_context=original_context)


FUSED = ("fused-residual", "16-bit-rope", "chunked-delta")
FOLDED = variant(Tiled, folds_scale=True)
WHOLE_STEPS = variant(Serving, micro_batch=1 << 20)
FRESH = variant(WHOLE_STEPS, fresh=True)
RING, TRIMMED = (variant(Serving, sliding=layout) for layout in ("ring", "trimmed"))


def run_of(
    model: RandomModel,
    dtype: str,
    pieces: tuple[int, ...],
    taps: str = "all",
    prompt: str = "random",
    kinds: tuple[str, ...] | None = None,
    **settings: Any,
) -> Run:
    if kinds is None:
        kinds = FUSED if dtype in HALF else ("chunked-delta",)
    settings = {"kernels": Tiled, "layers": Serving, "last_row_only": True} | settings
    if model.family == "granitemoehybrid":
        settings["declared"] = {"chunk": Tiled.mamba_chunk}
    return Run(model, dtype, kinds, make_steps(prompt, pieces, sum(pieces)), taps, **settings)


def narrow_cache(name: str) -> dict[str, Any]:
    """f32 activations beside a 16-bit cache."""
    kernels = variant(Tiled, to_cache=lambda _, rows: round_to(name, rows))
    return {"kernels": kernels, "declared": {"kv_cache": name}}


def quantised_cache(name: str, **declared: Any) -> dict[str, Any]:
    return {"kernels": variant(caching(name), Tiled), "declared": {"kv_cache": name, **declared}}


def attention() -> dict[str, Run]:
    sharp = replace(ONE_LAYER, seed=26, bias=True, outlier=30)
    in_bf16 = {"stages": {"attn": {"matmul_input": "bf16"}}}
    serial = {"kernels": Run.kernels, "layers": Run.layers}
    return {
        "flash-bf16": run_of(DENSE, "bf16", (1100, 70, 1, 1)),
        "flash-f16": run_of(ONE_LAYER, "f16", (2100, 1, 1)),
        "flash-f32": run_of(ONE_LAYER, "f32", (2100, 600, 1)),
        "flash-outputs": run_of(DENSE, "bf16", (1500, 1, 1), "outputs"),
        "flash-no-states": run_of(DENSE, "f16", (600, 600, 1), "all-but-states"),
        "flash-repeated-bf16": run_of(ONE_LAYER, "bf16", (2200, 1, 1), prompt="repeated"),
        "flash-repeated-f32": run_of(ONE_LAYER, "f32", (4000, 1), prompt="repeated"),
        "flash-two-in-turn": run_of(DENSE, "f16", (1200, 1), "outputs-and-states", "two-in-turn"),
        "folded-bf16": run_of(sharp, "bf16", (1300, 1, 1), kernels=FOLDED),
        "folded-repeated": run_of(sharp, "f16", (1300, 1, 1), prompt="repeated", kernels=FOLDED),
        "fresh-bf16": run_of(sharp, "bf16", (700, 600, 1), kinds=(), layers=FRESH),
        "fresh-f16-cache": run_of(ONE_LAYER, "f32", (700, 600, 1), layers=FRESH, **narrow_cache("f16")),
        "fresh-bf16-cache-repeated": run_of(
            DENSE, "f32", (900, 1), "outputs-and-states", "repeated", layers=FRESH, **narrow_cache("bf16")
        ),
        "bf16-operands": run_of(
            ONE_LAYER, "f32", (1100, 1), kernels=variant(FOLDED, operands="bf16"), declared=in_bf16
        ),
        "tensor-cores": run_of(ONE_LAYER, "f16", (900, 1), kinds=("tensor-cores", "ampere", "gpu-exp")),
        "tf32": run_of(ONE_LAYER, "f32", (900, 1), prompt="repeated", kinds=("tf32", "fast-sincos")),
        "eager-repeated": run_of(
            ONE_LAYER, "bf16", (1100, 1), prompt="repeated", kinds=("unfused", "eager-attention"), **serial
        ),
        "eager-f16": run_of(ONE_LAYER, "f16", (1500, 1), kinds=("unfused", "eager-attention"), **serial),
        "serial-sums-repeated": run_of(
            ONE_LAYER, "f32", (700, 1), prompt="repeated", kinds=("serial-sums", "eager-attention"), **serial
        ),
    }


def windows_and_contexts() -> dict[str, Run]:
    narrow = replace(SLIDING, layers="ww", window=100)
    return {
        "whole": run_of(SLIDING, "bf16", (900, 5, 1, 1)),
        "trimmed": run_of(SLIDING, "f16", (1300, 70, 1), layers=TRIMMED),
        "ring": run_of(SLIDING, "f32", (598, 1, 1, 1, 1, 700, 1), layers=RING),
        "ring-repeated": run_of(narrow, "bf16", (1050, 30, 1, 1), prompt="repeated", layers=RING),
        "ring-outputs": run_of(narrow, "bf16", (650, 650, 1), "outputs-and-states", layers=RING),
        "trimmed-no-states": run_of(narrow, "f32", (700, 1, 1), "outputs", layers=TRIMMED),
        "yarn": run_of(scaled("yarn"), "f32", (800, 1)),
        "llama3": run_of(scaled("llama3"), "bf16", (800, 1), "outputs"),
        "longrope-in-prefill": run_of(scaled("longrope"), "bf16", (800, 1)),
        "longrope-in-decode": run_of(scaled("longrope"), "f32", (599, 1, 1, 1, 20), "outputs-and-states"),
        "dynamic": run_of(scaled("dynamic"), "f32", (700, 300, 1, 1), "outputs"),
    }


def scans() -> dict[str, Run]:
    delta, mamba = (replace(model, layers="s", memory=SLOW) for model in (DELTA, MAMBA))
    off_grid = variant(Serving, micro_batch=500)  # Its chunks start at no multiple of 64.
    return {
        "delta-bf16": run_of(DELTA, "bf16", (1100, 70, 1, 1)),
        "delta-slow-f32": run_of(delta, "f32", (4000, 1)),
        "delta-repeated": run_of(delta, "bf16", (2100, 1), prompt="repeated"),
        "delta-two-in-turn": run_of(delta, "f16", (1100, 1), "outputs-and-states", "two-in-turn"),
        "delta-off-grid": run_of(delta, "bf16", (1100, 1), prompt="run-of-40", layers=off_grid),
        "delta-serial-repeated": run_of(delta, "f32", (2100, 1), prompt="repeated", kinds=("gpu-exp",)),
        "delta-experts": run_of(replace(DELTA, family="qwen3_5_moe"), "bf16", (700, 1), "outputs"),
        "mamba-bf16": run_of(MAMBA, "bf16", (1100, 70, 1, 1)),
        "mamba-f32": run_of(replace(MAMBA, layers="s"), "f32", (1300, 1), layers=off_grid),
        "mamba-repeated": run_of(mamba, "bf16", (2100, 1), prompt="repeated"),
        "mamba-slow-outputs": run_of(mamba, "f32", (2100, 1), "outputs"),
    }


def quantised() -> dict[str, Run]:
    return {
        "fp8-cache": run_of(ONE_LAYER, "bf16", (1100, 70, 1), **quantised_cache("fp8_e4m3")),
        "fp8-cache-fresh": run_of(
            ONE_LAYER,
            "bf16",
            (700, 600, 1),
            layers=FRESH,
            **quantised_cache("fp8_e4m3", kv_fresh="unquantised"),
        ),
        "q8-cache-repeated": run_of(
            ONE_LAYER, "f32", (1100, 1), "all-but-states", "repeated", **quantised_cache("q8_0")
        ),
        "q4-cache-ring": run_of(SLIDING, "f16", (900, 5, 1), layers=RING, **quantised_cache("q4_0")),
        "affine-cache-outputs": run_of(DENSE, "bf16", (700, 1), "outputs", **quantised_cache("affine8:32")),
    }


def batches() -> dict[str, Run]:
    pieces = (3, 700, 40, 1, 1, 1, 1, 600, 1, 1, 1, 1)
    batched = {"sequences": (0, 1, 2, 0, 1, 2, 1, 2, 0, 0, 1, 2), "batches": (3, 3, 3, 3)}
    return {
        "batch-delta": run_of(DELTA, "bf16", pieces, **batched),
        "batch-ring": run_of(SLIDING, "f32", pieces, "outputs-and-states", layers=RING, **batched),
        "batch-outputs": run_of(MAMBA, "f16", pieces, "outputs", **batched),
    }


def groups() -> dict[str, dict[str, Run]]:
    return {
        "attention": attention(),
        "windows": windows_and_contexts(),
        "scans": scans(),
        "quantised": quantised(),
        "batches": batches(),
        "longest": {
            "flash-16000": run_of(ONE_LAYER, "bf16", (16000, 1), kernels=FOLDED),
            "delta-8000-outputs": run_of(replace(DELTA, memory=SLOW), "f32", (8000, 1), "outputs-and-states"),
        },
    }
