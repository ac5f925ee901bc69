import json

import pytest
from numpy_engine import Generating, Stateful

import firstdiff
from firstdiff import EngineInfo, InputError, Padding, Scenario

MODEL = "tiny:qwen2"


class KeepsPads(Stateful):
    """Evaluates its left pads like any token, and hides their rows."""

    def eval_padded(self, tokens, taps, padding):
        for seq, piece in tokens.items():
            if pads := padding.width - len(piece):
                self.eval(seq, [0] * pads, lambda *_: None)
            self.eval(seq, piece, taps[seq])

    states = None


def test_padding_reaches_the_engine_and_the_trace(tmp_path):
    seen = []

    class Listening(Stateful):
        def __init__(self, config):
            super().__init__(config)
            seen.append(config.context)

        def eval_padded(self, tokens, taps, padding):
            seen.append((tokens, padding))
            super().eval_padded(tokens, taps, padding)

    scenario = Scenario().eval([5, 9], pad="left", width=6).eval_batch({0: [1], 1: [2, 3, 4]}, pad="right")
    trace = firstdiff.record(MODEL, Listening, scenario=scenario, out=tmp_path / "t.h5")
    assert seen[0] >= 6 + 3  # there is room for the pads
    assert seen[1:] == [({0: [5, 9]}, Padding("left", 6)), ({0: [1], 1: [2, 3, 4]}, Padding("right", 3))]
    assert [(event["pad"], event["width"]) for event in trace.events] == [("left", 6), ("right", 3)]
    firstdiff.check(MODEL, tmp_path / "t.h5").assert_passed()


def test_padding_crosses_the_worker_and_the_c_abi(tmp_path):
    firstdiff.record(MODEL, "reference", scenario="pad-right", out=tmp_path / "t.h5")
    assert firstdiff.Trace(tmp_path / "t.h5").events[0]["pad"] == "right"


def test_pads_that_count_are_found_and_shrunk():
    report = firstdiff.run(MODEL, KeepsPads, scenario="pad-left")
    assert (report.first.step, report.first.layer) == (0, 0)
    assert "after 5 pads" in str(report)
    (step,) = firstdiff.shrink(MODEL, KeepsPads, scenario="pad-left").steps
    assert step["pad"] == "left"
    assert len(step["tokens"]) < step["width"] < 11, json.dumps(step)


def test_a_side_that_the_engine_lacks_is_skipped():
    left = type("Left", (Stateful,), {"info": EngineInfo(pad_sides=["left"])})
    firstdiff.run(MODEL, left, scenario="pad-left-alone").assert_passed()
    (skipped,) = firstdiff.run(MODEL, left, scenario="pad-right").scenarios
    assert skipped.reason == "the engine does not support padding on the right"
    with pytest.raises(InputError, match="pad_sides must list"):
        firstdiff.run(MODEL, type("Odd", (Stateful,), {"info": EngineInfo(pad_sides="left")}))


def test_requiring_all_scenarios_does_not_require_padding():
    packing = type("Packing", (Generating,), {"eval_padded": None})
    report = firstdiff.run(MODEL, packing, scenario="all", decode=1, require_all=True, precision="f32")
    report.assert_passed()
    assert {s.name for s in report.scenarios if s.verdict == "skipped"} == {
        name for name in firstdiff.scenarios() if name.startswith("pad-")
    }
    assert firstdiff.run(MODEL, packing, scenario="pad-left", require_all=True).verdict == "inconclusive"


def test_a_prompt_is_an_earlier_prompt_plus_its_output(tmp_path):
    class Contrary(Generating):
        """Its output is not the reference's."""

        def generate(self, request):
            return [len(request.prompt), 99]

    trace = firstdiff.record(MODEL, Contrary, scenario="generate-own-output", out=tmp_path / "t.h5")
    first, second, third, fourth = (event for event in trace.events if event["op"] == "generate")
    assert second["prompt"] == first["prompt"] + first["generated"]
    assert third["prompt"] == second["prompt"] + second["generated"][:-1]
    assert fourth["prompt"][:-3] == third["prompt"] + third["generated"]
