"""The engine mlx: clean mlx-lm passes, its faults and planted bugs are found, and bad input is refused."""

import json
import os
import re

import pytest
from support import FULL, changed_model, command, place

import firstdiff

pytest.importorskip("mlx_lm", reason="mlx-lm is not installed")

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import cache, gemma3_text, llama, qwen3_5

from firstdiff.mlx import MlxEngine, _stages

# docs/mlx.md gives the reason for each entry of the next four.
NOT_LOADED = re.compile(
    r".*:(gguf|i?q\d_\w+|fp8.*)|tiny:(rwkv.*|bamba|cohere2_moe|granite_swa|hy_v3|ministral|gpt_oss|qwen2|qwen3_5:mxfp4)"
)
DIFFERENCES = {
    "tiny:ernie4_5_moe": (1, "expert_weights", "term_dropped"),
    "tiny:falcon_h1": (0, "k_proj", "scale"),
    "tiny:gemma2": (0, "attn", "mask"),
    "tiny:gpt_oss:mxfp4": (0, "experts_out", "activation"),
    "tiny:jamba": (1, "expert_weights", "scale"),
    "tiny:mamba2": (0, "mixer_norm", "norm_eps"),
    "tiny:mimo_v2_flash": (1, "attn", "mask"),
    "tiny:mistral": (0, "attn", "mask"),
}
UNSEEN = {
    "tiny:(deepseek_v3|glm4_moe_lite|kimi_linear|mistral4)": {"k_rope", "k_cache", "v_cache"},
    "tiny:(deepseek_v3|ernie.*|exaone_moe|glm4_moe.*|kimi_linear|mimo.*|nemotron_h.*|solar_open)": {
        "router_scores"
    },
    "tiny:cohere2": {"mixer_residual"},
    "tiny:falcon_h1": {"mixer_out"},
    "tiny:jamba": {"dt_proj"},
}
RAISES = "generate-own-output"

PRESETS = [name for name in firstdiff.models() if name.startswith("tiny:") and not NOT_LOADED.fullmatch(name)]
HYBRIDS = ["tiny:qwen3_5", "tiny:granitemoehybrid", "tiny:lfm2", "tiny:gemma3"]
SAMPLE = ["ragged-batch", "pad-right", "pad-right-second", "fork", "save-restore", "generate-two-checkpoints"]
KV = {"kv-bits": "8", "kv-group-size": "32"}


@pytest.mark.parametrize("preset", PRESETS)
def test_every_stage_is_seen_and_passes_or_shows_a_known_fault(preset, tmp_path):
    scenario = firstdiff.Scenario().eval(range(40, 51)).eval([7])
    report = firstdiff.run(preset, "mlx", precision="f32", scenario=scenario)
    if preset in DIFFERENCES:
        assert place(report)[1:] == DIFFERENCES[preset]
    else:
        report.assert_passed()
    whole = firstdiff.record(preset, "reference", tokens=[1], decode=0, out=tmp_path / "whole.h5")
    unseen = {name for name, _, _ in whole.keys()} - {  # noqa: SIM118
        each.stage if each.layer is None else f"layers.{each.layer}.{each.stage}" for each in report.tensors
    }
    allowed = {
        stage for pattern, stages in UNSEEN.items() if re.fullmatch(pattern, preset) for stage in stages
    }
    # The reference also shows the caches that Gemma 4's last layers borrow.
    allowed |= {"k_cache", "v_cache"} if preset == "tiny:gemma4" else set()
    assert {name.split(".")[-1] for name in unseen} <= allowed


@pytest.mark.parametrize("precision", ["bf16", "f16", "f32"] if FULL else ["bf16"])
@pytest.mark.parametrize("preset", ["tiny:llama", *HYBRIDS])
def test_the_scenarios_pass(preset, precision):
    reports = [
        firstdiff.run(preset, "mlx", scenario=name, precision=precision)
        for name in (["all"] if FULL else SAMPLE)
    ]
    verdicts = {each.name: each.verdict for report in reports for each in report.scenarios}
    print(preset, precision, verdicts, [report.data["worst_passing"] for report in reports])
    assert {name for name, verdict in verdicts.items() if verdict not in ("pass", "skipped")} <= {RAISES}
    assert all(verdicts[name] == "pass" for name in SAMPLE)


