"""Named runs: correct engines that are hard to tell from wrong ones, and planted bugs."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import bugs
from checkpoint import RandomModel
from runs import Run, make_steps, random_run

PROMPT = make_steps("random", (17, 1))
SLOW = (1000, 30000)  # Tokens in which a state decays.


def chunked(prompt: str, seed: int, length: int = 70) -> Run:
    model = RandomModel("qwen3_5", seed, "s", memory=(300, 3000), gate_spread=2)
    return Run(model, "bf16", ("chunked-delta",), make_steps(prompt, (length, 1), seed))


def one_by_one(*tokens: int) -> tuple[tuple[int, ...], ...]:
    return tuple((token,) for token in tokens)


# Correct engines whose rounding errors are not small, relative and independent of each other.
CORRECT = {
    # With equal keys, every row of a chunk's inverse has the same rounding errors, and they add up.
    "chunked-repeated": chunked("repeated", 2),
    "chunked-two-in-turn": chunked("two-in-turn", 2),
    "chunked-run-of-40": chunked("run-of-40", 3, 60),
    # In f16, the TF32 products that join the inverse's blocks err more than its storage does.
    "chunked-f16-repeated": random_run(135),
    "chunked-f32-repeated": random_run(653),
    # NumPy's exp is up to 2 ulp off, as CUDA's may be, and by the same amount in every repeated token.
    "exp-repeated": random_run(136),
    # With allow_tf32, PyTorch also rounds the operands of attention's two products.
    "tf32-attention": Run(RandomModel("llama"), "f32", ("tf32", "eager-attention"), PROMPT),
    # A serial sum of squared bf16 values is biased low. These are the embeddings in which it loses most.
    "serial-norm": Run(
        RandomModel("llama", hidden=1024, mlp=16, vocab=512, heads=1, head_size=16, outlier=30),
        "f32",
        ("serial-norm",),
        one_by_one(149, 239, 130),
    ),
    # The error of these sigmoids is absolute, so relative to a very negative gate's it is large.
    "exact-tanh": Run(RandomModel("qwen3_5_moe", 0, "sa", gate_spread=4), "f32", ("exact-tanh",), PROMPT),
    "approx-tanh": Run(RandomModel("qwen3_5_moe", 0, "sa"), "f32", ("approx-tanh",), PROMPT),
    "fast-sincos": Run(RandomModel("llama"), "f32", ("fast-sincos",), make_steps("random", (65, 1))),
    # Truncation's bias grows as the number of terms, and not as its square root.
    "3xtf32": Run(RandomModel("llama", hidden=1024), "f32", ("3xtf32",), make_steps("random", (9, 1))),
    # Every head's decay has the same bias, in every token.
    "gpu-exp": Run(
        RandomModel(
            "granitemoehybrid", 0, "s", 48, 16, scan_heads=48, scan_groups=1, scan_size=8, memory=SLOW
        ),
        "f32",
        ("gpu-exp",),
        make_steps("random", (192, 1)),
    ),
}

# The delta net corrects its own state, so that bias takes more tokens to show.
LONG_GPU_EXP = Run(
    RandomModel("qwen3_5", 2, "s", 32, 16, scan_heads=48, scan_groups=8, scan_size=8, memory=SLOW),
    "f32",
    ("gpu-exp",),
    make_steps("random", (384, 1)),
)

# Correct too, but its sums are so noisy that a large error could hide in them.
LONG_F16_ATTENTION = Run(
    RandomModel("llama", hidden=16, mlp=16, heads=1, head_size=16),
    "f32",
    ("f16-attention",),
    make_steps("random", (2048, 1)),
)

WIDE = Run(
    RandomModel("llama", hidden=4096, mlp=16, heads=1, head_size=16), "bf16", (), make_steps("random", (8, 1))
)
TWO_LAYERS = Run(RandomModel("qwen3", layers="aa"), "bf16", (), PROMPT, bug_layer=1)

# Bugs that look like a constant factor. Those of the first two differ a little from row to row.
FACTORS = {
    "norm-skips-channels": replace(WIDE, bug=bugs.NormSkipsChannels),
    "norm-sum-stagnates": replace(WIDE, bug=bugs.NormSumStagnates),
    "norm-too-large": replace(WIDE, bug=bugs.NormTooLarge),
    "projection-too-large": replace(TWO_LAYERS, bug=bugs.ProjectionTooLarge),
    "softmax-scale": replace(TWO_LAYERS, bug=bugs.WrongSoftmaxScale),
    "softmax-scale-outputs": replace(TWO_LAYERS, bug=bugs.WrongSoftmaxScale, taps="outputs-and-states"),
}

APPROX_TANH = Run(RandomModel("llama", gate_spread=2), "f32", ("approx-tanh",), PROMPT)
SPLIT = replace(chunked("random", 1), steps=make_steps("random", (20, 50, 1)))
FAST_DECAY = replace(chunked("random", 1), model=RandomModel("qwen3_5", 1, "s", memory=(1, 10)))

# Bugs in the very operations whose honest errors are large, each with the stage in which it first shows.
AMID_NOISE = {
    "approx-tanh-gelu": (replace(APPROX_TANH, bug=bugs.GeluForSilu), "mlp_act"),
    "approx-tanh-clamped": (replace(APPROX_TANH, bug=bugs.SigmoidClamped), "mlp_act"),
    "exact-tanh-clamped": (replace(APPROX_TANH, kinds=("exact-tanh",), bug=bugs.SigmoidClamped), "mlp_act"),
    "fast-sincos-one-late": (replace(CORRECT["fast-sincos"], bug=bugs.RopeOneLate), "q_rope"),
    "fast-sincos-f16-tables": (replace(CORRECT["fast-sincos"], bug=bugs.RopeTablesInF16), "q_rope"),
    "3xtf32-last-term": (replace(CORRECT["3xtf32"], bug=bugs.LastTermDropped), "q_proj"),
    "3xtf32-two-products": (replace(CORRECT["3xtf32"], bug=bugs.TwoOfThreeTf32Products), "q_proj"),
    "chunked-starts-from-zero": (replace(SPLIT, bug=bugs.ScanStartsFromZero), "scan"),
    "chunked-skips-decay": (replace(FAST_DECAY, bug=bugs.ChunkSkipsFirstDecay), "scan"),
    "chunked-lacks-corner": (replace(chunked("random", 1), bug=bugs.InverseLacksCorner), "scan"),
    "chunked-repeated-lacks-corner": (
        replace(chunked("two-in-turn", 2), bug=bugs.InverseLacksCorner),
        "scan",
    ),
}

ALL = {
    **CORRECT,
    "long-gpu-exp": LONG_GPU_EXP,
    "long-f16-attention": LONG_F16_ATTENTION,
    **FACTORS,
    **{name: run for name, (run, _) in AMID_NOISE.items()},
}


def trained(folder: Path) -> dict[str, Run]:
    """Correct engines on SmolLM2-135M-Instruct, which has outlier channels and attention sinks."""
    # "The ferry leaves at seven, so we packed our bags the night before."
    prose = ((504, 31936, 3711, 418, 4962, 28, 588, 392, 13448, 653, 10720, 260, 3163), (1092,), (30,))
    # "def area(r):\n    return 3.14 *", with the prefill in two pieces.
    code = ((1604, 1557, 24, 98, 727), (472, 1003, 216, 35, 30, 33, 36), (1672,))
    # " the", again and again.
    repeated = ((260,) * 16, (260,))
    # A serial sum loses most in the embeddings of these.
    worst_sums = one_by_one(32361, 17631, 5161, 12451, 19861, 11717)
    gpu = ("tensor-cores", "flash-attention", "16-bit-rope", "fused-residual", "gpu-exp")
    eager = ("unfused", "eager-attention", "16-bit-rope")
    fast_math = ("approx-tanh", "fast-sincos", "gpu-exp", "split-k")
    runs = {
        "serial-norm": Run(folder, "f32", ("serial-norm",), worst_sums),
        "serial-norm-prose": Run(folder, "f32", ("serial-norm", "exact-tanh"), prose),
        "serial-norm-repeated": Run(folder, "f32", ("serial-norm",), repeated, "outputs-and-states"),
        "fast-math-code": Run(folder, "f32", fast_math, code),
        "gpu-repeated": Run(folder, "bf16", gpu, repeated),
        "eager-prose": Run(folder, "bf16", eager, prose, "outputs"),
        "all-reduce-code": Run(folder, "f16", ("all-reduce", "flash-attention"), code),
    }
    return {name: replace(run, last_row_only=True) for name, run in runs.items()}
