"""Right engines, on which a test that sees under the rounding noise must raise no alarm."""

from __future__ import annotations

import itertools
from dataclasses import replace
from pathlib import Path

import cases
from planted.bug import BIASED, LARGE_GATES, LLAMA, MOE, QWEN, SHORT, SMALL_EMBEDDING
from quantisers import as_mlx, caching, in_4_bits, with_inputs
from runs import Run, make_steps, random_run

MODELS = {
    "llama": LLAMA,
    "qwen": QWEN,
    "moe": MOE,
    "outliers": replace(BIASED, outlier=30),
    "small-embedding": SMALL_EMBEDDING,
    "slow-decay": replace(QWEN, seed=17, layers="sa", memory=(300, 3000), gate_spread=2),
    "large-gates": LARGE_GATES,
}

# A kind of prompt, and the pieces into which it is cut.
SCENARIOS = {
    "short": ("random", SHORT),
    "repeated": ("repeated", (40, 5, 1, 1, 1, 1)),
    "two-in-turn": ("two-in-turn", (70, 1, 1)),
    "long-decode": ("random", (5, *[1] * 48)),
    "long-prompt": ("random", (130, 1)),
    "repeated-decode": ("repeated", (3, *[1] * 32)),
}

# Whole engines, as their kinds of arithmetic.
ENGINES = {
    "plain": (),
    "eager": ("unfused", "eager-attention", "16-bit-rope"),
    "eager-fla": ("unfused", "eager-attention", "16-bit-rope", "chunked-delta", "tensor-cores"),
    "serving": (
        "tensor-cores",
        "flash-attention",
        "16-bit-rope",
        "fused-residual",
        "chunked-delta",
        "gpu-exp",
    ),
    "ranks": ("all-reduce", "tensor-cores", "ampere", "flash-attention", "fused-residual"),
    "fast-math": ("approx-tanh", "fast-sincos", "gpu-exp", "split-k"),
    "serial": ("serial-norm", "exact-tanh", "split-k"),
}
OTHER_TYPES = {
    "f32-plain": ("f32", ()),
    "f32-serial": ("f32", ("serial-norm", "serial-sums", "exact-tanh", "chunked-delta")),
    "f32-tf32": ("f32", ("tf32", "eager-attention", "gpu-exp")),
    "f32-3xtf32": ("f32", ("3xtf32", "flash-attention", "fast-sincos", "approx-tanh")),
    "f32-f16-inputs": ("f32", ("f16-inputs", "f16-attention")),
    "f16-serving": ("f16", ENGINES["serving"]),
    "f16-sums": ("f16", ("f16-sums", "unfused", "f16-attention")),
}


def run_of(model: str, dtype: str, kinds: tuple[str, ...], scenario: str, seed: int, taps: str) -> Run:
    return Run(MODELS[model], dtype, kinds, make_steps(*SCENARIOS[scenario], seed, LLAMA.vocab), taps)


def in_bf16() -> dict[str, Run]:
    """Every engine in every scenario, on two models: one with every tap, and one often with fewer."""
    runs, models = {}, list(MODELS)
    for (i, engine), (j, scenario) in itertools.product(enumerate(ENGINES), enumerate(SCENARIOS)):
        coarser = ("outputs", "all", "outputs", "logits", "outputs-and-states")[(2 * i + j) % 5]
        for shift, taps in (0, "all"), (4, coarser):
            model = models[(i + j + shift) % len(models)]
            run = run_of(model, "bf16", ENGINES[engine], scenario, len(runs), taps)
            runs[f"{engine}-{model}-{scenario}"] = run
    return runs


def in_other_types() -> dict[str, Run]:
    runs, models = {}, itertools.cycle(["qwen", "outliers", "moe"])
    for (engine, (dtype, kinds)), scenario in itertools.product(OTHER_TYPES.items(), ("short", "repeated")):
        model = next(models)
        runs[f"{engine}-{model}-{scenario}"] = run_of(model, dtype, kinds, scenario, len(runs), "all")
    return runs


def with_sequences() -> dict[str, Run]:
    runs = {}
    for model, engine in ("llama", "eager"), ("qwen", "serving"), ("moe", "plain"):
        run = run_of(model, "bf16", ENGINES[engine], "short", len(runs), "all")
        for side in "left", "right":
            runs[f"{side}-pads-{model}"] = replace(run, pad_to=8, pad_side=side)
        steps = make_steps("random", (17, 9, 1, 1, 0, 5, 1, 1), len(runs), LLAMA.vocab)
        runs[f"two-sequences-{model}"] = replace(run, steps=steps, sequences=(0, 1, 0, 1, 0, 0, 1, 0))
    return runs


def quantised() -> dict[str, Run]:
    caches = "fp8_e4m3", "fp8_e5m2", "q8_0", "q4_0", "affine8:32"
    ways = {f"cache-{name}": {"kernels": caching(name), "declared": {"kv_cache": name}} for name in caches}
    for name in "fp8_e4m3", "fp8_e4m3:32", "int8:32":
        ways[f"inputs-{name}"] = {"kernels": with_inputs(name), "declared": {"matmul_input": name}}
    for name, repack in ("mlx", as_mlx("bf16")), ("awq", in_4_bits("awq")), ("gptq", in_4_bits("gptq")):
        ways[f"weights-{name}"] = {"repack": repack}
    runs = {}
    for (way, settings), scenario in itertools.product(ways.items(), ("short", "repeated")):
        kinds = ("fused-residual", "flash-attention") if len(runs) % 4 < 2 else ENGINES["eager"]
        run = run_of("llama", "bf16", kinds, scenario, len(runs), "all")
        runs[f"{way.replace(':', '-')}-{scenario}"] = replace(run, **settings)
    return runs


def groups(trained: Path | None) -> dict[str, dict[str, Run]]:
    """`trained` is the folder of SmolLM2-135M-Instruct."""
    drawn = ((f"seed-{seed}", random_run(seed)) for seed in itertools.count(8000))
    runs = {
        "bf16": in_bf16(),
        "other-types": in_other_types(),
        "sequences": with_sequences(),
        "quantised": quantised(),
        "drawn": dict(itertools.islice(((name, run) for name, run in drawn if run.dtype == "bf16"), 18)),
        "coherent": {name: run for name, run in cases.CORRECT.items() if run.dtype == "bf16"},
    }
    if trained:
        own = cases.trained(trained)
        runs["trained"] = {
            "smollm2-gpu-repeated": own["gpu-repeated"],
            "smollm2-eager-prose": replace(own["eager-prose"], taps="all"),
            "smollm2-eager-prose-outputs": own["eager-prose"],
            "smollm2-plain-code": replace(own["all-reduce-code"], dtype="bf16", kinds=("fused-residual",)),
        }
    return runs
