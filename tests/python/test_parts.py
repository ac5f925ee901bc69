"""Parts of a trace: choosing them, what their reports say, and merging them."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from support import FIXTURES, command, place

import firstdiff

MODEL = FIXTURES / "dumps" / "model"
CLEAN, WRONG = FIXTURES / "dumps" / "clean_fp32", FIXTURES / "dumps" / "kv_wrong_offset"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return firstdiff.make_model("tiny:llama", tmp_path_factory.mktemp("llama") / "model")


def recorded(model, folder, name="trace.h5", **options):
    firstdiff.record(model, options.pop("engine", "cuda-sim"), out=folder / name, **options)
    return folder / name


def cells(regions):
    """Each (block, sequence, position) of a run in which no position comes twice."""
    return [
        (block, rows.seq, position)
        for region in regions
        for block in ["embed"] * region.embed + region.layers + ["head"] * region.head
        for rows in region.rows
        for position in rows.positions
    ]


def names(report):
    return [(t.step, t.seq, t.layer, t.stage, t.status) for t in report.tensors]


def test_a_part_judges_what_it_says_and_every_report_says_the_rest(tmp_path):
    whole = firstdiff.check(MODEL, CLEAN)
    report = firstdiff.check(MODEL, CLEAN, steps="2-", layers=1, out=tmp_path)
    assert whole.part is None
    assert report.verdict == "pass"
    assert report.impact is None
    assert names(report) == [name for name in names(whole) if name[0] >= 2 and name[2] == 1]
    start, end = (whole.data["timeline"][2]["position"], whole.data["timeline"][-1]["position"] + 1)
    rows = [firstdiff.Rows(seq=0, steps=range(2, 5), positions=range(start, end))]
    assert report.part.judged == [firstdiff.Region(embed=False, layers=[1], head=False, rows=rows)]
    assert sorted(cells(report.part.judged + report.part.omitted), key=str) == sorted(
        cells(firstdiff.check(MODEL, CLEAN, part="1/1").part.judged), key=str
    )
    assert report.unchecked == "only a part of the trace was judged"

    judged = f"layer 1 in steps 2 to 4 (positions {start} to {end - 1})"
    omitted = f"layer 1 in steps 0 to 1 (positions 0 to {start - 1})"
    for text in str(report), *((tmp_path / f).read_text() for f in ("report.md", "report.html", "junit.xml")):
        assert judged in text
        assert omitted in text
    skipped = {
        case.get("name"): case[0].get("message")
        for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
        if len(case)
    }
    assert skipped["layer 0"] == "not judged"
    assert omitted in skipped["the rest"]


def test_a_divergence_says_when_an_earlier_one_may_lie_outside_the_part():
    step, layer, *_ = whole = place(firstdiff.check(MODEL, WRONG))
    early, late = firstdiff.check(MODEL, WRONG, steps=range(step + 1)), firstdiff.check(MODEL, WRONG, last=1)
    assert (place(early), early.first.follows_omitted) == (whole, False)
    assert (late.first.step, late.first.layer, late.first.follows_omitted) == (4, layer, True)
    assert "an earlier divergence may lie outside it" in str(late)
    assert "may lie outside" not in str(early)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": "3-1"}, "--steps: '3-1' is not a step or a range"),
        ({"steps": [2, 5]}, "--steps: 'clean_fp32' has no step 5"),
        ({"steps": []}, "--steps: the list is empty"),
        ({"positions": "9000-"}, "--positions: no sequence has position 9000"),
        ({"layers": 99}, "--layers: this model has no layer 99"),
        ({"last": 0}, "--last must be 1 or more"),
        ({"part": (0, 4)}, "--part: '0/4' is not I/N"),
        ({"part": "5/4"}, "--part: '5/4' is not I/N"),
        ({"part": "1/9000"}, r"can be cut into \d+ parts at most"),
        ({"steps": 0, "last": 1}, "leave nothing of it to judge"),
        ({"last": 1, "max_kl": 1}, "--max-kl needs the reference's own run"),
    ],
)
def test_a_bad_choice_is_refused(options, message):
    with pytest.raises(firstdiff.InputError, match=message):
        firstdiff.check(MODEL, CLEAN, **options)


@pytest.mark.parametrize("count", [2, 9])
def test_shares_have_every_row_once(llama, tmp_path, count):
    scenario = firstdiff.Scenario().eval_batch({0: range(140), 1: [3, 4]}).eval([5]).eval([6], seq=1)
    trace = recorded(
        llama, tmp_path, scenario=scenario, engine="reference", stages="output,k_cache,v_cache,logits"
    )
    parts = [firstdiff.check(llama, trace, part=(i + 1, count)) for i in range(count)]
    judged = [cell for part in parts for cell in cells(part.part.judged)]
    assert len(judged) == len(set(judged)) == len(cells(parts[0].part.judged + parts[0].part.omitted))
    assert all(parts)
    assert not any(part.part.slow for part in parts)
    assert firstdiff.merge(parts).part.omitted == []


MERGED = [
    ("tiny:qwen3_5", "basic", None),
    ("tiny:qwen3_5", "basic", "bad-cache-offset"),
    ("tiny:rwkv6qwen2", "fork", "fork-skips-state"),
    ("tiny:llama", "generate-same-prompt", "argmax-of-one-warp"),
]


@pytest.mark.parametrize(("model", "scenario", "fault"), MERGED)
def test_merged_shares_agree_with_one_check(tmp_path, model, scenario, fault):
    model = firstdiff.make_model(model, tmp_path / "model")
    whole = firstdiff.run(model, "cuda-sim", scenario=scenario, fault=fault, precision="f32", out=tmp_path)
    parts = [firstdiff.check(model, tmp_path / "candidate.h5", part=(i, 3)) for i in (1, 2, 3)]
    merged = firstdiff.merge(parts[::-1])
    assert merged.verdict == whole.verdict == ("diverged" if fault else "pass")
    if fault:
        assert place(merged) == place(whole)
        assert merged.first.layers == whole.first.layers
    assert [name[:4] for name in names(merged)] == [name[:4] for name in names(whole)]
    for key in "compared", "coverage", "unchecked":
        assert merged.data[key] == whole.data[key]
    assert merged.data["scenarios"][0]["tokens_checked"] == whole.data["scenarios"][0]["tokens_checked"]


def test_overlap_and_order_change_nothing_and_waived_tensors_count_once():
    first = firstdiff.check(MODEL, WRONG).first
    options = {"waivers": [firstdiff.Waiver(layer=first.layer, reason="known", max_error=100)]}
    whole = firstdiff.check(MODEL, WRONG, **options)
    parts = [firstdiff.check(MODEL, WRONG, steps=steps, **options) for steps in ("0-3", "2-", "3")]
    merged = firstdiff.merge(parts)
    assert (merged.verdict, names(merged)) == ("pass", names(whole))
    assert merged.data["waivers"][0]["waived"] == whole.data["waivers"][0]["waived"] > 0
    assert str(firstdiff.merge(parts[::-1])) == str(merged)
    assert str(firstdiff.merge([parts[2], firstdiff.merge(parts[:2])])) == str(merged)


def test_a_gap_is_no_pass_but_all_shares_of_a_choice_are():
    halves = [firstdiff.check(MODEL, CLEAN, last=2, part=(i, 2)) for i in (1, 2)]
    assert firstdiff.merge(halves).verdict == "pass"
    assert firstdiff.merge(halves).part.omitted
    assert firstdiff.merge(halves[:1]).verdict == "inconclusive"
    merged = firstdiff.merge([firstdiff.check(MODEL, CLEAN, steps=steps) for steps in ("0-2", "4")])
    assert merged.verdict == "inconclusive"
    assert merged.reason.startswith("no part judged every layer in step 3 (position ")


def test_a_layer_whose_end_is_unseen_is_inconclusive_until_the_next_is_merged(llama, tmp_path):
    trace = recorded(llama, tmp_path, decode=1, precision="f32", stages="q_proj,final_norm")
    early, late = firstdiff.check(llama, trace, layers=0), firstdiff.check(llama, trace, layers="1-")
    assert "lacks the chosen rows of layers.0.output" in early.reason
    assert firstdiff.merge([early, late]).verdict == firstdiff.check(llama, trace).verdict == "pass"


def test_other_weights_are_named_only_once_every_layer_is_merged(llama, tmp_path):
    other = firstdiff.make_model("tiny:llama", tmp_path / "other", seed=1)
    trace = recorded(other, tmp_path, decode=1, precision="f32")
    with pytest.importorskip("h5py").File(trace, "r+") as file:
        del file.attrs["checksum"]
        file.attrs["fingerprint"] = ""
    parts = [firstdiff.check(llama, trace, part=(i, 2)) for i in (1, 2)]
    assert parts[0].first.cause == "unexplained"
    assert (
        place(firstdiff.merge(parts))
        == place(firstdiff.check(llama, trace))
        == (0, None, "embed", "wrong_weight")
    )


def test_merge_refuses_what_does_not_belong_together(llama, tmp_path):
    part = firstdiff.check(MODEL, CLEAN, last=1, out=tmp_path / "part")
    edited = shutil.copytree(CLEAN, tmp_path / "edited")
    moved = firstdiff.check(MODEL, edited, last=1)
    assert firstdiff.merge([part, moved]).compared == part.compared
    data = bytearray((edited / "0.safetensors").read_bytes())
    data[-4] ^= 1
    (edited / "0.safetensors").write_bytes(data)
    others = {
        "another trace": firstdiff.check(MODEL, edited, last=1),
        "another model": firstdiff.check(llama, recorded(llama, tmp_path, decode=1), last=1),
        "other waivers": firstdiff.check(
            MODEL, CLEAN, last=1, waivers=[firstdiff.Waiver(layer=0, reason="r")]
        ),
        "other conventions": firstdiff.check(MODEL, CLEAN, last=1, conventions="l2-norm-floor"),
        "not the report of a part": firstdiff.check(MODEL, CLEAN),
        "no such file": tmp_path / "absent",
    }
    damage = {
        "firstdiff 0.0 wrote it": part.json.replace(
            f'"version":"{firstdiff.__version__}"', '"version":"0.0"'
        ),
        "does not match its checksum": part.json.replace('\\"k_cache\\"', '\\"v_cache\\"'),
        "stops being JSON": part.json[:-100],
        "cannot be read": json.dumps(part.data | {"merge": 3}),
        "is not a report": "[]",
    }
    for number, (message, text) in enumerate(damage.items()):
        others[message] = tmp_path / f"{number}.json"
        others[message].write_text(text)
    for message, other in others.items():
        firstdiff.merge([part], out=tmp_path / "out")
        with pytest.raises(firstdiff.InputError, match=message):
            firstdiff.merge([tmp_path / "part", other], out=tmp_path / "out")
        assert not (tmp_path / "out" / "report.json").exists()
    with pytest.raises(firstdiff.InputError, match="would be lost"):
        firstdiff.merge([tmp_path / "part"], out=tmp_path / "part")
    assert firstdiff.merge(tmp_path / "part").compared == part.compared


def test_a_run_keeps_only_its_last_steps_and_a_plain_check_judges_those(llama, tmp_path):
    report = firstdiff.run(llama, "cuda-sim", tokens=[1, 2, 3, 4], decode=6, last=2, out=tmp_path)
    keys = firstdiff.Trace(tmp_path / "candidate.h5").keys()
    kept = {(name.rpartition(".")[2], event) for name, event, _ in keys}
    assert {event for _, event in kept} == {5, 6, 7}
    assert {name for name, event in kept if event == 5} == {"k_cache", "v_cache"}
    assert not (tmp_path / "reference.h5").exists()
    again = firstdiff.check(llama, tmp_path / "candidate.h5")
    assert (report.verdict, again.verdict, again.part, report.part.slow) == (
        "pass",
        "pass",
        report.part,
        None,
    )
    assert report.part.judged[0].rows == [firstdiff.Rows(seq=0, steps=range(6, 8), positions=range(8, 10))]
    with pytest.raises(firstdiff.InputError, match="recorded with only steps 6-7"):
        firstdiff.check(llama, tmp_path / "candidate.h5", steps=5)


def test_a_part_that_must_replay_the_rest_says_what_to_trace(llama, tmp_path):
    trace = recorded(llama, tmp_path, decode=2, states_every=0)
    report = firstdiff.check(llama, trace, last=1)
    assert report.verdict == "pass"
    assert report.part.slow.endswith("to avoid that, trace the states after step 2")


def test_every_part_reports_a_crash_even_one_past_it(llama, tmp_path):
    scenario = firstdiff.Scenario().eval([1, 2]).eval_batch({0: [3], 1: [4, 5]}).eval([6])
    with pytest.raises(firstdiff.EngineError):
        recorded(llama, tmp_path, scenario=scenario, fault="abort-on-mixed-batch")
    for steps in 0, 2:
        assert place(firstdiff.check(llama, tmp_path / "trace.h5", steps=steps)) == (1, None, None, "crash")


def test_the_command_merges_folders_that_were_moved(tmp_path):
    for i in 1, 2:
        firstdiff.check(MODEL, WRONG, part=(i, 2), out=tmp_path / "there" / str(i))
    here = (tmp_path / "there").rename(tmp_path / "here")
    result = command("merge", here / "2", here / "1" / "report.json", "--out", here, "--json")
    assert result.returncode == 1, result.stderr
    assert json.loads(result.stdout)["first"]["cause"] == "cache_offset"
    assert (here / "1" / "report.json").exists()
    assert str(FIXTURES) not in (here / "report.html").read_text()


SUITE = f"""
import os, pytest

