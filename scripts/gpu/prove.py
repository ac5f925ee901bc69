#!/usr/bin/env python3
"""Checks and times the `cuda` engine on this machine's GPU, the most telling checks first.

It runs from an unpacked bundle, or from a checkout whose build has FIRSTDIFF_CUDA=ON. It prints each row as
it ends, and keeps the rows and every log in one archive. Exit status: 0 if no check failed, whether or not
the speed targets were met; 1 if one did; 2 for bad usage or no GPU; 3 if the time ran out and none failed.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from checks import HERE, Check, Checks, Stage, cores
from logbook import Logbook
from results import Outcome, Row

# What the emulator cannot vouch for, and what to turn off to get past it, the least first.
FALLBACKS = (["overlap=off"], ["graphs=off"], ["graphs=off", "overlap=off"])


def failed(rows: list[Row]) -> bool:
    return any(row.verdict == "FAILED" for row in rows)


class Proof:
    """Takes the stages in turn. Their models are written meanwhile, in the order in which they are needed."""

    def __init__(self, checks: Checks, options: list[str], seconds: float) -> None:
        self.checks, self.logbook, self.options, self.seconds = checks, checks.logbook, options, seconds
        self.models: dict[str, Future[Outcome]] = {}
        self.unfinished: list[str] = []

    def start(self) -> bool:
        """Finds options with which a tiny model passes, for all that follows. False if there is no GPU."""
        self.checks.end = self.seconds / 2
        run = partial(self.checks.judge_engine, "tiny:qwen3_5", "basic")
        rows = self.attempt(Check("start", run), self.options)
        if "cannot run here" in rows[0].result:
            return False
        if failed(rows):
            self.options = self.fall_back(Check("start", run))
        return True

    def run(self, stages: list[Stage]) -> None:
        presets = dict.fromkeys(name for stage in stages for check in stage.checks for name in check.models)
        with ThreadPoolExecutor(2) as writers:
            self.models = {
                name: writers.submit(self.checks.write_model, name, self.seconds) for name in presets
            }
            for stage in stages:
                # So that a kernel that hangs leaves time for the later stages.
                most = self.seconds if stage is stages[-1] else self.seconds / 2
                if stage.alone:
                    wait(self.models.values())
                self.checks.end = min(self.logbook.seconds() + most, self.seconds)
                with ThreadPoolExecutor(1 if stage.alone else cores()) as pool:
                    list(pool.map(self.take, stage.checks))

    def take(self, check: Check) -> None:
        unwritten = [each for name in check.models if (each := self.models[name].result()).status != 0]
        if unwritten:
            self.logbook.add(rows := [unwritten[0].no_result(check.name)])
        elif failed(rows := self.attempt(check, self.options)) and check.falls_back:
            self.fall_back(check)
        if any(row.verdict == "CUT OFF" for row in rows):
            self.unfinished.append(check.name)

    def attempt(self, check: Check, options: list[str]) -> list[Row]:
        name = f"{check.name} ({' '.join(options)})" if options else check.name
        try:
            rows = check.run(name, options)
        except Exception as error:  # such as output of a form that only a GPU gives; its log is kept
            rows = [Row(name, "FAILED", f"this script could not read the result: {error!r}")]
        self.logbook.add(rows)
        return rows

    def fall_back(self, check: Check) -> list[str]:
        """Returns the first options with which the check passes, or else the present ones."""
        tried = [set(self.options)]
        for fallback in FALLBACKS:
            options = list(dict.fromkeys(self.options + fallback))
            if set(options) in tried:
                continue
            tried.append(set(options))
            rows = self.attempt(check, options)
            if any(row.verdict == "CUT OFF" for row in rows):
                break
            if not failed(rows):
                return options
        return self.options


def chosen(stages: list[Stage], prefixes: list[str]) -> list[Stage]:
    """The checks whose names start with one of the prefixes. Raises ValueError for a prefix of none."""
    names = [check.name for stage in stages for check in stage.checks]
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in names):
            raise ValueError(f"no check's name starts with {prefix!r}; they are {', '.join(names)}")
    kept = [
        Stage([each for each in stage.checks if each.name.startswith(tuple(prefixes))], stage.alone)
        for stage in stages
    ]
    return [stage for stage in kept if stage.checks]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    bundled = (HERE / "bin/firstdiff").exists()
    parser.add_argument("--build", type=Path, default=HERE if bundled else HERE.parents[1] / "build")
    parser.add_argument("--out", type=Path, default=Path("out/gpu"), help="the folder that gets the archive")
    parser.add_argument("--only", default="", metavar="NAME,...", help="the checks whose names start so")
    parser.add_argument("--seconds", type=float, default=570, help="the time for the whole run (570)")
    switches = ("graphs=off", "overlap=off", "tuned=off")
    parser.add_argument(
        "--engine-option", action="append", default=[], choices=switches, help="for every check"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="use cuda-sim and small cases, and time nothing"
    )
    return parser


def main() -> int:
    parser = make_parser()
    arguments = parser.parse_args()
    if not 0 < arguments.seconds < float("inf"):
        parser.error("--seconds must be more than 0")
    os.environ.pop("FIRSTDIFF_FULL", None)  # the matrices would take compute-sanitizer too long
    archive = arguments.out / f"proof-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.tar.gz"
    with tempfile.TemporaryDirectory() as scratch:
        logbook = Logbook(archive, Path(scratch, "logs"))
        checks = Checks(arguments.build.resolve(), Path(scratch), logbook, arguments.rehearse)
        for path in (checks.program, checks.tests, checks.benchmark):
            if not path.exists():
                parser.error(f"{path} is not built; `./dev bundle` builds all that this needs")
        try:
            stages = chosen(checks.stages(), arguments.only.split(","))
            for folder in (arguments.out, logbook.logs, Path(scratch, "models")):
                folder.mkdir(parents=True, exist_ok=True)
        except (ValueError, OSError) as error:
            parser.error(str(error))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: logbook.stop())
        print(f"The rows and logs go to {archive}", flush=True)
        stand_ins = Row(
            "rehearsal", "not run", "cuda-sim stands in for the GPU, and a tiny model for each real one"
        )
        logbook.add([stand_ins] if arguments.rehearse else [])
        proof = Proof(checks, arguments.engine_option, arguments.seconds)
        if not proof.start():
            print("The engine cannot run on this machine. --rehearse needs no GPU.", file=sys.stderr)
            return 2
        proof.run(stages)
    counts = Counter(row.verdict for row in logbook.rows)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()) + f"; all is in {archive}")
    if proof.unfinished:
        print(f"To finish, run again with --only {','.join(sorted(proof.unfinished))}")
    return 1 if counts["FAILED"] else 3 if counts["CUT OFF"] else 0


if __name__ == "__main__":
    sys.exit(main())
