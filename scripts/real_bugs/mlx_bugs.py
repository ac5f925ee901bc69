"""Bugs in releases of mlx-lm. All run on this environment's MLX."""

import functools
import shutil
from pathlib import Path

from case import Bug, Release

GITHUB = "https://github.com/ml-explore/mlx-lm"
release = functools.partial(Release, "mlx-lm")
# The releases of 2024 import a module that huggingface_hub has since removed.
early = functools.partial(
    release, beside=("huggingface_hub==0.24.6", "transformers==4.44.2", "tokenizers==0.19.1")
)
bug = functools.partial(Bug, engine="mlx", broken=release("0.31.3"), mended=release("0.32.2"))

LLAMA_3_1 = {
    "rope_theta": 500000.0,
    "max_position_embeddings": 131072,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def convert_keeping_the_draft_head(source: Path, folder: Path) -> None:
    """mlx-lm's conversion, with a tensor of the multi-token head, as converters that keep that head leave."""
    import mlx.core as mx
    import mlx_lm

    plain = folder.with_name(folder.name + ".plain")
    mlx_lm.convert(str(source), str(plain))
    weights = mx.load(str(plain / "model.safetensors"))
    weights["mtp.norm.weight"] = weights["language_model.model.norm.weight"]
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    shutil.copy(plain / "config.json", folder)
    shutil.rmtree(plain)


BUGS = [
    bug(
        name="mlx-right-pads",
        summary="Right pads update the delta net",
        report=f"{GITHUB}/pull/1736",
        model="tiny:qwen3_5:nested",
        scenario="pad-right",
        step=0,
        layer=0,
        stages=("recurrent_state",),
        causes=("padding",),
    ),
    bug(
        name="mlx-norms-twice",
        summary="1 is added to Qwen3.5's norms twice",
        report=f"{GITHUB}/pull/1623",
        model="tiny:qwen3_5:nested",
        convert=convert_keeping_the_draft_head,
        step=0,
        layer=0,
        stages=("mixer_norm",),
        causes=("norm_offset",),
    ),
    bug(
        name="mlx-quantised-mask",
        summary="A batch's mask lines up with the heads of a quantised cache",
        report=f"{GITHUB}/pull/1467",
        model="tiny:llama",
        scenario="pad-right-second",
        options={"kv-bits": "8", "kv-group-size": "32"},
        step=2,
        layer=0,
        stages=("attn",),
        causes=("mask", "padding"),
        note="With as many sequences as KV heads; otherwise it raises",
    ),
    bug(
        name="mlx-cached-prompt",
        summary="A prompt that equals an earlier prompt plus its output raises",
        report=f"{GITHUB}/issues/1215",
        mended=None,
        model="tiny:llama",
        scenario="generate-own-output",
        step=1,
        layer=None,
        stages=(),
        causes=("engine_error", "no_progress"),
    ),
    bug(
        name="mlx-llama3-rope",
        summary="Llama 3.1's frequencies become one base",
        report="https://github.com/ml-explore/mlx-examples/pull/945",
        broken=early("0.16.1"),
        mended=early("0.18.1"),
        model="tiny:llama",
        config=LLAMA_3_1,
        step=0,
        layer=0,
        stages=("q_rope",),
        causes=("rope_layout",),
    ),
    bug(
        name="mlx-lfm2-softmax",
        summary="LFM2's router takes a softmax for a sigmoid, and keeps the bias in the weights",
        report=f"{GITHUB}/pull/1354",
        model="tiny:lfm2_moe",
        precision="f32",
        step=0,
        layer=1,
        stages=("router_scores", "expert_weights"),
        causes=("activation",),
        note="On a CPU, MLX runs experts in f32 alone",
    ),
    bug(
        name="mlx-kimi-eps",
        summary="Kimi Linear adds ε to the mean of the squares of q and k, not to their sum",
        report=f"{GITHUB}/pull/1624",
        model="tiny:kimi_linear",
        precision="f32",
        step=0,
        layer=0,
        stages=("scan",),
        causes=("norm_eps",),
        note="On a CPU, MLX runs experts in f32 alone",
    ),
    bug(
        name="mlx-chunked-trim",
        summary="Llama 4's cache is trimmed by its allocated size, and drops live rows",
        report=f"{GITHUB}/pull/1673",
        model="tiny:llama4",
        scenario="prompt-3",
        precision="f32",
        step=1,
        layer=0,
        stages=("k_cache", "attn"),
        causes=("cache_offset", "mask"),
        note="A prompt and decode steps, as reported. In `basic`, the second prefill raises",
    ),
    bug(
        name="mlx-time-step-clamp",
        summary="Nemotron-H clamps its time step to the range that only initialises it",
        report=f"{GITHUB}/pull/1026",
        broken=release("0.31.1"),
        mended=release("0.31.2"),
        model="tiny:nemotron_h:dense",
        config={"time_step_min": 0.001, "time_step_max": 0.1},
        step=0,
        layer=0,
        stages=("scan",),
        causes=("activation", "saturation"),
    ),
    bug(
        name="mlx-window-too-long",
        summary="A sliding window's mask has one position too many",
        report=f"{GITHUB}/pull/390",
        broken=release("0.26.3"),
        mended=release("0.26.4"),
        model="tiny:gemma3",
        config={"rope_scaling": None, "rope_theta": 1e6},
        step=0,
        layer=0,
        stages=("attn",),
        causes=("mask",),
        note="With Gemma 3 1B's global RoPE, the only one that these releases have",
    ),
]
