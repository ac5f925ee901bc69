"""What the GPU scripts make of output that only a GPU, or a faulty build, would give."""

import json
import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts/gpu"
sys.path.insert(0, str(SCRIPTS))

import check_kernels  # noqa: E402
import logbook  # noqa: E402
import results  # noqa: E402
from results import Outcome  # noqa: E402

TARGETS = {"decode": 0.70, "prefill": 0.45}


def timed(name, share, tokens):
    figures = {"GB/s": 3000 * share, "of_copy": share, "TFLOP/s": 800 * share, "of_gemm": share}
    return {"name": f"{name}/iterations:20/manual_time", "tokens/s": tokens, **figures}


def lost(name):
    return {"name": f"{name}/iterations:20/manual_time", "error_occurred": True, "error_message": "no launch"}


def benchmarks(*runs):
    context = {"copy GB/s": "3000", "bf16 GEMM TFLOP/s": "800"}
    return Outcome(0, json.dumps({"context": context, "benchmarks": runs}), "")


def test_speeds_are_held_against_their_targets():
    engine = benchmarks(timed("model/m/decode", 0.71, 270), timed("model/m/prefill", 0.44, 9000))
    peer = Outcome(0, '{"version": "5", "decode": 100, "prefill": 4500}', "")
    rows = results.pass_rows("", engine, TARGETS) + results.peer_rows(
        "", peer, results.benchmark_runs(engine)
    )
    assert [row.verdict for row in rows] == ["ok", "MISSED", "MISSED", "ok"]
    assert rows[0].result == "270 tokens/s, 2130 GB/s: 71.0% of the copy rate of 3000; target 70%"
    assert "2.70 times" in rows[2].result


def test_an_absent_peer_or_an_emulated_time_is_no_result():
    nan = float("nan")
    emulated = benchmarks(timed("model/m/decode", nan, nan), timed("model/m/prefill", nan, nan))
    rows = results.pass_rows("", emulated, TARGETS)
    rows += results.peer_rows("", Outcome(results.ABSENT, "", "it needs PyTorch"), {})
    assert {row.verdict for row in rows} == {"not run"}
    assert "needs PyTorch" in rows[-1].result


def test_an_error_in_one_benchmark_leaves_the_others():
    rows = results.pass_rows(
        "", benchmarks(lost("model/m/prefill"), timed("model/m/decode", 0.8, 300)), TARGETS
    )
    assert [row.verdict for row in rows] == ["ok", "FAILED"]
    assert rows[1].result == "no launch"
    row = results.operations_row(
        "", benchmarks(lost("kernel/m/decode/scan"), timed("kernel/m/decode/conv", 1, 0))
    )
    assert (row.verdict, row.result) == ("FAILED", "1 operations ran; decode/scan did not: no launch")


@pytest.mark.parametrize(("status", "verdict"), [(0, "FAILED"), (-11, "FAILED"), (None, "CUT OFF")])
def test_silence_is_never_ok(status, verdict):
    outcome = Outcome(status, "", "")
    for read in ("tests_row", "listing_row", "report_row", "selftest_row", "sanitizer_row", "operations_row"):
        assert getattr(results, read)("check", outcome).verdict == verdict
    for row in results.pass_rows("", outcome, {}) + results.peer_rows("", outcome, {}):
        assert row.verdict == verdict


def test_a_test_that_fails_or_never_ends_is_named():
    passed = "[ RUN      ] Ptx.A\n[       OK ] Ptx.A (1 ms)\n"
    failed = "[ RUN      ] K/Tuned.B/delta\n[  FAILED  ] K/Tuned.B/delta, where GetParam() = delta (2 ms)\n"
    running = "[ RUN      ] Ptx.C\n"
    row = results.tests_row("", Outcome(None, passed + failed + running, ""))
    assert (row.verdict, row.result) == ("FAILED", "1 passed; failed: K/Tuned.B/delta; stopped in Ptx.C")
    assert results.tests_row("", Outcome(None, passed + running, "")).verdict == "CUT OFF"
    assert results.tests_row("", Outcome(-11, passed + running, "")).verdict == "FAILED"


def test_the_sanitizer_fails_tests_that_pass():
    text = "[       OK ] Ptx.A\n========= ERROR SUMMARY: {} errors"
    assert results.sanitizer_row("", Outcome(0, text.format(0), "")).verdict == "ok"
    assert results.sanitizer_row("", Outcome(99, text.format(2), "")).verdict == "FAILED"
    unfinished = Outcome(None, "========= Invalid __global__ write of size 4 bytes\n", "")
    assert results.sanitizer_row("", unfinished).verdict == "FAILED"


