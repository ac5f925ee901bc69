import json
import tempfile

import numpy as np
import pytest
from numpy_engine import Raising
from support import FIXTURES, place

import firstdiff
from firstdiff import InputError, Scenario, Waiver

MODEL = "tiny:qwen2"
FAULT = "dropped-mlp-residual:1"


def test_a_clean_run_passes_and_keeps_its_files(tmp_path):
    report = firstdiff.run("tiny:qwen3_5", "cuda-sim", tokens=np.arange(5), decode=1, out=tmp_path)
    report.assert_passed()
    assert (report.verdict, report.first, bool(report)) == ("pass", None, True)
    assert report.compared == report.scenarios[0].compared > 0
    assert report.impact.max_kl < 0.1
    assert report.data == json.loads((tmp_path / "report.json").read_text())
    assert firstdiff.Trace(tmp_path / "reference.h5")["logits", 0].dtype == np.float64


def test_a_fault_is_placed_and_the_assertion_is_the_diagnosis():
    report = firstdiff.run(MODEL, "cuda-sim", fault=FAULT)
    assert place(report) == (2, 1, "output", "term_dropped")
    assert not report
    assert repr(report) == "<Report diverged: basic, step 2, layers.1.output: term_dropped>"
    with pytest.raises(AssertionError, match=r"^DIVERGED  step 2 .*layer 1 .*output\n  cause   term_dropped"):
        report.assert_passed()


def test_waivers_are_taken_as_objects_and_as_a_file(tmp_path):
    file = tmp_path / "waivers.json"
    file.write_text(json.dumps({"waivers": [{"layer": 0, "reason": "another layer"}]}))
    assert not firstdiff.run(MODEL, "cuda-sim", fault=FAULT, waivers=file)
    waivers = [Waiver(layer=1, cause="term_dropped", reason="planted")]
    report = firstdiff.run(MODEL, "cuda-sim", fault=FAULT, waivers=waivers)
    report.assert_passed()
    assert "planted" in str(report)
    bounded = Waiver(layer=1, cause="term_dropped", max_error=0.01, reason="planted")
    assert not firstdiff.run(MODEL, "cuda-sim", fault=FAULT, waivers=[bounded])


def test_a_recorded_trace_is_read_as_h5py_reads_it_and_can_be_checked(tmp_path):
    h5py = pytest.importorskip("h5py")
    model = firstdiff.make_model(MODEL, tmp_path / "model", seed=3)
    scenario = Scenario().eval([5, 9, 2]).eval([7], seq=1)
    for precision, dtype in [("f32", np.float32), ("f16", np.float16), ("bf16", np.float32)]:
        path = tmp_path / f"{precision}.h5"
        trace = firstdiff.record(model, "cuda-sim", scenario=scenario, precision=precision, out=path)
        assert trace.events[1] == {"op": "eval", "seq": 1, "tokens": [7], "step": 1}
        assert trace["layers.0.k_cache", 1].shape == (3, 2, 32)
        assert trace["layers.0.k_cache", 1, 1].shape == (1, 2, 32)
        assert trace["embed", 0].dtype == dtype
        with h5py.File(path) as file:
            found = []
            file.visit(found.append)
            values = next(file[name] for name in found if name.endswith("embed/values"))
            np.testing.assert_array_equal(trace["embed", 0], values.astype("f4")[:3])
        assert firstdiff.check(model, path)
    assert ("embed", 1) not in trace
    assert ("embed", 1, 1) in set(trace.keys())
    with pytest.raises(KeyError):
        trace["embed", 1]
    with pytest.raises(TypeError, match=r"\[name, event\]"):
        trace["embed"]


def test_check_takes_a_dump_folder():
    report = firstdiff.check(FIXTURES / "dumps/model", FIXTURES / "dumps/kv_wrong_offset")
    assert place(report) == (2, 3, "k_cache", "cache_offset")


