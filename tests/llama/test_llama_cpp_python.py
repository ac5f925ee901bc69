"""The engine llama-cpp-python, with the plugin. .ci/llama-cpp-python runs these."""

import os
import subprocess
import sys
from pathlib import Path

import llama_cpp
import pytest

import firstdiff
from firstdiff._llama_cpp_reader import BUILT_IN

ENGINE = "llama-cpp-python"
ORACLES = Path(__file__).parents[2] / "fixtures/oracles"
DENSE, HYBRID = ORACLES / "qwen3_gguf", "tiny:lfm2:gguf"
# The second prompt leaves the first after five tokens. The third has nothing in common with them, and the
# fourth goes on from the second, which only the RAM cache still has.
PROMPTS = [[1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4, 5, 9, 9], [8, 8, 8], [1, 2, 3, 4, 5, 9, 9, 4]]


def conversation():
    scenario = firstdiff.Scenario("conversation")
    for prompt in PROMPTS:
        scenario = scenario.generate(prompt, max_tokens=1)
    return scenario


def run(model, scenario=None, **options):
    options = {key.replace("_", "-"): value for key, value in options.items()}
    return firstdiff.run(model, ENGINE, scenario=scenario or conversation(), engine_options=options)


@pytest.mark.parametrize("model", [DENSE, HYBRID, ORACLES / "qwen3_5_q4_k_m"])
@pytest.mark.parametrize("scenario", ["basic", "slot-reuse", "save-restore", "generate-two-checkpoints"])
def test_it_passes_with_every_tensor_tapped(model, scenario):
    report = run(model, scenario)
    report.assert_passed()
    assert report.data["coverage"]["tensors_tapped"] == report.data["coverage"]["tensors"]


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (DENSE, {}, "eval save / rollback eval save / reset eval save / restore eval save"),
        (DENSE, {"ram-cache": "off"}, "eval / rollback eval / reset eval / reset eval"),
        (HYBRID, {}, "eval save / reset eval save / reset eval save / restore eval save"),
    ],
)
def test_it_reports_what_the_class_did(model, options, expected, tmp_path):
    trace = firstdiff.record(
        model, ENGINE, scenario=conversation(), engine_options=options, out=tmp_path / "t.h5"
    )
    done = " ".join(event["op"] for event in trace.events)
    assert done.removesuffix(" generate").replace("generate", "/") == expected
    firstdiff.check(model, tmp_path / "t.h5").assert_passed()


@pytest.mark.parametrize(
    ("model", "scenario", "options"),
    [
        (DENSE, "generate-stop-token", {}),
        (DENSE, "taps-off", {"flash_attn": "on"}),
        ("tiny:qwen3_5_moe:gguf", "basic", {"logits_all": "off", "batch_size": "2"}),
        (HYBRID, "generate-same-prompt", {"plugin": "off"}),
    ],
)
def test_its_options_raise_no_alarm(model, scenario, options):
    run(model, scenario, **options).assert_passed()


def test_a_rejected_draft_is_dropped_from_a_cache_but_not_from_a_recurrent_state():
    # Whichever token comes next is in this prompt, so a draft follows it.
    scenario = firstdiff.Scenario("drafts").generate(list(range(256)), max_tokens=4)
    run(DENSE, scenario, prompt_lookup="3").assert_passed()
    first = run(HYBRID, scenario, prompt_lookup="3").first
    assert (first.step, first.layer, first.stage, first.cause) == (0, 0, "conv_state", "state_not_written")


def test_a_quantised_file_raises_no_alarm_without_the_plugin():
    report = run(ORACLES / "qwen3_5_q4_k_m", "basic", plugin="off")
    assert report.first is None
    assert report.data["engine"]["precision"]["matmul_input"] == "int8:256"


def test_the_models_own_end_of_text_is_no_stop_token(monkeypatch):
    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_vocab_is_eog", lambda *_: True)
    monkeypatch.setattr(llama_cpp, "llama_vocab_is_eog", lambda *_: True)
    run(DENSE, firstdiff.Scenario("long").generate([1, 2, 3], max_tokens=3)).assert_passed()


@pytest.mark.parametrize("plugin", [{}, {"plugin": "off"}])
def test_a_prefix_that_is_matched_one_token_too_far_is_found(monkeypatch, plugin):
    generate = llama_cpp.Llama.generate

    def overshoot(self, tokens, **named):
        same = self.longest_token_prefix(self._input_ids.tolist(), tokens)
        if 0 < same < min(self.n_tokens, len(tokens)):
            self.input_ids[same] = tokens[same]
        return generate(self, tokens, **named)

    monkeypatch.setattr(llama_cpp.Llama, "generate", overshoot)
    first = run(DENSE, **plugin).first
    assert (first.step, first.cause) == (1, "wrong_tokens")
    assert "token 6 at position 5" in first.message


def test_a_hybrid_whose_memory_keeps_the_dropped_tokens_is_found(monkeypatch):
    context = llama_cpp._internals.LlamaContext
    remove = context.kv_cache_seq_rm
    monkeypatch.setattr(context, "kv_cache_seq_rm", lambda *arguments: remove(*arguments) or True)
    first = run(HYBRID).first
    assert (first.step, first.layer, first.stage, first.cause) == (1, 0, "conv_state", "state_not_written")


def test_a_cache_hit_that_loads_no_memory_is_found(monkeypatch):
    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_state_set_data", lambda context, data, size: size)
    first = run(HYBRID).first
    assert (first.step, first.layer, first.stage, first.cause) == (3, 0, "conv_state", "state_not_written")


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        ("tiny:llama", {}, "takes a GGUF file"),
        (DENSE, {"cache": "on"}, "no option 'cache'; it takes ram-cache"),
        (DENSE, {"ram_cache": "yes"}, "not on or off"),
        (DENSE, {"threads": "0"}, "not a number from 1 to 512"),
        (DENSE, {"plugin": "absent.so"}, "absent.so: not a llama.cpp plugin"),
        (DENSE, {"plugin": "off", "gpu_layers": "1"}, "needs the llama.cpp plugin"),
    ],
)
def test_bad_input_is_refused(model, options, reason):
    with pytest.raises(firstdiff.InputError, match=reason):
        run(model, **options)


def test_a_plugin_for_another_llama_cpp_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(llama_cpp.llama_cpp._lib, "_name", str(tmp_path / "lib/libllama.so"))
    with pytest.raises(firstdiff.InputError, match=f"not llama-cpp-python's; .*FIRSTDIFF_LLAMA={tmp_path}"):
        run(DENSE, plugin=os.environ.get("FIRSTDIFF_LLAMA_PLUGIN", str(BUILT_IN)))


def test_the_command_knows_it():
    words = ["run", "--engine", ENGINE, "--model", HYBRID, "--scenario", "generate-shorter-prompt"]
    done = subprocess.run([sys.executable, "-m", "firstdiff", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"llama-cpp-python {llama_cpp.__version__}" in done.stdout
