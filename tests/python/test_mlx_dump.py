"""python -m firstdiff.mlx, which writes a dump folder without native code."""

import json
import subprocess
import sys

import pytest
from support import HERE, place

import firstdiff

pytest.importorskip("mlx_lm", reason="mlx-lm is not installed")

from mlx_lm.models import cache, llama

from firstdiff.mlx.__main__ import main

EVAL = {"op": "eval", "tokens": [5, 9]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return firstdiff.make_model("tiny:llama", tmp_path_factory.mktemp("llama"))


def record(model, folder, *words):
    return main([str(word) for word in ("--model", model, "--out", folder / "dump", *words)])


def test_the_sources_alone_write_a_dump_without_torch(model, tmp_path):
    scenario = firstdiff.Scenario().eval([5, 9, 2]).fork(0, seq=1).save(0).eval_batch({0: [7], 1: [8, 3, 4]})
    scenario.rollback(2, seq=1).restore(0).reset(seq=1).eval([6])
    scenario.steps.append({"op": "eval", "seq": 1, "tokens": [1, 2], "pad": "right", "width": 4})
    scenario.write(tmp_path / "steps.json")
    start = "import runpy, sys; sys.modules['torch'] = None; "
    start += "runpy.run_module('firstdiff.mlx', run_name='__main__')"
    words = ["--model", model, "--scenario", tmp_path / "steps.json", "--out", tmp_path / "dump"]
    sources = HERE.parent.parent / "python"
    assert not list(sources.glob("firstdiff/*.so"))
    result = subprocess.run(
        [sys.executable, "-c", start, *words], cwd=sources, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"To judge it: firstdiff check --model {model} {tmp_path / 'dump'}\n"
    report = firstdiff.check(model, tmp_path / "dump")
    report.assert_passed()
    assert report.compared == firstdiff.run(model, "mlx", scenario=scenario).compared


def test_a_dump_holds_what_generate_did(model, tmp_path, monkeypatch):
    firstdiff.Scenario().generate([5, 9, 2], 2).generate([5, 9, 4], 2).write(tmp_path / "steps.json")
    assert record(model, tmp_path, "--scenario", tmp_path / "steps.json") == 0
    firstdiff.check(model, tmp_path / "dump").assert_passed()
    monkeypatch.setattr(cache.KVCache, "trim", lambda self, count: setattr(self, "offset", 1))
    assert record(model, tmp_path, "--scenario", tmp_path / "steps.json") == 0
    assert place(firstdiff.check(model, tmp_path / "dump"))[:3] == (1, 0, "k_cache")


def test_a_prompt_may_follow_the_last_output(model, tmp_path):
    first = {"op": "generate", "prompt": [5, 9], "max_tokens": 2}
    steps = [first, first | {"prompt": [0, 0, 0, 0, 3], "follows": True}]
    (tmp_path / "steps.json").write_text(json.dumps({"steps": steps}))
    assert record(model, tmp_path, "--scenario", tmp_path / "steps.json") == 0
    steps = json.loads((tmp_path / "dump/manifest.json").read_text())["steps"]
    first, second = (step for step in steps if step["op"] == "generate")
    assert second["prompt"] == [5, 9, *first["generated"], 3]
    firstdiff.check(model, tmp_path / "dump").assert_passed()


def test_tokens_become_a_prompt_and_decode_steps(model, tmp_path):
    options = ["--engine-option", "kv-bits=4", "--engine-option", "kv-group-size=32", "--precision", "f16"]
    assert record(model, tmp_path, "--tokens", "5,9, 2 7", "--decode-last", 2, *options) == 0
    manifest = json.loads((tmp_path / "dump/manifest.json").read_text())
    assert [step["tokens"] for step in manifest["steps"]] == [[5, 9], [2], [7]]
    assert (manifest["precision"]["activations"], manifest["precision"]["kv_cache"]) == ("f16", "affine4:32")
    firstdiff.check(model, tmp_path / "dump").assert_passed()


def test_a_failure_of_the_engine_keeps_the_steps_before_it(model, tmp_path, monkeypatch, capsys):
    swiglu = llama.swiglu
    monkeypatch.setattr(llama, "swiglu", lambda gate, x: swiglu(gate, x) if x.shape[1] > 1 else 1 / 0)
    assert record(model, tmp_path, "--tokens", "5,9,2", "--decode-last", 1) == 1
    assert "mlx-lm failed in step 1: ZeroDivisionError" in capsys.readouterr().err
    report = firstdiff.check(model, tmp_path / "dump")
    assert report.verdict == "inconclusive"
    assert report.compared > 0


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("{,}", "not plain JSON"),
        ({"steps": []}, "at least one"),
        ({"steps": [EVAL], "repeat": "bitwise"}, "second run"),
        ({"steps": [7]}, 'step 0: "op" must be one of'),
        ({"steps": [EVAL | {"token": 1}]}, 'unknown key "token"'),
        ({"steps": [EVAL | {"tokens": [256]}]}, "a token must be a whole number from 0 to 255, not 256"),
        ({"steps": [EVAL | {"pad": "left"}]}, "needs pad_left"),
        ({"steps": [EVAL | {"pad": "right", "width": 1}]}, "width must be a whole number from 2"),
        ({"steps": [{"op": "eval", "batch": [{"tokens": [1]}] * 2}]}, "in the batch twice"),
        (
            {"steps": [EVAL, {"op": "rollback", "count": 3}]},
            "step 1: count must be a whole number from 1 to 2",
        ),
        ({"steps": [EVAL, {"op": "restore", "snapshot": 3}]}, "never saved"),
        ({"steps": [EVAL, {"op": "fork", "from": 3}]}, "cannot be forked"),
    ],
)
def test_a_bad_scenario_gets_one_line_and_no_folder(model, tmp_path, capsys, scenario, message):
    (tmp_path / "steps.json").write_text(scenario if isinstance(scenario, str) else json.dumps(scenario))
    assert record(model, tmp_path, "--scenario", tmp_path / "steps.json") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "dump").exists()
