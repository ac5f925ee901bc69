"""vLLM as an engine. .ci/vllm runs these, in an environment of their own."""

import functools
import importlib.util
import os
import shutil
import socket
from types import SimpleNamespace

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
from firstdiff.vllm._caches import _keys_and_values
from firstdiff.vllm._loading import import_vllm

# vLLM picks its kernels by these. Every x86 machine then tests the same ones, those for AVX2.
for feature in ("avx512", "avx512_bf16", "amx_tile"):
    setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)

# Runs the second model runner, which GPUs use, with its Triton kernels in Triton's interpreter.
TRITON = "FIRSTDIFF_VLLM_TRITON" in os.environ
SMALL = {"kv_cache_memory_bytes": str(1 << 25)}
# Each avoids a fault of vLLM that docs/vllm.md describes, and that a test below shows.
AVOIDING = {
    "granitemoehybrid": {"mamba_ssm_cache_dtype": "float32", "max_num_batched_tokens": "64"},
    "lfm2": {"custom_ops": "-rotary_embedding"},
}
SAMPLE = [
    "basic",
    "split-prefill",
    "slot-reuse",
    "ragged-batch",
    "generate-stop-token",
    "generate-long-prefix",
    "taps-off",
]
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
    with pytest.MonkeyPatch.context() as patch:
        if TRITON:  # vLLM's CPU build leaves Triton alone unless that has a back end by this name.
            os.environ.update(TRITON_INTERPRET="1", VLLM_USE_V2_MODEL_RUNNER="1")
            idle = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False))
            patch.setitem(importlib.import_module("triton.backends").backends, "cpu", idle)
        import_vllm()
        assert importlib.import_module("vllm.triton_utils").HAS_TRITON == TRITON
    with pytest.MonkeyPatch.context() as patch:
        # vLLM would import itself again in another process, to inspect each architecture.
        patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function())
        yield
    unload()


def run(folder, scenario="basic", precision="bf16", **options):
    return firstdiff.run(
        folder, "vllm", scenario=scenario, precision=precision, engine_options=SMALL | options
    )


def stages(report):
    return {(tensor.layer, tensor.stage) for tensor in report.tensors}


@pytest.mark.parametrize("name", ["gemma3", "granitemoehybrid", "lfm2", "qwen3_5", "llama"])
def test_a_clean_vllm_passes_with_every_stage(model, name):
    options = AVOIDING.get(name, {})
    for scenario in [*(["all"] if FULL else SAMPLE), shared_prefixes()]:
        run(model(name), scenario, **options).assert_passed()
    assert stages(run(model(name), **options)) == stages(firstdiff.run(model(name), "reference"))


def test_prompts_are_chunked_and_hit_the_prefix_cache(model, tmp_path):
    scenario = firstdiff.Scenario().generate(PROMPT, 1).generate(PROMPT[:133], 1)
    trace = firstdiff.record(
        model("llama"), "vllm", scenario=scenario, engine_options=SMALL, out=tmp_path / "t.h5"
    )
    assert [len(op["tokens"]) for op in trace.events if op["op"] == "eval"] == [90, 50, 5]
    assert [op["count"] for op in trace.events if op["op"] == "rollback"] == [12]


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


