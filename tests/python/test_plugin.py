import contextlib
import ctypes

import pytest
from support import HERE

SUITE = """
import pytest
from numpy_engine import Minimal

@pytest.mark.firstdiff(models="tiny:qwen2", scenarios=["basic", "fork"])
def test_mine(firstdiff_run, firstdiff_model, firstdiff_scenario):
    firstdiff_run(firstdiff_model, Minimal, scenario=firstdiff_scenario).assert_passed()

def test_faulty(firstdiff_run):
    firstdiff_run("tiny:qwen2", "cuda-sim", fault="dropped-mlp-residual:1").assert_passed()
"""


@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
def test_a_failure_is_the_diagnosis_and_only_its_files_are_kept(pytester, monkeypatch, workers):
    if workers:
        pytest.importorskip("xdist")
    monkeypatch.setenv("PYTHONPATH", str(HERE))
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_subprocess("-rs", *workers)
    result.assert_outcomes(passed=1, skipped=1, failed=1)
    result.stdout.fnmatch_lines(
        [
            "E*AssertionError: DIVERGED  step 2 *layer 1 *output",
            "E*cause   term_dropped*",
            "traces and reports are in *",
            "*/0/report.html",
            "SKIPPED*does not support several sequences, fork",
        ]
    )
    (kept,) = (pytester.path / "firstdiff-reports").iterdir()
    assert kept.name.startswith("test_faulty-")
    assert {"candidate.h5", "reference.h5", "report.json", "report.html"} <= {
        file.name for file in (kept / "0").iterdir()
    }


def test_passing_tests_leave_no_folder(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE))
    pytester.makepyfile(SUITE)
    pytester.runpytest_subprocess("-k", "mine").assert_outcomes(passed=1, skipped=1, deselected=1)
    assert not (pytester.path / "firstdiff-reports").exists()


def test_the_command_line_overrides_the_ini_file_which_overrides_the_defaults(pytester):
    def collected(*options):
        lines = pytester.runpytest_subprocess("--collect-only", "-q", *options).outlines
        return [line.partition("[")[2].rstrip("]") for line in lines if "::" in line]

    pytester.makepyfile("def test_it(firstdiff_model, firstdiff_scenario): pass")
    defaults = set(collected())
    assert {"tiny:llama-basic", "tiny:qwen3_5-fork", "tiny:rwkv6qwen2-random"} <= defaults
    assert len([case for case in defaults if case.endswith("-basic")]) == 9
    pytester.makeini("[pytest]\nfirstdiff_models = a b\nfirstdiff_scenarios = x")
    assert collected() == ["a-x", "b-x"]
    assert collected("--firstdiff-scenario=y") == ["a-y", "b-y"]


def test_the_gpu_marker_skips_with_its_reason(pytester):
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        pytest.skip("this machine has an NVIDIA driver")
    pytester.makepyfile("import pytest\n@pytest.mark.firstdiff_gpu\ndef test_it(): assert False")
    result = pytester.runpytest_subprocess("-rs", "--strict-markers")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(["SKIPPED*needs an NVIDIA GPU: *libcuda*"])
