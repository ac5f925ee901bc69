"""vLLM as an engine. .ci/vllm runs these, in an environment of their own."""

import functools
import importlib.util
import os
import socket

import pytest
from support import FULL, place

import firstdiff

if not importlib.util.find_spec("vllm"):
    pytest.skip("vLLM is not installed; .ci/vllm runs these", allow_module_level=True)
if [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.skip("vLLM runs only where there is no network; use .ci/vllm", allow_module_level=True)

import torch
import vllm_models

from firstdiff.vllm import VllmEngine, unload
from firstdiff.vllm._loading import import_vllm

# vLLM picks its kernels by these. Every x86 machine then tests the same ones, those for AVX2.
for feature in ("avx512", "avx512_bf16", "amx_tile"):
    setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)

SMALL = {"kv_cache_memory_bytes": str(1 << 25)}
# Each avoids a fault of vLLM that docs/vllm.md describes, and that a test below shows.
AVOIDING = {"granitemoehybrid": {"mamba_ssm_cache_dtype": "float32"}, "lfm2": {"custom_ops": "-rotary_embedding"}}
SAMPLE = ["basic", "split-prefill", "slot-reuse", "ragged-batch", "generate-stop-token", "taps-off"]
PROMPT = [(7 * i * i + 3 * i) % 251 for i in range(140)]


def shared_prefixes():
    """Prompts that hit whole earlier ones, parts of them, and blocks that two of them have computed."""
    scenario = firstdiff.Scenario("shared-prefixes")
    for prompt in (PROMPT, [*PROMPT[:133], 1, 2, 3], [*PROMPT[:70], 9, 8, 7], PROMPT[:65], PROMPT[:100]):
        scenario.generate(prompt, 2)
    return scenario.eval([4, 5])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: vllm_models.make(f"tiny:{name}", tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module", autouse=True)
def started():
    import_vllm()
    with pytest.MonkeyPatch.context() as patch:
        # vLLM would import itself again in another process, to inspect each architecture.
        patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function())
        yield
    unload()


def run(folder, scenario="basic", precision="bf16", **options):
    return firstdiff.run(folder, "vllm", scenario=scenario, precision=precision, engine_options=SMALL | options)



@pytest.mark.parametrize("name", ["gemma3", "granitemoehybrid", "lfm2", "qwen3_5", "llama"])
def test_a_clean_vllm_passes_with_every_stage(model, name):
    options = AVOIDING.get(name, {})
    for scenario in ["all" if FULL else SAMPLE[0], *SAMPLE[1:], shared_prefixes()]:
        run(model(name), scenario, **options).assert_passed()
    seen = {(tensor.layer, tensor.stage) for tensor in run(model(name), **options).tensors}
    every = firstdiff.run(model(name), "reference").tensors
    assert seen == {(tensor.layer, tensor.stage) for tensor in every}


def test_prompts_are_chunked_and_hit_the_prefix_cache(model, tmp_path):
    scenario = firstdiff.Scenario().generate(PROMPT, 1).generate(PROMPT[:133], 1)
    trace = firstdiff.record(model("llama"), "vllm", scenario=scenario, engine_options=SMALL, out=tmp_path / "t.h5")
    done = [event["did"] for event in trace.events]
    assert [len(op["tokens"]) for op in done if op["op"] == "eval"] == [90, 50, 5]
    assert [op["count"] for op in done if op["op"] == "rollback"] == [12]


def test_a_cache_write_to_the_wrong_slot_is_found(model, monkeypatch):
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

    write = CPUAttentionBackendImpl.do_kv_cache_update

    def one_too_early(self, layer, key, value, cache, slots):
        is_wrong = ".2." in layer.layer_name and len(slots) == 1
        write(self, layer, key, value, cache, slots - int(is_wrong))

    monkeypatch.setattr(CPUAttentionBackendImpl, "do_kv_cache_update", one_too_early)
    assert place(run(model("llama")))[:3] == (2, 2, "k_cache")


def test_a_hit_on_another_prompt_is_found(model, monkeypatch):
    from vllm.v1.core import kv_cache_utils

    digest = kv_cache_utils.hash_block_tokens

    def without_the_last_token(function, parent, tokens, *rest):
        return digest(function, parent, tokens[:-1], *rest)

    scenario = firstdiff.Scenario().generate(PROMPT[:40], 1).generate([*PROMPT[:31], 0, 1, 2], 1)
    run(model("llama"), scenario).assert_passed()
    monkeypatch.setattr(kv_cache_utils, "hash_block_tokens", without_the_last_token)
    assert place(run(model("llama"), scenario))[:3] == (1, 0, "k_cache")


