"""Engines that share no code with PyTorch, against the PyTorch reference."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import FULL, HERE

import firstdiff

pytest.importorskip("transformers", reason="transformers is not installed")
sys.path.append(str(HERE.parent / "second_engine"))

import cases
import runs

SECOND = {**cases.CORRECT, **{f"seed-{seed}": runs.random_run(seed) for seed in range(300)}}
SECOND_SAMPLE = ["chunked-repeated", "tf32-attention", "fast-sincos", "seed-1", "seed-2", "seed-3", "seed-4"]
MLX_TYPES = ["olmo2", "granite", "llama", "phi3", "cohere2", "glm4", "smollm3"]
MODULES = {"names": "modules"}


@pytest.mark.parametrize("name", SECOND if FULL else SECOND_SAMPLE)
def test_the_numpy_engine_raises_no_alarm(tmp_path, name):
    run = SECOND[name]
    if "a" not in run.model.layers:  # transformers counts a cache's tokens by its attention layers.
        run = replace(run, model=replace(run.model, layers=run.model.layers + "a"))
    model = run.write(tmp_path)
    report = firstdiff.check(model, tmp_path / "dump", reference="transformers")
    print(name, report.verdict, report.data["worst_passing"])
    report.assert_passed()


@pytest.fixture
def mlx():
    pytest.importorskip("mlx_lm", reason="mlx-lm is not installed")
    return "mlx"


def model_for_mlx(kind, folder):
    """mlx-lm reads RoPE's settings and the heads' size from where transformers 4 kept them."""
    model = firstdiff.make_model_like(kind, folder / "tiny")
    config = json.loads((model / "config.json").read_text())
    rope = config.get("rope_parameters", {})
    older = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    (model / "config.json").write_text(
        json.dumps({"rope_scaling": None, **config, **older, "head_dim": size})
    )
    return model


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("kind", MLX_TYPES if FULL else MLX_TYPES[:2])
def test_mlx_passes(mlx, tmp_path, kind, precision):
    model = model_for_mlx(kind, tmp_path)
    for options in (MODULES, {"names": "layers"}):
        report = firstdiff.run(
            model, mlx, reference="transformers", precision=precision, engine_options=options
        )
        print(kind, precision, report.verdict, report.data["worst_passing"])
        report.assert_passed()


@pytest.mark.skipif(not FULL, reason="the sample has enough")
def test_mlx_passes_with_experts(mlx, tmp_path):
    """It has their kernel in f32 alone on the CPU."""
    model = model_for_mlx("mixtral", tmp_path)
    firstdiff.run(model, mlx, reference="transformers", precision="f32").assert_passed()


def test_mlx_is_told_that_it_ignores_the_window_of_gemma2(mlx, tmp_path):
    model = model_for_mlx("gemma2", tmp_path)
    first = firstdiff.run(model, mlx, reference="transformers", engine_options=MODULES).first
    assert (first.layer, first.stage, first.cause) == (0, "self_attn.o_proj", "mask")
    with pytest.raises(firstdiff.EngineError, match="--reference transformers"):  # for its module paths
        firstdiff.run(model, mlx, engine_options=MODULES)


@pytest.mark.skipif(
    not FULL or "FIRSTDIFF_TRAINED_MODEL" not in os.environ, reason="it needs a trained model"
)
def test_mlx_passes_on_a_trained_model(mlx):
    firstdiff.run(
        Path(os.environ["FIRSTDIFF_TRAINED_MODEL"]), mlx, reference="transformers", decode=4
    ).assert_passed()