def test_the_archive_has_both_ends_of_a_long_log(tmp_path):
    (tmp_path / "log").write_bytes(b"first" + bytes(3 * logbook.MOST_LOG_BYTES) + b"last")
    kept = logbook.clipped(tmp_path / "log")
    assert (kept[:5], kept[-4:]) == (b"first", b"last")
    assert len(kept) < logbook.MOST_LOG_BYTES + 100


PASS = {"scenarios": [{"name": "basic", "verdict": "pass"}], "engine": {"device": "a stand-in"}}
PASSING_PROGRAM = f"echo '{json.dumps(PASS | {'worst_passing': None, 'first': None})}'"


def start_proof(folder, *words, program=PASSING_PROGRAM, tests="echo '[       OK ] Ptx.A'"):
    """Runs prove.py on a build whose programs are shell scripts."""
    for name, text in {
        "bin/firstdiff": program,
        "tests/kernels_test_cuda": tests,
        "bench/engine_bench": "",
    }.items():
        (folder / name).parent.mkdir()
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    command = [sys.executable, SCRIPTS / "prove.py", "--build", folder, "--out", folder / "out", *words]
    environment = os.environ | {"TMPDIR": str(folder)}
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    )


def archived(folder):
    (archive,) = (folder / "out").glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        return {Path(entry.name).name: tar.extractfile(entry).read().decode() for entry in tar}


def test_a_failure_of_capture_is_reported_and_the_rest_runs_without_graphs(tmp_path):
    program = (
        f'case "$*" in *graphs=off*) {PASSING_PROGRAM};; *) echo cudaStreamEndCapture >&2; exit 2;; esac'
    )
    tests = """[ "$FIRSTDIFF_SWITCHES" = graphs=off ] && echo '[       OK ] Ptx.A'"""
    proof = start_proof(tmp_path, "--only", "kernels/ptx,presets/lfm2", program=program, tests=tests)
    proof.communicate()
    assert proof.returncode == 1
    assert len(list((tmp_path / "out").iterdir())) == 1
    rows = [line.split(" | ")[:2] for line in archived(tmp_path)["table.md"].splitlines()[2:]]
    assert sorted(rows) == [
        ["| kernels/ptx (graphs=off)", "ok"],
        ["| presets/lfm2 (graphs=off)", "ok"],
        ["| start", "FAILED"],
        ["| start (graphs=off)", "ok"],
        ["| start (overlap=off)", "FAILED"],
    ]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_rows_are_printed_and_archived_as_they_end(tmp_path, ending):
    # The second check waits on a pipe, until this test closes it.
    os.mkfifo(pipe := tmp_path / "pipe")
    tests = (
        f"case $1 in *=Ptx.*) echo '[       OK ] Ptx.A';; *) echo '[ RUN      ] PtxExp.B'; cat {pipe};; esac"
    )
    proof = start_proof(tmp_path, "--only", "kernels/ptx,kernels/expf,selftest/f32", tests=tests)
    with pipe.open("w"):
        assert any("kernels/ptx: 1 passed" in line for line in proof.stdout)
        proof.send_signal(ending)
        rest = proof.communicate()[0]
    files = archived(tmp_path)
    assert "| kernels/ptx | ok |" in files["table.md"]
    assert "Ptx.A" in files["kernels-ptx.out"]
    if ending == signal.SIGTERM:
        assert proof.returncode == 3
        assert "| kernels/expf | CUT OFF | 0 passed; stopped in PtxExp.B" in files["table.md"]
        assert "--only kernels/expf,selftest/f32" in rest


def test_the_run_ends_at_its_deadline(tmp_path):
    proof = start_proof(tmp_path, "--only", "kernels/ptx", "--seconds", "0.5", tests="exec sleep 600")
    assert "--only kernels/ptx" in proof.communicate()[0]
    assert proof.returncode == 3


def test_an_unknown_check_or_an_absent_gpu_is_bad_usage(tmp_path_factory):
    proof = start_proof(tmp_path_factory.mktemp("only"), "--only", "kernel/ptx")
    assert "kernels/ptx" in proof.communicate()[0]
    assert proof.returncode == 2
    proof = start_proof(
        tmp_path_factory.mktemp("gpu"), program="echo engine cuda cannot run here >&2; exit 2"
    )
    assert "real-size" not in proof.communicate()[0]
    assert proof.returncode == 2