@pytest.mark.firstdiff(parts=2)
@pytest.mark.parametrize("case", ["clean", "wrong", "crash", "skip"])
def test_it(firstdiff_part, case):
    if firstdiff_part.index == 2 and case == "crash":
        os._exit(1)
    if firstdiff_part.index == 2 and case == "skip":
        pytest.skip()
    firstdiff_part.check({str(MODEL)!r}, {str(WRONG)!r} if case == "wrong" else {str(CLEAN)!r})
"""


def test_xdist_workers_send_their_parts_to_the_controller_and_a_lost_one_fails(pytester):
    pytest.importorskip("xdist")
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_subprocess("-n", "2", "--junitxml=junit.xml")
    result.assert_outcomes(passed=6, skipped=1, failed=4)
    failed = {
        case.get("name"): case.find("failure").text
        for case in ElementTree.parse(pytester.path / "junit.xml").iter("testcase")
        if "merged" in case.get("name")
    }
    assert sorted(failed) == [f"test_it[merged-{case}]" for case in ("crash", "skip", "wrong")]
    assert "cache_offset" in failed["test_it[merged-wrong]"]
    assert failed["test_it[merged-crash]"].startswith("no result came from part 2 of 2\nINCONCLUSIVE")
    # No worker wrote a file, so none needs the controller's disk.
    verdicts = {
        file.parent.parent.name.split("-")[2]: json.loads(file.read_text())["verdict"]
        for file in (pytester.path / "firstdiff-reports").rglob("report.json")
    }
    assert verdicts == {"clean": "pass", "wrong": "diverged", "crash": "inconclusive", "skip": "inconclusive"}