def test_a_scenario_built_in_code_has_every_operation(tmp_path):
    scenario = Scenario("mine").eval([1, 2, 3]).save(0).fork(0, seq=1).eval_batch({0: [4], 1: [5, 6]})
    scenario.rollback(1, seq=1).restore(0).reset(seq=1).generate([1, 2], 2, stop=[9])
    report = firstdiff.run(MODEL, "cuda-sim", scenario=scenario)
    report.assert_passed()
    assert (report.scenarios[0].name, report.data["scenarios"][0]["steps"]) == ("mine", 8)
    scenario.write(tmp_path / "mine.json")
    again = firstdiff.run(MODEL, "cuda-sim", scenario=tmp_path / "mine.json")
    assert {**again.data, "command": None} == {**report.data, "command": None}


def test_values_reach_the_harness_as_they_are_and_through_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    report = firstdiff.run(MODEL, "cuda-sim", tokens=np.array([[5, 9]]), decode=np.int64(1), seed=None)
    assert report.data["timeline"][0]["tokens"] == [5, 9]
    waivers = [Waiver(layer=1, cause="term_dropped", reason="planted")]
    assert firstdiff.run(MODEL, "cuda-sim", fault=FAULT, scenario=Scenario().eval([1]), waivers=waivers)


def test_shrink_gives_a_smaller_scenario_that_fails_alike():
    small = firstdiff.shrink(MODEL, "cuda-sim", fault=FAULT)
    assert len(small.steps) == 1
    assert place(firstdiff.run(MODEL, "cuda-sim", fault=FAULT, scenario=small))[1:] == (
        1,
        "output",
        "term_dropped",
    )
    assert firstdiff.shrink(MODEL, "cuda-sim", scenario="prompt-1") is None


def test_record_raises_if_the_engine_fails(tmp_path):
    with pytest.raises(firstdiff.EngineError, match="step 2: engine_error") as raised:
        firstdiff.record(MODEL, Raising, out=tmp_path / "trace.h5")
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert firstdiff.check(MODEL, tmp_path / "trace.h5").first.cause == "engine_error"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "tiny:qwen"}, "did you mean"),
        ({"model": "--help"}, "no such folder"),
        ({"model": ""}, "model is empty"),
        ({"model": "a\0b"}, "NUL"),
        ({"model": "\udcff"}, "no such folder"),
        ({"engine": "cuda-sym"}, "did you mean 'cuda-sim'"),
        ({"engine": "nowhere:Engine"}, "No module named 'nowhere'"),
        ({"engine": "json:Engine"}, "has no attribute 'Engine'"),
        ({"precision": "f8"}, "expected bf16"),
        ({"tokens": []}, "no tokens"),
        ({"tokens": [256]}, "outside the vocabulary"),
        ({"tokens": [2**40]}, "token 1099511627776 of --tokens is outside"),
        ({"tokens": [1.5]}, "'1.5' is not a token number"),
        ({"decode": 2.5}, "--decode: 2.5 is not a whole number"),
        ({"decode": -1}, "--decode must be from 0"),
        ({"seed": -1}, "must not be negative"),
        ({"max_kl": "small"}, "--max-kl: 'small' is not a number"),
        ({"layers": []}, "the list is empty"),
        ({"engine_options": {"": "x"}}, "expected KEY=VALUE"),
        ({"scenario": Scenario("basic").eval([1]), "tokens": [1]}, "only to the scenario basic"),
        ({"timeout": 0}, "more than 0"),
        ({"conventions": ["l2-norm-flor"]}, "did you mean"),
        ({"waivers": [Waiver(reason="all")]}, "needs a layer"),
        ({"scenario": Scenario("mine").eval([1]).rollback(2)}, "^mine.json: step 1: cannot roll back 2"),
    ],
)
def test_bad_input_is_an_input_error(options, message):
    with pytest.raises(InputError, match=message):
        firstdiff.run(**{"model": MODEL, "engine": "cuda-sim", **options})


def test_a_file_that_is_no_trace_is_an_input_error(tmp_path):
    for path in (__file__, tmp_path / "absent.h5"):
        with pytest.raises(InputError):
            firstdiff.Trace(path)
