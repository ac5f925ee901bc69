"""What prove.py checks, in which order, and by which commands."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import results
from logbook import Command, Logbook
from results import Outcome, Row

HERE = Path(__file__).resolve().parent
SMALL, LARGE = "Qwen3.5-0.8B", "Qwen3.5-4B"
PRESETS = (
    "qwen3_5",
    "qwen3_5:q4_0",
    "qwen3_5_moe",
    "granitemoehybrid",
    "lfm2",
    "rwkv6qwen2",
    "rwkv7",
    "llama",
    "gemma2",
    "gpt_oss",
    "falcon_h1",
    "jamba",
    "kimi_linear",
    "nemotron_h:latent",
)
GGUF_TYPES = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q8_0", "iq4_nl", "iq4_xs", "mxfp4")
FOLDER_FORMATS = ("qwen3:fp8", "qwen3:fp8-channel", "qwen3:fp8-block", "gpt_oss:mxfp4")
CACHES = ("q8_0", "fp8_e4m3")
TEST_FILTERS = {
    "ptx": "Ptx.*",
    "expf": "PtxExp.*",
    "products": "*TunedProducts.*",
    "attention": "*Tuned.*attention",
    "delta": "*Tuned.*delta",
    "rwkv6": "*Tuned.*rwkv6",
    "mamba2": "*Tuned.*mamba2",
    "rwkv7": "*Tuned.*rwkv7",
    "settings": "*TunedSettings.*",
    "faults": "*RealHeads.Faults*",
    "scenarios-qwen3_5": "*RealHeads.Scenarios*/qwen3_5",
    "scenarios-rwkv6": "*RealHeads.Scenarios*/rwkv*",
    "scenarios-others": "*RealHeads.Scenarios*-*/qwen3_5:*/rwkv*",
}


@dataclass
class Check:
    name: str
    run: Callable[[str, list[str]], list[Row]]  # from a name for its rows and logs, and the engine's options
    models: tuple[str, ...] = ()  # the presets that must be written first
    falls_back: bool = False  # if it fails, it runs again with graphs or overlapped launches off


@dataclass
class Stage:
    checks: list[Check]
    alone: bool = False  # one check at a time, with nothing else on the machine


def cuda_homes() -> list[Path]:
    nvcc = shutil.which("nvcc")
    named = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"]
    return [*(Path(home) for home in named if home), Path(sysconfig.get_path("purelib")) / "nvidia/cu13"]


def cores() -> int:
    return len(os.sched_getaffinity(0))


class Checks:
    """A rehearsal gives each kind of command a small case."""

    def __init__(self, root: Path, scratch: Path, logbook: Logbook, rehearsal: bool) -> None:
        self.root, self.scratch, self.logbook, self.rehearsal = root, scratch, logbook, rehearsal
        self.program = root / "bin/firstdiff"
        self.tests = root / ("tests/kernels_test" if rehearsal else "tests/kernels_test_cuda")
        self.benchmark = root / ("tests/engine_bench_sim" if rehearsal else "bench/engine_bench")
        self.end = 0.0  # of the present stage, in seconds from the start
        self.speeds: dict[str, dict[str, Any]] = {}  # the whole passes that have been timed, by preset
        libraries = [root / "lib/system", *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
        libraries += [home / lib for home in cuda_homes() for lib in ("lib64", "lib")]
        self.libraries = ":".join(str(each) for each in libraries if each)

    def stages(self) -> list[Stage]:
        def of_real_size(name: str, preset: str, scenario: str) -> Check:
            run = partial(self.judge_engine, self.folder(preset), scenario, threads=4)
            return Check(f"real-size/{name}", run, (preset,), falls_back=True)

        def of_cache(name: str, model: str | Path, scenario: str, cache: str, *presets: str) -> Check:
            def run(row: str, options: list[str]) -> list[Row]:
                threads = 4 if presets else 1
                return self.judge_engine(model, scenario, row, [*options, f"kv_cache={cache}"], threads)

            return Check(f"{name}-{cache}", run, presets, falls_back=bool(presets))

        def of_transformers(preset: str, precision: str) -> Check:
            run = partial(self.judge_transformers, preset, precision)
            return Check(f"transformers/{preset}-{precision}", run, (preset,))

        def of_speed(preset: str, **targets: float) -> Check:
            run = partial(self.time_passes, preset, targets)
            return Check(f"speed/{preset}", run, (preset,), falls_back=True)

        first = [of_real_size(each, SMALL, each) for each in ("basic", "repeat", "taps-off")]
        first += [of_real_size(each, f"{SMALL}:{each}", "basic") for each in ("q4_0", "q4_k", "fp8-block")]
        first += [of_cache("real-size/cache", self.folder(SMALL), "basic", each, SMALL) for each in CACHES]
        first += [Check(f"kernels/{name}", partial(self.test, each)) for name, each in TEST_FILTERS.items()]
        scenarios = "prompt-2" if self.rehearsal else "all"
        first += [
            Check(f"presets/{name}", partial(self.judge_engine, f"tiny:{name}", scenarios))
            for name in PRESETS
        ]
        first += [
            Check(
                f"formats/{name}",
                partial(self.judge_engine, f"tiny:{name}", "prompt-2" if self.rehearsal else "basic"),
            )
            for name in (*(f"qwen3_5:{each}" for each in GGUF_TYPES), *FOLDER_FORMATS)
        ]
        first += [
            of_cache(f"caches/{name}", f"tiny:{name}", scenarios, cache)
            for name in ("qwen3:fp8", "gpt_oss")
            for cache in CACHES
        ]

        peers = [of_transformers(SMALL, "bf16")]
        if not self.rehearsal:  # PyTorch takes seconds to import
            peers.append(of_transformers(SMALL, "f32"))
            peers += [
                of_transformers(f"tiny:{name}", "bf16")
                for name in ("qwen3_5_moe", "granitemoehybrid", "lfm2", "llama")
            ]

        speed = [
            of_speed(LARGE, decode=0.85, prefill=0.60),
            of_speed(f"{LARGE}:q4_0", decode=0.65),
            of_speed(f"{LARGE}:q4_k"),
            of_speed(SMALL, decode=0.70),
            of_speed(f"{SMALL}:fp8-block"),
        ]
        speed.append(Check("speed/transformers", self.time_transformers, (LARGE,)))
        for preset in (LARGE, f"{LARGE}:q4_0"):
            speed.append(
                Check(f"operations/{preset}", partial(self.time_operations, self.folder(preset)), (preset,))
            )
        rwkv6 = "tiny:rwkv6qwen2" if self.rehearsal else "rwkv6-layer"
        speed.append(Check("operations/rwkv6-layer", partial(self.time_operations, rwkv6)))

        tools = ("memcheck", "racecheck", "synccheck")
        sanitizers = [Check(f"sanitizers/{tool}", partial(self.sanitize, tool)) for tool in tools]
        selftests = [Check(f"selftest/{each}", partial(self.selftest, each)) for each in ("f32", "bf16")]
        return [Stage(first), Stage(peers), Stage(speed, alone=True), Stage(sanitizers), Stage(selftests)]

    def run(self, name: str, command: Command, options: list[str], threads: int = 1, **more: str) -> Outcome:
        environment = {"LD_LIBRARY_PATH": self.libraries, "TMPDIR": str(self.scratch)}
        environment |= {
            "OMP_NUM_THREADS": str(min(threads, cores())),
            "FIRSTDIFF_SWITCHES": " ".join(options),
        }
        return self.logbook.run(name, command, self.end, environment | more)

    def run_engine(self, name: str, words: Command, options: list[str], threads: int = 1) -> Outcome:
        engine = ["--engine", "cuda-sim" if self.rehearsal else "cuda", "--json"]
        engine += [f"--engine-option={option}" for option in options]
        return self.run(name, [self.program, *words, *engine], options, threads)

    def run_peer(self, name: str, words: Command) -> Outcome:
        """PyTorch brings its own libraries, so it does not get the bundle's."""
        command: Command = [sys.executable, HERE / "peer.py", *words]
        command += ["--device", "cpu", "--prompt", "65"] if self.rehearsal else []
        return self.logbook.run(name, command, self.end, {"HF_HUB_OFFLINE": "1", "TMPDIR": str(self.scratch)})

    def folder(self, preset: str) -> Path:
        return self.scratch / "models" / preset.replace(":", "-")

    def write_model(self, preset: str, end: float) -> Outcome:
        family = "tiny:qwen3" if "fp8" in preset else "tiny:qwen3_5"
        small = preset.replace(SMALL, family).replace(LARGE, family)
        command: Command = [
            self.program,
            "make-model",
            small if self.rehearsal else preset,
            self.folder(preset),
        ]
        return self.logbook.run(f"write {preset}", command, end, {"LD_LIBRARY_PATH": self.libraries})

    def judge_engine(
        self, model: str | Path, scenario: str, name: str, options: list[str], threads: int = 1
    ) -> list[Row]:
        words: Command = ["run", "--model", model, "--scenario", scenario, "--require-all"]
        return [results.report_row(name, self.run_engine(name, words, options, threads))]

    def test(self, pattern: str, name: str, options: list[str]) -> list[Row]:
        command: Command = [self.tests, f"--gtest_filter={pattern}"]
        if self.rehearsal and re.search(r"Tuned\.|RealHeads", pattern):  # minutes under the emulator
            return [results.listing_row(name, self.run(name, [*command, "--gtest_list_tests"], options))]
        whole = {"FIRSTDIFF_FULL": "1"}
        if (self.root / "oracles").is_dir():
            whole["FIRSTDIFF_EXTRA_DATA"] = str(self.root)
        return [results.tests_row(name, self.run(name, command, options, 1, **whole))]

    def judge_transformers(self, preset: str, precision: str, name: str, _options: list[str]) -> list[Row]:
        model, dump = self.folder(preset), self.scratch / name.replace("/", "-")
        recorded = self.run_peer(f"{name} record", [model, "--dump", dump, "--precision", precision])
        if recorded.status != 0:
            return [recorded.no_result(name)]
        command: Command = [self.program, "check", "--model", model, dump, "--json"]
        return [results.report_row(name, self.run(name, command, [], threads=6))]

    def run_benchmark(self, kind: str, model: str | Path, name: str, options: list[str]) -> Outcome:
        """A process for each model, since some errors of a GPU last as long as the process."""
        command: Command = [self.benchmark, "--benchmark_format=json", f"--benchmark_filter=^{kind}/", model]
        return self.run(name, command, options, cores())

    def time_passes(self, preset: str, targets: dict[str, float], name: str, options: list[str]) -> list[Row]:
        outcome = self.run_benchmark("model", self.folder(preset), name, options)
        self.speeds[preset] = results.benchmark_runs(outcome)
        return results.pass_rows(name, outcome, targets)

    def time_operations(self, model: str | Path, name: str, options: list[str]) -> list[Row]:
        # No operation is captured, so a failure of capture need not stop their engine from loading.
        outcome = self.run_benchmark("kernel", model, name, [*options, "graphs=off"])
        return [results.operations_row(name, outcome)]

    def time_transformers(self, name: str, _options: list[str]) -> list[Row]:
        return results.peer_rows(name, self.run_peer(name, [self.folder(LARGE)]), self.speeds.get(LARGE, {}))

    def sanitize(self, tool: str, name: str, options: list[str]) -> list[Row]:
        folders = [os.environ.get("PATH", ""), *(str(home / "bin") for home in cuda_homes())]
        sanitizer = shutil.which("compute-sanitizer", path=":".join(folders))
        if self.rehearsal or not sanitizer:
            return [
                Row(
                    name,
                    "not run",
                    "it needs a GPU" if self.rehearsal else "compute-sanitizer is not installed",
                )
            ]
        command: Command = [
            sanitizer,
            "--tool",
            tool,
            "--error-exitcode",
            "99",
            "--kernel-name",
            "kns=firstdiff",
        ]
        command += [self.tests, "--gtest_filter=Ptx.*:*Tuned*"]
        return [results.sanitizer_row(name, self.run(name, command, options))]

    def selftest(self, precision: str, name: str, options: list[str]) -> list[Row]:
        words: Command = ["selftest", "--precision", precision]
        words += ["--fault", "bad-cache-offset"] if self.rehearsal else []
        return [results.selftest_row(name, self.run_engine(name, words, options, threads=2))]