def wait_faults(listing, name="conv<8>"):
    """The instructions are 16 bytes apart, and the kernel is launched overlapped."""
    code = "".join(f"/*{16 * i:04x}*/  {line.strip()} ;\n" for i, line in enumerate(listing.split(";")))
    kernels = {("sm_90", name): check_kernels.Kernel(32, 0, code)}
    launches = check_kernels.read_launches(f"256\t0\t1\tvoid firstdiff::gpu::{name}(Params)")
    return [fault for fault in check_kernels.faults(kernels, launches) if "griddepcontrol.wait" in fault]


@pytest.mark.parametrize(
    ("listing", "words"),
    [
        ("STG.E [R2], R0; ACQBULK; EXIT", "STG.E at 0x0"),
        ("RED.E.ADD [R2], R0; ACQBULK; EXIT", "RED.E.ADD"),
        ("LDG.E.128 R4, [R2]; ACQBULK; EXIT", "LDG.E.128"),
        ("LDG.E.STRONG.GPU R4, [R2]; ACQBULK; EXIT", "LDG.E.STRONG.GPU"),
        ("LDGSTS.E.128 [R0], [R2]; ACQBULK; EXIT", "LDGSTS"),
        ("@P0 EXIT; ACQBULK; EXIT", "EXIT at 0x0"),
        ("@P0 BRA 0x20; ACQBULK; LDG.E R4, [R2]; EXIT", "LDG.E at 0x20"),
        ("CALL.REL.NOINC 0x30; ACQBULK; EXIT; STG.E [R2], R0; RET.REL.NODEC R4 0x0", "STG.E at 0x30"),
        ("@P0 ACQBULK; ISETP.NE.AND P0, PT, R0, RZ, PT; @P0 LDG.E R4, [R2]; ACQBULK; EXIT", "LDG.E at 0x20"),
        ("LDG.E R4, [R2]; STG.E [R2], R4; EXIT", "has no griddepcontrol.wait"),
    ],
)
def test_an_access_before_the_wait_is_named(listing, words):
    (fault,) = wait_faults(listing)
    assert words in fault


@pytest.mark.parametrize(
    "listing",
    [
        "LDG.E.128.CONSTANT R4, [R2]; STS [R0], R4; UBLKPF.L2 [UR8], UR4; ACQBULK; LDG.E R4, [R2]; EXIT",
        "BRA 0x30; STG.E [R2], R0; EXIT; ACQBULK; BRA 0x10",
        "@P0 ACQBULK; @P0 LDG.E R4, [R2]; ACQBULK; EXIT",
    ],
)
def test_weights_may_be_read_before_the_wait(listing):
    assert wait_faults(listing) == []


def test_a_recurrent_step_may_peek_once():
    peek = "LDG.E.STRONG.GPU R4, [R2]; "
    assert wait_faults(peek + "ACQBULK; EXIT", "delta_step") == []
    assert len(wait_faults(2 * peek + "ACQBULK; EXIT", "delta_step")) == 1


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


def q4_0_faults(body, inner=()):
    """Of a marked loop that has these instructions, after those of an inner loop if there are any."""
    listing = [
        "NOP",
        "PMTRIG 0x1",
        *inner,
        *(["@P1 BRA 0x20"] if inner else []),
        *body,
        "@P0 BRA 0x10",
        "BRA 0x0",
    ]
    code = "".join(f"/*{16 * i:04x}*/  {line} ;\n" for i, line in enumerate(listing))
    return [fault for fault in check_kernels.loop_faults(check_kernels.loop_costs(code)) if "Q4_0" in fault]


def test_a_quantised_loop_is_held_to_its_bound():
    products = ["FFMA R0, R1, R2, R0"] * 128
    assert q4_0_faults(products + ["NOP"] * 254) == []
    assert "3.01 instructions a weight" in q4_0_faults(products + ["NOP"] * 255)[0]
    assert "3.03 instructions a weight" in q4_0_faults([], inner=products[:64] + ["NOP"] * 128)[0]
    assert "no whole loop" in q4_0_faults(products[:64])[0]
    assert "no whole loop" in q4_0_faults(["FFMA.FTZ R0, R1, R2, R0"] * 128)[0]
