#!/usr/bin/env python3
"""Checks and times the `cuda` engine on this machine's GPU, in under ten minutes, and prints one table.

It runs from an unpacked bundle, or from a checkout whose build has FIRSTDIFF_CUDA=ON.
Exit status: 0 if no check failed, whether or not the speed targets were met; 1 if one did; 2 for bad usage.
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import results
from results import Outcome, Row

HERE = Path(__file__).resolve().parent
# Seconds from the start. What is still running then is stopped, and reported as such.
CHECKS_END, BENCHMARKS_END, PEER_END = 360, 480, 570
PRESETS = ("tiny:qwen3_5", "tiny:qwen3_5:q4_0", "tiny:rwkv6qwen2", "tiny:llama")

Command = list[str | Path]


def cuda_homes() -> list[Path]:
    nvcc = shutil.which("nvcc")
    named = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"]
    return [*(Path(home) for home in named if home), Path(sysconfig.get_path("purelib")) / "nvidia/cu13"]


class Session:
    def __init__(self, root: Path, out: Path, rehearsal: bool) -> None:
        self.root, self.out, self.rehearsal = root, out, rehearsal
        self.program = root / "bin/firstdiff"
        self.tests = root / ("tests/kernels_test" if rehearsal else "tests/kernels_test_cuda")
        self.benchmark = root / ("tests/engine_bench_sim" if rehearsal else "bench/engine_bench")
        self.engine = ["--engine", "cuda-sim" if rehearsal else "cuda", "--json"]
        self.start = time.monotonic()
        libraries = [root / "lib/system", *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
        libraries += [home / lib for home in cuda_homes() for lib in ("lib64", "lib")]
        self.environment = {"LD_LIBRARY_PATH": ":".join(str(each) for each in libraries if each)}

    def run(self, name: str, command: Command, end: int, environment: dict[str, str]) -> Outcome:
        """Keeps what the command prints under `name`. A rehearsal has no time limit."""
        log = self.out / re.sub(r"\W+", "-", name).strip("-").lower()
        out, err = log.with_suffix(".out"), log.with_suffix(".err")
        status = None
        with out.open("w") as stdout, err.open("w") as stderr:
            process = subprocess.Popen(
                command, stdout=stdout, stderr=stderr, env=os.environ | environment, start_new_session=True
            )
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = process.wait(None if self.rehearsal else self.start + end - time.monotonic())
            finally:
                if status is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        print(f"{time.monotonic() - self.start:4.0f} s  {name}", file=sys.stderr)
        return Outcome(status, out.read_text(errors="replace"), err.read_text(errors="replace"))

    def check(self, models: dict[Path, str]) -> list[Row]:
        """The checks share the GPU, and the benchmarks' models are written meanwhile."""
        pending: list[tuple[str, Callable[[str, list[Outcome]], Row], list[Future[Outcome]]]] = []
        whole = {} if self.rehearsal else {"FIRSTDIFF_FULL": "1"}
        if (self.root / "oracles").is_dir():
            whole["FIRSTDIFF_EXTRA_DATA"] = str(self.root)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:

            def add(
                check: str, read: Callable[[str, list[Outcome]], Row], commands: list[Command], **more: str
            ) -> None:
                environment = self.environment | {"OMP_NUM_THREADS": "1"} | more
                runs = [
                    pool.submit(self.run, f"{check} {i + 1}", command, CHECKS_END, environment)
                    for i, command in enumerate(commands)
                ]
                pending.append((check, read, runs))

            def tests(*filters: str) -> list[Command]:
                return [[self.tests, f"--gtest_filter={each}"] for each in filters]

            for folder, preset in models.items():
                command: Command = [self.program, "make-model", preset, folder]
                pool.submit(self.run, f"write {preset}", command, CHECKS_END, self.environment)
            add("PTX wrappers", results.tests_row, tests("Ptx.*"))
            for precision in ("f32", "bf16"):
                command = [self.program, "selftest", *self.engine, "--precision", precision]
                add(f"selftest, {precision}", results.selftest_row, [command])
            mixers = tests("*Tuned*attention", "*Tuned*delta", "*Tuned*rwkv6", "*TunedProducts*")
            add("Tuned kernels before the judge", results.tests_row, mixers, **whole)
            real = tests(
                "*ScenariosPass/qwen3_5", "*ScenariosPass/rwkv*", "*ScenariosPass*-*/qwen3_5:*/rwkv*"
            )
            add("Scenarios, real head sizes", results.tests_row, real, **whole)
            add("Faults, real head sizes", results.tests_row, tests("*FaultsOfTheMixers*"), **whole)
            run_all: Command = [self.program, "run", *self.engine, "--scenario", "all", "--model"]
            add("--scenario all, tiny presets", results.scenarios_row, [[*run_all, each] for each in PRESETS])

            folders = [str(home / "bin") for home in cuda_homes()]
            sanitizer = shutil.which(
                "compute-sanitizer", path=":".join([os.environ.get("PATH", ""), *folders])
            )
            for tool in ("memcheck", "racecheck", "synccheck") if sanitizer and not self.rehearsal else ():
                options = ["--tool", tool, "--error-exitcode", "99", "--kernel-name", "kns=firstdiff"]
                command = [str(sanitizer), *options, *tests("Ptx.*:*Tuned*")[0]]
                add(f"compute-sanitizer, {tool}", results.sanitizer_row, [command])
        rows = [read(check, [run.result() for run in runs]) for check, read, runs in pending]
        if self.rehearsal or not sanitizer:
            why = "it needs a GPU" if self.rehearsal else "it is not installed"
            rows.append(Row("compute-sanitizer", "no errors", why, "not run"))
        return rows

    def measure(self, bf16: Path, q4_0: Path) -> list[Row]:
        """One after the other, each alone on the GPU."""
        command: Command = [self.benchmark, "--benchmark_format=json", bf16, q4_0]
        command.append("tiny:rwkv6qwen2" if self.rehearsal else "rwkv6-layer")
        engine = self.run("benchmarks", command, BENCHMARKS_END, self.environment)
        command = [sys.executable, HERE / "time_transformers.py", bf16]
        command += ["--device", "cpu", "--prompt", "65"] if self.rehearsal else []
        return results.speed_rows(
            engine, self.run("transformers", command, PEER_END, {"HF_HUB_OFFLINE": "1"})
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    bundled = (HERE / "bin/firstdiff").exists()
    parser.add_argument("--build", type=Path, default=HERE if bundled else HERE.parents[1] / "build")
    parser.add_argument("--out", type=Path, default=Path("out/gpu"), help="receives the table and every log")
    parser.add_argument(
        "--rehearse", action="store_true", help="use cuda-sim and tiny shapes, and time nothing"
    )
    arguments = parser.parse_args()
    session = Session(arguments.build.resolve(), arguments.out, arguments.rehearse)
    for path in (session.program, session.tests, session.benchmark):
        if not path.exists():
            parser.error(f"{path} is not built; `./dev bundle` builds all that this needs")
    os.environ.pop("FIRSTDIFF_FULL", None)  # the matrices would take compute-sanitizer too long
    arguments.out.mkdir(parents=True, exist_ok=True)

    command: Command = [session.program, "run", *session.engine, "--model", "tiny:llama"]
    first = session.run("first run", command, CHECKS_END, session.environment)
    if first.status not in (0, 1) or not first.json():
        parser.error(f"the engine does not start, {first.trouble()}")
    shape = "tiny:qwen3_5" if arguments.rehearse else "Qwen3.5-4B"
    with tempfile.TemporaryDirectory() as scratch:
        bf16, q4_0 = Path(scratch, "bf16"), Path(scratch, "q4_0")
        rows = session.check({bf16: shape, q4_0: f"{shape}:q4_0"}) + session.measure(bf16, q4_0)
    device, seconds = first.json()["engine"]["device"], time.monotonic() - session.start
    text = f"{device}, the {shape} shape, {seconds:.0f} s in all\n\n{results.table(rows)}"
    (arguments.out / "table.md").write_text(text)
    print(f"{text}\nLogs are in {arguments.out}; benchmarks.out has each kernel's figures as JSON.")
    return int(any(row.verdict == "FAILED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
