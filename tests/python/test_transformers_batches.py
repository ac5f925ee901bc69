import pytest
from support import place

import firstdiff
from firstdiff import Scenario

pytest.importorskip("torch", reason="torch is not installed")
pytest.importorskip("transformers", reason="transformers is not installed")

from transformers.models.qwen3_5 import modeling_qwen3_5

from firstdiff.transformers import TransformersEngine

PADDED = [name for name in firstdiff.scenarios() if name.startswith("pad-")]


@pytest.mark.parametrize("scenario", [*PADDED, "ragged-batch"])
def test_full_attention_takes_pads_anywhere(scenario):
    firstdiff.run("tiny:llama", "transformers", scenario=scenario).assert_passed()


@pytest.mark.parametrize("scenario", ["pad-left", "ragged-batch"])
@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "gemma3", "deepseek_v3", "mamba2"])
def test_other_caches_take_pads_in_front_of_a_prompt(family, scenario):
    firstdiff.run(f"tiny:{family}", "transformers", scenario=scenario).assert_passed()


@pytest.mark.parametrize(
    ("family", "scenario", "expected"),
    [
        ("granitemoehybrid", "pad-right", (0, 0, "conv_state")),
        ("qwen3_5", "pad-left-second", (1, 0, "conv")),
        ("mistral", "pad-right", (0, 0, "k_cache")),
        ("llama4", "pad-left", (0, 3, "attn")),
    ],
)
def test_a_documented_fault_with_pads_is_found(family, scenario, expected):
    assert place(firstdiff.run(f"tiny:{family}", "transformers", scenario=scenario))[:3] == expected


def test_the_model_is_given_one_rectangle_with_its_mask_and_positions():
    calls = []

    def make(config):
        engine = TransformersEngine(config)
        engine.model.register_forward_pre_hook(lambda _m, _a, named: calls.append(named), with_kwargs=True)
        return engine

    scenario = Scenario().eval_batch({0: [5], 1: [6, 7]}, pad="right", width=3).eval_batch({0: [8], 1: [9]})
    firstdiff.run("tiny:llama", make, scenario=scenario).assert_passed()
    keys = ("input_ids", "attention_mask", "position_ids")
    assert [[call[key].tolist() for key in keys] for call in calls] == [
        [[[5, 0, 0], [6, 7, 0]], [[1, 0, 0], [1, 1, 0]], [[0, 0, 0], [0, 1, 0]]],
        [[[8], [9]], [[1, 0, 0, 1], [1, 1, 0, 1]], [[1], [2]]],
    ]


def test_a_cache_with_pads_is_copied_and_rolled_back():
    scenario = Scenario().eval_batch({0: [5, 3], 1: [6, 7, 8, 9]}, pad="right").eval([4]).fork(0, seq=2)
    scenario.rollback(2).eval_batch({0: [1, 2], 2: [3], 3: [7]}).rollback(3).eval([9]).reset(seq=1)
    firstdiff.run("tiny:llama", "transformers", scenario=scenario).assert_passed()


def test_pads_that_are_not_masked_are_found(monkeypatch):
    monkeypatch.setattr(modeling_qwen3_5, "apply_mask_to_padding_states", lambda x, _mask: x)
    assert place(firstdiff.run("tiny:qwen3_5", "transformers", scenario="pad-left"))[:3] == (0, 0, "conv")


@pytest.mark.parametrize("options", [{"padding": "no"}, {"names": "modules"}])
def test_an_option_turns_the_padded_scenarios_off(options):
    report = firstdiff.run("tiny:qwen2", "transformers", scenario="pad-left", engine_options=options)
    assert report.scenarios[0].verdict == "skipped"
