"""The file and line of a tap, the formula and the versions in a report, and how to run its case again."""

import inspect
import json
import platform

import numpy as np
import pytest
from numpy_engine import Minimal
from support import command, place

import firstdiff
from firstdiff.dump import DumpWriter


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getfile(function)}:{first + next(n for n, line in enumerate(lines) if text in line)}"


class DoublesInDecode(Minimal):
    def mlp(self, i, x):
        return super().mlp(i, x) * (2 if len(x) == 1 else 1)


class HasAHelper(DoublesInDecode):
    def eval(self, seq, tokens, tap):
        def helper(name, value):
            __tracebackhide__ = True
            tap(name, value)

        super().eval(seq, tokens, helper)


class HasOwnDecode(DoublesInDecode):
    def eval(self, seq, tokens, tap):
        def in_decode(name, value):
            tap(name, value)

        super().eval(seq, tokens, tap if len(tokens) > 1 else in_decode)


MLP_OUT, BEFORE = (line_of(Minimal.eval, f'.{stage}"') for stage in ("mlp_out", "mixer_residual"))


@pytest.mark.parametrize("engine", [DoublesInDecode, HasAHelper])
def test_a_finding_has_the_lines_between_which_the_bug_lies(engine, tmp_path):
    first = firstdiff.run("tiny:qwen2", engine, out=tmp_path).first
    assert (first.tapped_at, first.last_sound, first.last_sound_at) == (
        MLP_OUT,
        "layers.0.mixer_residual",
        BEFORE,
    )
    assert first.formula == "mlp_out = W_down · mlp_act"
    assert firstdiff.check("tiny:qwen2", tmp_path / "candidate.h5").first == first
    for name in ("report.md", "report.html", "junit.xml"):
        posted = (tmp_path / name).read_text()
        assert ".../" + MLP_OUT.rpartition("/")[2] in posted
        assert MLP_OUT.rpartition("/")[0] not in posted


def test_the_line_is_that_of_the_step_that_diverged():
    report = firstdiff.run("tiny:qwen2", HasOwnDecode)
    assert report.first.tapped_at == line_of(HasOwnDecode.eval, "tap(name, value)")


def test_it_comes_through_a_worker():
    result = command("run", "--model", "tiny:qwen2", "--engine", "test_places:DoublesInDecode")
    assert f"\n  tap     {MLP_OUT}\n" in result.stdout


def test_a_dump_has_it_under_its_own_names_and_is_still_safetensors(tmp_path):
    model = firstdiff.make_model("tiny:qwen2", tmp_path / "model")
    engine = DoublesInDecode(
        firstdiff.EngineConfig(model=model, precision="f32", sequences=1, context=9, taps=True, options={})
    )

    def tap(name, value):
        __tracebackhide__ = True
        dump.tensor(name.replace("mlp_out", "ffn"), value)

    mapping = {"names": {"layers.{layer}.ffn": "mlp_out"}}
    with DumpWriter(tmp_path / "dump", precision={"activations": "f32"}, mapping=mapping) as dump:
        for tokens in ([5, 9, 2], [7]):
            dump.eval(tokens)
            engine.eval(0, tokens, tap)
    report = firstdiff.check(model, tmp_path / "dump")
    assert report.first.tapped_at == MLP_OUT
    assert "GPU" not in str(report)
    assert "logits" in pytest.importorskip("safetensors.numpy").load_file(tmp_path / "dump/1.safetensors")


def test_a_report_has_the_versions_and_the_steps_that_give_it_again(tmp_path):
    report = firstdiff.run("tiny:qwen2", DoublesInDecode, seed=5, decode=2, out=tmp_path)
    versions = report.data["versions"]
    assert versions["firstdiff"].partition("+")[0] == firstdiff.__version__
    assert versions["Python"] == platform.python_version()
    assert f"firstdiff {versions['firstdiff']}" in (tmp_path / "report.md").read_text()
    assert firstdiff.check("tiny:qwen2", tmp_path / "candidate.h5").data["replay"] == report.data["replay"]
    (tmp_path / "case.json").write_text(json.dumps(report.data["replay"]))
    again = firstdiff.run("tiny:qwen2", DoublesInDecode, scenario=tmp_path / "case.json")
    assert (place(again), again.first.score) == (place(report), report.first.score)


def test_one_of_anything_is_singular():
    scenario = firstdiff.Scenario().eval([5])
    text = str(firstdiff.run("tiny:qwen2", "reference", scenario=scenario, stages="logits"))
    assert "1 tensor is within rounding noise" in text
    assert "custom, 1 step\n" in text


@pytest.mark.parametrize("file", ["../secret/run.py", "C:\\secret\\run.py", "me/secret/run.py"])
def test_no_folder_of_a_tap_is_posted(file, tmp_path):
    with DumpWriter(tmp_path / "dump", precision={"activations": "f32"}) as dump:
        dump.eval([1])
        exec(compile("dump.tensor('embed', np.ones(64, 'f'))", file, "exec"), {"dump": dump, "np": np})
    report = firstdiff.check("tiny:llama:plain", tmp_path / "dump", out=tmp_path / "out")
    assert report.first.tapped_at == f"{file}:1"
    for name in ("report.md", "report.html", "junit.xml"):
        posted = (tmp_path / "out" / name).read_text()
        assert ".../run.py:1" in posted
        assert "secret" not in posted