@pytest.mark.parametrize(
    ("preset", "scenario", "options"),
    [
        ("tiny:llama", "rollback", {}),
        ("tiny:llama", "random", {}),
        ("tiny:llama", "taps-off", {}),
        ("tiny:llama", "generate-stop-token", {"prefill-step-size": "2"}),
        ("tiny:llama", "random", KV),
        ("tiny:qwen3_5", "ragged-batch", KV),
        ("tiny:llama4", "save-restore", {}),  # chunked
        ("tiny:deepseek_v3", "ragged-batch", {}),
    ],
)
def test_each_kind_of_cache_passes(preset, scenario, options):
    report = firstdiff.run(preset, "mlx", scenario=scenario, precision="f32", engine_options=options)
    report.assert_passed()


def test_a_list_of_caches_passes(tmp_path):
    model = changed_model("tiny:falcon_h1", tmp_path, key_multiplier=1.0, attention_in_multiplier=1.0)
    for scenario in ("ragged-batch", "save-restore"):
        firstdiff.run(model, "mlx", scenario=scenario, precision="f32").assert_passed()


def test_sequences_join_and_leave_a_decoding_batch():
    scenario = firstdiff.Scenario().eval_batch({0: range(12), 1: [3, 4]}).eval(range(20, 30), seq=2)
    for members in ([0, 1], [0, 1], [0, 1, 2], [1, 2], [2, 3], [0, 2, 3]):
        scenario.eval_batch({seq: [9 + seq] for seq in members})
    for preset in ("tiny:gemma3", "tiny:lfm2"):
        firstdiff.run(preset, "mlx", scenario=scenario).assert_passed()


def test_a_prompt_that_the_prompt_cache_holds_whole_raises():
    report = firstdiff.run("tiny:llama", "mlx", scenario=RAISES, precision="f32")
    assert report.first.cause == "engine_error"
    assert "Either input_embeddings or prompt" in report.first.message


def test_a_chunked_cache_is_trimmed_further_than_it_reaches():
    report = firstdiff.run("tiny:llama4", "mlx", scenario="generate-shorter-prompt", precision="f32")
    assert place(report)[:3] == (1, 0, "k_cache")


@pytest.mark.parametrize(
    ("preset", "stage"),
    [
        ("tiny:jamba", "conv_state"),
        ("tiny:olmo_hybrid", "conv_state"),
        ("tiny:nemotron_h", "recurrent_state"),
        ("tiny:llama:dynamic", None),
    ],
)
def test_the_known_faults_of_batches_show(preset, stage):
    first = firstdiff.run(preset, "mlx", scenario="pad-right", precision="f32").first
    assert (first.step, first.stage) == (0, stage)


def test_a_wrong_position_in_decode_is_found(monkeypatch):
    rope = nn.RoPE.__call__
    monkeypatch.setattr(
        nn.RoPE, "__call__", lambda self, x, offset: rope(self, x, offset + (x.shape[2] == 1))
    )
    assert place(firstdiff.run("tiny:llama", "mlx")) == (2, 0, "q_rope", "rope_position")


def test_a_state_that_is_not_read_is_found(monkeypatch):
    update = qwen3_5.gated_delta_update
    monkeypatch.setattr(
        qwen3_5, "gated_delta_update", lambda *args, **named: update(*args[:7], None, args[8], **named)
    )
    assert place(firstdiff.run("tiny:qwen3_5", "mlx")) == (1, 0, "scan", "state_not_read")


def test_a_norm_without_its_offset_is_found(monkeypatch):
    monkeypatch.setattr(
        gemma3_text.RMSNorm, "__call__", lambda self, x: mx.fast.rms_norm(x, self.weight, self.eps)
    )
    assert place(firstdiff.run("tiny:gemma3", "mlx")) == (0, 0, "mixer_norm", "norm_offset")


def test_pads_in_a_state_are_found(monkeypatch):
    monkeypatch.setattr(cache.ArraysCache, "prepare", lambda self, **_: None)
    assert place(firstdiff.run("tiny:lfm2", "mlx", scenario="pad-right"))[:3] == (0, 0, "conv_state")


def test_a_bug_in_the_prompt_cache_is_found(monkeypatch):
    trim = cache.trim_prompt_cache
    monkeypatch.setattr(cache, "trim_prompt_cache", lambda caches, count: trim(caches, count + 1))
    report = firstdiff.run("tiny:llama", "mlx", scenario="generate-same-prompt")
    assert place(report)[:3] == (1, 0, "k_cache")


