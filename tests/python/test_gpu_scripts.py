"""What the GPU scripts make of output that only a GPU, or a faulty build, would give."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts/gpu"))

import check_kernels
import results
from results import Outcome


def benchmarks(bf16, q4_0, prefill):
    def run(name, share, tokens):
        figures = {"GB/s": 3000 * share, "of_copy": share, "TFLOP/s": 800 * share, "of_gemm": share}
        return {"name": f"model/{name}/iterations:20/manual_time", "tokens/s": tokens, **figures}

    runs = [run("bf16/decode", bf16, 270), run("q4_0/decode", q4_0, 600), run("bf16/prefill", prefill, 9000)]
    context = {"copy GB/s": "3000", "bf16 GEMM TFLOP/s": "800"}
    return Outcome(0, json.dumps({"context": context, "benchmarks": runs}), "")


def test_speeds_are_held_against_their_targets():
    peer = Outcome(0, '{"version": "5", "decode": 100, "prefill": 4500}', "")
    rows = results.speed_rows(benchmarks(0.71, 0.49, 0.45), peer)
    assert [row.verdict for row in rows] == ["ok", "MISSED", "ok", "MISSED", "ok"]
    assert rows[0].result == "71.0%: 2130 of 3000 GB/s, 270 tokens/s"
    assert rows[3].result.startswith("2.70 times")


def test_an_absent_peer_or_an_emulated_time_is_no_result():
    nan = float("nan")
    rows = results.speed_rows(benchmarks(nan, nan, nan), Outcome(1, "", "No module named 'transformers'"))
    assert {row.verdict for row in rows} == {"not run"}
    assert "No module named" in rows[-1].result


def test_silence_and_timeouts_fail():
    for outcome in (Outcome(0, "", ""), Outcome(None, "[       OK ] a", ""), Outcome(-11, "", "")):
        for read in (results.tests_row, results.scenarios_row, results.selftest_row, results.sanitizer_row):
            assert read("check", [outcome]).verdict == "FAILED"
        assert results.speed_rows(outcome, outcome)[0].verdict == "FAILED"


def test_the_sanitizer_fails_tests_that_pass():
    text = "[       OK ] a\n========= ERROR SUMMARY: {} errors"
    assert results.sanitizer_row("", [Outcome(0, text.format(0), "")]).verdict == "ok"
    assert results.sanitizer_row("", [Outcome(99, text.format(2), "")]).verdict == "FAILED"


def test_each_flaw_of_a_kernel_is_named():
    kernels = {("sm_80", "carry_state<1>"): check_kernels.Kernel(129, 8, "LDSM.16.M88.4 R0; FFMA R1;")}
    found = "\n".join(check_kernels.faults(kernels, {"carry_state<1>": check_kernels.Launch(512, 170_000)}))
    for words in (
        "8 bytes of stack",
        "too many registers",
        "170000 bytes of shared memory on sm_80",
        "no mma",
        "no cp.async",
        "not built for sm_90",
        "no released shape launches matvec",
    ):
        assert words in found
    assert "no ldmatrix" not in found
