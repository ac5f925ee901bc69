"""The files of --out, read by other people's parsers."""

import json
import re
import subprocess
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest
from markdown_it import MarkdownIt
from numpy_engine import Minimal
from support import FIXTURES, MARKUP, command

import firstdiff

DUMPS = FIXTURES / "dumps"
FAULT = {"model": "tiny:qwen3_5", "engine": "cuda-sim", "fault": "dropped-mlp-residual:1"}


def closed(schema):
    """Users' validators must let later keys in. Ours must not, or the schema could fall behind."""
    if isinstance(schema, list):
        return [closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {k: closed(v) for k, v in schema.items()} | (
        {"additionalProperties": False} if "properties" in schema else {}
    )


def valid(text):
    schema = json.loads((FIXTURES.parent / "docs" / "report.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    report = json.loads(text, parse_constant=pytest.fail)
    jsonschema.validate(report, closed(schema))
    return report


def cases(out):
    root = ElementTree.parse(out / "junit.xml").getroot()
    assert set(root.attrib) <= {"name", "time", "tests", "failures", "errors"}  # as the xUnit schema has it
    for parent in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            assert int(parent.get(attribute)) == len(list(parent.iter(tag)))
    return {
        (s.get("name"), c.get("name")): c[0] if len(c) else None for s in root for c in s.iter("testcase")
    }


def markdown(out):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render((out / "report.md").read_text())


@pytest.mark.parametrize(
    "words",
    [
        ["run", "--model", "tiny:llama", "--engine", "cuda-sim", "--tokens", "1,2", "--decode", "1"],
        [
            "run",
            "--model",
            "tiny:qwen2",
            "--engine",
            "cuda-sim",
            "--fault",
            "bad-cache-offset",
            "--stages",
            "output",
        ],
        ["run", "--model", "tiny:qwen2", "--engine", "numpy_engine:Minimal", "--scenario", "fork"],
        ["shrink", "--model", "tiny:llama", "--engine", "cuda-sim", "--fault", "bad-cache-offset"],
        ["diff", DUMPS / "clean_fp32", DUMPS / "kv_wrong_offset", "--atol", "0.1"],
    ],
    ids=["pass", "coarse", "skipped", "shrink", "diff"],
)
def test_reports_follow_the_schema(tmp_path, words):
    report = valid(command(*words, "--json", "--out", tmp_path).stdout)
    assert len(report["tensors"]) == report["compared"]
    for tensor in report["tensors"]:
        assert report["timeline"][tensor["at"]]["step"] == tensor["step"]


def test_each_tensors_figures_are_those_of_the_traces(tmp_path):
    report = firstdiff.run(**FAULT, precision="f32", out=tmp_path)
    engine, reference = (firstdiff.Trace(tmp_path / name) for name in ("candidate.h5", "reference.h5"))
    figures = {(t.step, t.layer, t.stage): t for t in report.tensors}

    def rows(trace, name):
        return trace[name, 2].astype(np.float64).ravel()

    got, wrong = rows(engine, "layers.1.output"), figures[2, 1, "output"]
    replayed = rows(engine, "layers.1.mixer_residual") + rows(engine, "layers.1.mlp_out")
    size = np.linalg.norm
    assert wrong.status == "diverged"
    assert (wrong.max_abs, wrong.relative_l2, wrong.cosine) == pytest.approx(
        (
            abs(got - replayed).max(),
            size(got - replayed) / size(replayed),
            got @ replayed / size(got) / size(replayed),
        )
    )
    got, free, later = (
        rows(engine, "layers.3.output"),
        rows(reference, "layers.3.output"),
        figures[2, 3, "output"],
    )
    assert (later.status, later.accumulated) == ("pass", pytest.approx(size(got - free) / size(free)))
    assert later.relative_l2 < 1e-6 < 0.01 < later.accumulated
    assert max(step["kl"] for step in report.data["timeline"]) == report.impact.max_kl


def test_a_long_run_prints_its_summary_and_keeps_the_rest(tmp_path):
    words = ["run", "--model", "tiny:llama", "--engine", "reference", "--decode", "80", "--out", tmp_path]
    printed = valid(command(*words, "--json").stdout)
    kept = json.loads((tmp_path / "report.json").read_text())
    assert len(kept["tensors"]) == kept["compared"] > 2000
    assert printed == {**kept, "timeline": None, "tensors": None}


def test_junit_and_markdown_name_the_layer_and_the_cause(tmp_path):
    report = firstdiff.run(**FAULT, out=tmp_path)
    failures = {name: each for (_, name), each in cases(tmp_path).items() if each is not None}
    assert list(failures) == ["verdict", "layer 1"]
    assert failures["verdict"].get("type") == "term_dropped"
    assert report.first.message in failures["layer 1"].text
    page = markdown(tmp_path)
    assert f"term_dropped: {report.first.message}" in page
    assert re.search(r">1</td>\s*<td>attention</td>\s*<td[^>]*>4 DIVERGED</td>\s*<td>output</td>", page)


def test_junit_shows_an_inconclusive_run_as_an_error(tmp_path):
    firstdiff.run("tiny:qwen2", Minimal, scenario="fork", out=tmp_path)
    assert [each.tag for each in cases(tmp_path).values()] == ["error"]


def test_the_command_or_call_in_a_report_reproduces_it():
    scenario = firstdiff.Scenario().eval([5, 9]).eval([7])
    report = firstdiff.run(**FAULT, scenario=scenario, layers=iter([0, 1]))
    again = eval(report.data["command"], {"firstdiff": firstdiff, "Scenario": firstdiff.Scenario})
    assert again.first == report.first is not None
    assert {t.layer for t in again.tensors} == {None, 0, 1}


def test_posted_reports_leave_out_what_is_private_in_a_call(tmp_path):
    model = firstdiff.make_model("tiny:qwen2", tmp_path / "alice's files" / "m")
    calls = [
        ({"decode": 1}, "firstdiff.run(model="),
        ({"tokens": [201, 202, 203]}, "--tokens ..."),
        ({"scenario": firstdiff.Scenario().eval([201, 202, 203])}, "custom.json"),
        ({"engine_options": {"key": "hunter2"}}, "--engine-option key=..."),
    ]
    for options, shown in calls:
        firstdiff.run(model, Minimal, out=tmp_path / "out", **options)
        assert shown in (tmp_path / "out" / "report.md").read_text()
        for name in ("report.md", "junit.xml", "report.html"):
            text = (tmp_path / "out" / name).read_text()
            assert not re.search(f"alice|hunter2|201, ?202|{re.escape(str(tmp_path))}", text), name


def test_a_call_replaces_an_earlier_calls_result_and_nothing_else(tmp_path):
    (tmp_path / "reference.h5").write_text("mine")
    firstdiff.run("tiny:qwen2", Minimal, scenario="all", decode=1, stages="logits", out=tmp_path)
    with pytest.raises(firstdiff.InputError, match=r"reference\.h5: will not be replaced"):
        firstdiff.run("tiny:qwen2", Minimal, out=tmp_path)
    assert not list(tmp_path.rglob("report.*"))
    firstdiff.diff(DUMPS / "clean_fp32", DUMPS / "clean_fp32", out=tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*.h5")] == ["mine"]


def test_diff_of_dumps_and_traces(tmp_path):
    report = firstdiff.diff(DUMPS / "clean_fp32", DUMPS / "clean_fp32", model=DUMPS / "model")
    report.assert_passed()
    good = firstdiff.record("tiny:qwen3_5", "cuda-sim", out=tmp_path / "good.h5")
    firstdiff.record(**FAULT, out=tmp_path / "bad.h5")
    report = firstdiff.diff(tmp_path / "good.h5", tmp_path / "bad.h5")
    assert (report.first.step, report.first.layer, report.first.stage) == (2, 1, "output")
    assert report.compared == len(good.keys())


def test_nan_and_infinity_give_valid_json(hostile_out):
    report = valid((hostile_out / "report.json").read_text(encoding="ascii"))
    assert (report["first"]["cause"], report["first"]["score"]) == ("non_finite", None)
    assert report["impact"]["max_kl"] is None


def test_markup_stays_text(hostile_out):
    assert len(cases(hostile_out)) > 4
    values = {
        p.get("name"): p.get("value") for p in ElementTree.parse(hostile_out / "junit.xml").iter("property")
    }
    assert MARKUP in values["engine"]
    page = ElementTree.fromstring(f"<body>{markdown(hostile_out)}</body>".replace("\uffff", ""))
    ours = "body h2 ul li strong code pre p details summary table thead tbody tr th td"
    assert {element.tag for element in page.iter()} <= set(ours.split())
    assert sum(MARKUP in code.text for code in page.iter("code")) == 2  # the engine, and the waiver's reason
    assert "@me" not in "".join(f"{e.text if e.tag != 'code' else ''}{e.tail}" for e in page.iter())


def test_no_control_character_gets_out(hostile_out):
    for name in ("stdout", "report.json", "report.md", "junit.xml", "report.html"):
        assert not re.search("[\0-\t\v-\x1f\x7f-\x9f]", (hostile_out / name).read_bytes().decode()), name


def test_a_shell_reads_hostile_paths_back_from_the_command(hostile_out):
    line = json.loads((hostile_out / "report.json").read_text())["command"]
    words = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True).stdout.split(b"\0")
    assert {bytes(path) for path in hostile_out.parent.iterdir() if path != hostile_out} <= set(words)