def test_an_exception_in_vllm_is_a_divergence_and_one_in_a_tap_is_not(model, monkeypatch):
    from vllm.model_executor.layers.activation import SiluAndMul

    with monkeypatch.context() as patch:
        patch.setattr(SiluAndMul, "forward", lambda *_: 1 / 0)
        assert run(model("llama")).first.cause == "engine_error"
    run(model("llama")).assert_passed()
    monkeypatch.setattr("firstdiff.vllm._caches._LAYOUTS", {"CPU_ATTN/vec": lambda _: 1 / 0})
    with pytest.raises(firstdiff.EngineError, match="says nothing of the engine: ZeroDivisionError"):
        run(model("llama"))


def test_a_cache_of_unknown_layout_is_left_out(model, monkeypatch, capsys):
    monkeypatch.setattr("firstdiff.vllm._caches._LAYOUTS", {})
    report = run(model("llama"))
    report.assert_passed()
    assert "k_cache" not in {tensor.stage for tensor in report.tensors}
    assert "cannot read the states of CPU_ATTN/vec" in capsys.readouterr().err


def test_vllm_is_kept_off_the_network():
    from vllm.usage.usage_lib import is_usage_stats_enabled
    from vllm.utils.network_utils import get_ip

    assert (is_usage_stats_enabled(), get_ip()) == (False, "127.0.0.1")


def test_a_chunk_that_starts_from_no_state_is_found(model, monkeypatch):
    from vllm import _custom_ops

    scan = _custom_ops.chunk_gated_delta_rule_cpu

    def forget(*, initial_state, initial_state_indices, **rest):
        initial_state[initial_state_indices] = 0
        return scan(initial_state=initial_state, initial_state_indices=initial_state_indices, **rest)

    monkeypatch.setattr(_custom_ops, "chunk_gated_delta_rule_cpu", forget)
    assert place(run(model("qwen3_5"))) == (1, 0, "scan", "state_not_read")


def test_a_cached_state_that_is_not_copied_is_found(model, monkeypatch):
    monkeypatch.setattr("vllm.v1.worker.mamba_utils.do_mamba_copy_block", lambda *_: None)
    first = run(model("qwen3_5"), shared_prefixes()).first
    assert (first.step, first.layer, first.stage) == (0, 0, "conv")


def test_the_faults_of_vllm_are_found(model):
    assert place(run(model("lfm2")))[:3] == (0, 2, "q_rope")
    assert place(run(model("granitemoehybrid")))[1:3] == (0, "recurrent_state")


def test_a_cache_that_is_too_small_is_no_verdict(model):
    scenario = firstdiff.Scenario().eval(PROMPT * 3).eval(PROMPT * 3, seq=1)
    with pytest.raises(firstdiff.EngineError, match="kv_cache_memory_bytes"):
        run(model("llama"), scenario, kv_cache_memory_bytes=str(20 << 15))


def test_a_model_that_has_changed_is_loaded_again(tmp_path):
    for seed in (0, 1):
        run(firstdiff.make_model("tiny:llama", tmp_path, seed=seed), precision="f32").assert_passed()


def test_an_llm_of_ones_own(model):
    import vllm

    unload()
    llm = vllm.LLM(str(model("llama")), dtype="half", enforce_eager=True, max_model_len=64, kv_cache_memory_bytes=1 << 25)
    try:
        firstdiff.run(model("llama"), lambda config: VllmEngine(config, llm), precision="f16").assert_passed()
        with pytest.raises(firstdiff.InputError, match="needs a max_model_len of"):
            firstdiff.run(model("llama"), lambda config: VllmEngine(config, llm), scenario="prompt-129")
    finally:
        llm.llm_engine.engine_core.shutdown()


@pytest.mark.parametrize(
    ("preset", "options", "message"),
    [
        ("tiny:llama", {"tensor-parallel-size": "2"}, "does not support tensor parallelism"),
        ("tiny:llama", {"kv_cache_dtype": "fp8"}, "does not support a quantised cache"),
        ("tiny:llama", {"block_size": "-1"}, "block_size=-1: expected a whole number"),
        ("tiny:llama", {"blocks": "1"}, "has no option blocks; it has attention_backend"),
        ("tiny:llama", {"attention_backend": "none such"}, "vLLM refuses it"),
        ("tiny:qwen3:fp8-block", {}, "does not support quantised weights"),
        ("tiny:lfm2:gguf", {}, "takes a Hugging Face folder"),
        ("tiny:qwen3_5", {}, "both of size 64 or 128, not 16 and 16"),
        ("tiny:granitemoehybrid", {}, "attention heads of size 32, .* not 16"),
    ],
)
def test_what_it_cannot_run_is_refused(preset, options, message):
    with pytest.raises(firstdiff.InputError, match=message):
        run(preset, **options)


@pytest.mark.skipif("FIRSTDIFF_TRAINED_MODEL" not in os.environ, reason="FIRSTDIFF_TRAINED_MODEL is not set")
def test_a_trained_model_passes():
    run(os.environ["FIRSTDIFF_TRAINED_MODEL"], "all" if FULL else "prompt-3").assert_passed()
