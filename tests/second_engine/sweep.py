"""Judges many runs of the second engine with `firstdiff check`, and counts the false alarms.

    sweep.py seeds 0 1999 --jobs 2    random models, arithmetic, taps and prompts
    sweep.py trained                  the model in $FIRSTDIFF_TRAINED_MODEL, which is SmolLM2
    sweep.py case serial-norm ...     the runs of cases.py by name, or all of them

Each run that does not pass is printed with the command that repeats it, and its dump is kept. The exit
status is 1 if a correct engine diverged, a bug did not, or the program failed.
"""

from __future__ import annotations

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The runs are small, and each has its own process.

import argparse
import shlex
import shutil
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path

import cases
from runs import Run, highest_score, random_run, summary


@dataclass
class Outcome:
    verdict: str
    score: float
    summary: str


def judge(run: Run, program: Path, folder: Path, keep_all: bool) -> Outcome:
    report = run.check(program, folder)
    if report["verdict"] == "pass" and not keep_all:
        shutil.rmtree(folder)
    return Outcome(report["verdict"], highest_score(report), summary(report))


def print_table(title: str, groups: dict[str, list[Outcome]]) -> None:
    print(f"\n{title:<18}  runs  alarms  inconclusive  errors  highest score")
    for name, outcomes in sorted(groups.items()):
        verdicts = [outcome.verdict for outcome in outcomes]
        alarms, unsure, errors = (
            verdicts.count(verdict) for verdict in ("diverged", "inconclusive", "error")
        )
        highest = max(outcome.score for outcome in outcomes)
        print(f"{name:<18}{len(outcomes):>6}{alarms:>8}{unsure:>14}{errors:>8}{highest:>15.2f}")


def parse_arguments() -> argparse.Namespace:
    options = argparse.ArgumentParser(add_help=False)
    options.add_argument("--program", type=Path, default=Path("build/bin/firstdiff"), help="firstdiff itself")
    options.add_argument("--jobs", type=int, default=1, help="runs at once")
    options.add_argument("--out", type=Path, help="where dumps are kept; by default a new temporary folder")
    options.add_argument("--all", action="store_true", help="print and keep the runs that pass too")
    options.add_argument("--kind", help="only the runs that have this kind of arithmetic")
    options.add_argument("--undeclared", action="store_true", help="declare no approximation or truncation")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    seeds = modes.add_parser("seeds", parents=[options])
    seeds.add_argument("first", type=int)
    seeds.add_argument("last", type=int)
    for mode in ("trained", "case"):
        modes.add_parser(mode, parents=[options]).add_argument("names", nargs="*")
    return parser.parse_args()


def chosen_runs(args: argparse.Namespace) -> dict[str, Run]:
    if args.mode == "seeds":
        runs = {str(seed): random_run(seed) for seed in range(args.first, args.last + 1)}
    else:
        if args.mode == "trained" and not os.environ.get("FIRSTDIFF_TRAINED_MODEL"):
            sys.exit("Set FIRSTDIFF_TRAINED_MODEL to a folder with HuggingFaceTB/SmolLM2-135M-Instruct.")
        is_trained = args.mode == "trained"
        runs = cases.trained(Path(os.environ["FIRSTDIFF_TRAINED_MODEL"])) if is_trained else cases.ALL
        if unknown := set(args.names) - set(runs):
            sys.exit(f"There is no run {', '.join(sorted(unknown))}. There are: {', '.join(runs)}.")
        runs = {name: runs[name] for name in args.names or runs}
    return {
        name: replace(run, declare_choices=not args.undeclared)
        for name, run in runs.items()
        if args.kind is None or args.kind in run.kinds
    }


def main() -> int:
    args = parse_arguments()
    runs = chosen_runs(args)
    out = args.out or Path(tempfile.mkdtemp(prefix="firstdiff-sweep-"))
    if taken := [name for name in runs if (out / name).exists()]:
        sys.exit(f"{out / taken[0]} exists. Remove it, or choose another --out.")
    by_precision, by_kind, failed = defaultdict(list), defaultdict(list), False
    with ProcessPoolExecutor(args.jobs) as pool:
        folders = [out / name for name in runs]
        outcomes = pool.map(judge, runs.values(), repeat(args.program), folders, repeat(args.all))
        for (name, run), outcome in zip(runs.items(), outcomes, strict=True):
            if outcome.verdict != "pass" or args.all or run.bug:
                again = [sys.executable, sys.argv[0], args.mode, *[name] * (2 if args.mode == "seeds" else 1)]
                again += ["--program", str(args.program), *["--undeclared"] * args.undeclared]
                kept = f"\n  kept in {out / name}" if (out / name).exists() else ""
                print(f"{name}: {run}\n  {outcome.summary}\n  {shlex.join(again)}{kept}", flush=True)
            failed |= outcome.verdict == "error" or (outcome.verdict == "diverged") != bool(run.bug)
            if not run.bug:
                by_precision[run.dtype].append(outcome)
                for kind in run.kinds or ("plain",):
                    by_kind[kind].append(outcome)
    print_table("precision", by_precision)
    print_table("kind", by_kind)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