@pytest.mark.skipif(not TRITON, reason="FIRSTDIFF_VLLM_TRITON is not set")
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_the_layout_of_a_gpu_is_read_as_its_kernel_writes_it(monkeypatch, axes):
    """Each of the scheduler's blocks of 32 is two of the kernel's."""
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    cache = torch.zeros([(8, 2, 16, 64)[axis] for axis in axes], dtype=torch.float16).permute(axes)
    blocks, (keys, values), one = [3, 1], torch.randn(2, 40, 2, 32).half(), torch.ones(1)
    slots = torch.tensor([blocks[position // 32] * 32 + position % 32 for position in range(40)])
    settings = {"attn_type": "decoder", "head_size": 32, "kv_cache_dtype": "auto"}
    writer = SimpleNamespace(_is_per_token_head_quant=False, **settings)
    layer = SimpleNamespace(
        _k_scale=one, _v_scale=one, kv_cache=cache, get_attn_backend=TritonAttentionBackend
    )
    TritonAttentionImpl.do_kv_cache_update(writer, layer, keys, values, cache, slots)
    read = _keys_and_values(layer, blocks, 32, 40)
    assert torch.equal(read["k_cache"], keys)
    assert torch.equal(read["v_cache"], values)


def test_vllm_is_kept_off_the_network(model, monkeypatch):
    from vllm.usage import usage_lib
    from vllm.utils.network_utils import get_ip

    unload()
    for name in ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "VLLM_HOST_IP"):
        monkeypatch.delenv(name)
    monkeypatch.setattr(usage_lib, "_USAGE_STATS_ENABLED", True)  # as after a vLLM of the user's own
    # Should the engine fail in this, nothing is sent even so.
    monkeypatch.setattr(usage_lib.UsageMessage, "report_usage", lambda *_, **__: pytest.fail("it reports"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connects"))
    run(model("llama")).assert_passed()
    assert (usage_lib.is_usage_stats_enabled(), get_ip()) == (False, "127.0.0.1")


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
    report = run(model("granitemoehybrid"), "generate-long-prefix", **AVOIDING["granitemoehybrid"])
    assert place(report) == (0, 0, "conv", "state_not_read")


def test_a_hit_within_a_block_is_judged(model, monkeypatch):
    """This model's blocks are longer than the prompts, so only finer hits reach its cached states."""
    scenario = firstdiff.Scenario().generate(PROMPT[:70], 2).generate([*PROMPT[:66], 1, 2], 2)
    run(model("qwen3_5"), scenario, prefix_match_unit="32").assert_passed()
    # A longer hit reaches the end of a block's memory, which vLLM does not copy.
    report = run(model("qwen3_5"), "generate-long-prefix", prefix_match_unit="32")
    assert place(report) == (1, 1, "v_cache", "state_not_written")
    monkeypatch.setattr("vllm.v1.worker.gpu_model_runner.copy_kv_cache_blocks_inplace", lambda *_: None)
    assert place(run(model("qwen3_5"), scenario, prefix_match_unit="32"))[:3] == (1, 0, "conv_state")


def test_the_faults_of_vllm_are_found(model):
    assert place(run(model("lfm2"))) == (0, 2, "q_rope", "rope_position")
    assert place(run(model("granitemoehybrid")))[1:3] == (0, "recurrent_state")
    crash = run(model("granitemoehybrid"), "prompt-129").first
    assert (crash.cause, "IndexError" in crash.message) == ("engine_error", True)


@pytest.mark.parametrize("name", ["gemma3", "qwen3", "llama"] if FULL else ["gemma3"])
def test_a_model_that_vllm_takes_from_transformers_has_every_stage(model, name):
    """Later releases run Llama so by default."""
    run(model(name), "ragged-batch", model_impl="transformers").assert_passed()
    report = run(model(name), model_impl="transformers")
    report.assert_passed()
    assert stages(report) == stages(firstdiff.run(model(name), "reference"))


def test_a_cache_that_is_too_small_is_no_verdict(model):
    scenario = firstdiff.Scenario().eval(PROMPT * 3).eval(PROMPT * 3, seq=1)
    with pytest.raises(firstdiff.EngineError, match="kv_cache_memory_bytes"):
        run(model("llama"), scenario, kv_cache_memory_bytes=str(20 << 15))


def test_a_model_that_has_changed_is_loaded_again(tmp_path):
    for seed in (0, 1):
        shutil.rmtree(tmp_path)
        run(firstdiff.make_model("tiny:llama", tmp_path, seed=seed), precision="f32").assert_passed()


def test_an_llm_of_ones_own(model):
    import vllm

    unload()
    llm = vllm.LLM(
        str(model("llama")), dtype="half", enforce_eager=True, max_model_len=64, kv_cache_memory_bytes=1 << 25
    )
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