def test_a_bug_in_the_saved_file_is_found(monkeypatch):
    load = cache.load_prompt_cache
    monkeypatch.setattr(cache, "load_prompt_cache", lambda file: load(file)[::-1])
    assert place(firstdiff.run("tiny:llama", "mlx", scenario="save-restore"))[1:3] == (0, "k_cache")


def test_a_failure_is_blamed_on_its_owner_and_leaves_no_wrapper(monkeypatch):
    def fail(*_):
        raise KeyError("lost")

    originals = (mx.array.__mul__, nn.Linear.__call__, nn.silu, llama.scaled_dot_product_attention)
    with monkeypatch.context() as patch:
        patch.setattr(llama, "swiglu", fail)
        assert firstdiff.run("tiny:llama", "mlx").first.cause == "engine_error"
    monkeypatch.setattr(_stages, "_mlp", fail)
    with pytest.raises(firstdiff.EngineError, match="it may not know mlx-lm"):
        firstdiff.run("tiny:llama", "mlx")
    assert originals == (mx.array.__mul__, nn.Linear.__call__, nn.silu, llama.scaled_dot_product_attention)


def engine_for(model, precision="bf16", **options):
    config = {"sequences": 1, "context": 64, "taps": True, "options": options}
    return MlxEngine(firstdiff.EngineConfig(model=model, precision=precision, **config))


def test_it_declares_its_arithmetic(tmp_path):
    info = engine_for(firstdiff.make_model("tiny:qwen3_5", tmp_path / "qwen"), "f16", **KV).info
    types = {"activations": "f16", "weights": "f16", "accumulate": "f32", "recurrent_state": "f32"}
    assert info.precision == types | {"kv_cache": "affine8:32"}
    assert (info.conventions, info.max_rollback) == ([], 0)
    assert engine_for(firstdiff.make_model("tiny:mamba2", tmp_path / "a")).info.conventions == [
        "mamba-norm-whole"
    ]
    assert engine_for(firstdiff.make_model("tiny:nemotron_h:dense", tmp_path / "b")).info.conventions == []


@pytest.mark.parametrize(
    ("preset", "options", "message"),
    [
        ("tiny:llama", {"bits": "4"}, "has no option bits; it has kv-bits"),
        ("tiny:llama", {"kv-bits": "7"}, "expected 2, 4 or 8"),
        ("tiny:llama", {"kv-group-size": "32"}, "needs kv-bits"),
        ("tiny:llama", {"prefill-step-size": "0"}, "from 1 up"),
        ("tiny:llama", {"kv-bits": "8"}, "mlx-lm refuses it for this model"),  # Its heads are under 64.
        ("tiny:gemma3", KV, "mlx-lm refuses it for this model: NotImplementedError"),
        ("tiny:mamba2", KV, "can quantise none"),
        ("tiny:lfm2:gguf", {}, "takes a Hugging Face or MLX folder"),
        ("tiny:bamba", {}, "cannot load it: ValueError: Model type bamba not supported"),
    ],
)
def test_bad_input_is_refused(preset, options, message):
    with pytest.raises(firstdiff.InputError, match=message):
        firstdiff.run(preset, "mlx", engine_options=options)


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="a GPU has the kernel")
def test_a_missing_kernel_is_no_divergence():
    with pytest.raises(firstdiff.InputError, match="use the precision f32"):
        firstdiff.run("tiny:mixtral", "mlx")


def test_a_checkpoints_own_code_is_not_run_unasked(tmp_path):
    model = changed_model("tiny:llama", tmp_path, model_file="own.py")
    (model / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\nfrom mlx_lm.models.llama import *"
    )
    with pytest.raises(firstdiff.InputError, match="trust-remote-code=yes"):
        engine_for(model)
    assert not (tmp_path / "ran").exists()
    engine_for(model, **{"trust-remote-code": "yes"})
    assert (tmp_path / "ran").exists()


def test_the_command_runs_it_in_a_worker():
    result = command("run", "--model", "tiny:lfm2", "--engine", "mlx", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["verdict"] == "pass"


@pytest.mark.skipif(
    not FULL or "FIRSTDIFF_TRAINED_MODEL" not in os.environ, reason="it needs a trained model"
)
def test_a_trained_model_passes():
    report = firstdiff.run(os.environ["FIRSTDIFF_TRAINED_MODEL"], "mlx", scenario="all")
    print(report.data["worst_passing"])
    assert {each.name for each in report.scenarios if each.verdict not in ("pass", "skipped")} <= {RAISES}
