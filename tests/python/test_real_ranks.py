"""Bugs on one of two real ranks are placed, with the rank. FIRSTDIFF_FULL adds a run on four."""

import json
import subprocess
import sys

import pytest
from support import FULL, HERE, command, place

import firstdiff

pytest.importorskip("torch", reason="torch is not installed")
from parallel_engine import CASES

# By the bug: its step, layer and stage, and its cause if that must be named.
PLACES = {
    "rope": (0, 2, "q_rope", None),
    "cache": (1, 2, "v_cache", None),
    "shard": (0, 2, "mlp_gate", None),
    "activation": (0, 2, "mlp_act", None),
    "columns": (0, 2, "mixer_out", None),
    "scale": (0, 2, "mixer_out", "scale"),
    "bias": (0, 2, "mixer_out", None),
    "vocabulary": (0, None, "embed", None),
    "skipped": (0, 2, "mlp_out", "term_dropped"),
    "absent": (0, 2, "mlp_out", "term_dropped"),
    "norm": (0, 2, "mixer_norm", "norm_offset"),
    "handover": (0, 2, "input", None),
}


def shortfall(model, out, case, size):
    report = firstdiff.check(model, out / case.name)
    if not case.bug or not report.first:
        return None if bool(report) == (not case.bug) else report
    step, layer, stage, cause = PLACES[case.bug]
    if stage == "mlp_out" and case.taps != "reduced":
        stage = "output"
    is_placed = place(report)[:3] == (step, layer, stage) and report.first.ranks == [size - 1]
    return None if is_placed and cause in (None, report.first.cause) and not report.first.mapping else report


# It is one test, since starting the ranks takes most of its time.
@pytest.mark.parametrize("size", [2, 4] if FULL else [2])
def test_clean_runs_pass_and_each_bug_is_placed_on_its_rank(tmp_path, size):
    model = firstdiff.make_model("tiny:llama", tmp_path / "model")
    script = [sys.executable, HERE / "parallel_engine.py", model, tmp_path]
    ranks = [subprocess.Popen([*script, str(rank), str(size)]) for rank in range(size)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()

    # The pipeline's bugs are in layer 2, which only of two stages the last one has.
    cases = [case for case in CASES if size == 2 or not (case.pipeline and case.bug)]
    short = {case.name: shortfall(model, tmp_path, case, size) for case in cases}
    assert not [f"{name}\n{report}" for name, report in short.items() if report is not None]

    folders = sorted((tmp_path / "tp-bf16-reduced-skipped").iterdir())
    result = command("check", "--model", model, *reversed(folders))
    assert result.returncode == 1
    assert f"mlp_out, on rank {size - 1}\n" in result.stdout
    assert f"{size} tensor-parallel ranks" in result.stdout

    # Partial sums that are not declared look like a skipped all-reduce, but what follows them is right.
    for folder in (tmp_path / "tp-bf16-partial").iterdir():
        declared = json.loads((folder / "mapping.json").read_text())
        (folder / "mapping.json").write_text(json.dumps({"joined": declared["joined"]}))
    first = firstdiff.check(model, tmp_path / "tp-bf16-partial").first
    assert (first.cause, first.mapping) == ("layout", {"ranks": declared["ranks"]})
    assert "the engine is right" in first.message
