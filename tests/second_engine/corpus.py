"""Writes a set of runs as dump folders, once, and judges such a folder with any build of firstdiff.

    corpus.py write bugs FOLDER       the planted bugs, in bf16 and f32, with several sets of taps
    corpus.py write held-back FOLDER  a second set of bugs, on which the diagnosis was not developed
    corpus.py write clean FOLDER      right engines; also on SmolLM2 if $FIRSTDIFF_TRAINED_MODEL is set
    corpus.py write long FOLDER       bugs that begin after hundreds or thousands of tokens
    corpus.py write long-clean FOLDER right engines at such lengths
    corpus.py judge FOLDER --dtype bf16 --taps all [--only NAME or GROUP ...]

`judge` prints each dump that falls short, and the totals. Its exit status is 1 if a cause is wrong, a right
engine diverged, or the program failed.
"""

from __future__ import annotations

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The runs are too small for more.

import argparse
import json
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import clean
import long_runs
from planted import SETS
from planted.bug import Bug
from runs import Run, check_dump, highest_score, summary

BUG_COLUMNS = ("placed", "misplaced", "named", "unexplained", "wrongly named", "missed", "error")
CLEAN_COLUMNS = ("pass", "inconclusive", "false alarm", "error")
RIGHT_ENGINES = {"clean": clean.groups, "long-clean": lambda _: long_runs.groups()}
FAILURES = {"wrongly named", "false alarm", "error"}


@dataclass(frozen=True)
class Entry:
    """One dump of a folder, and what firstdiff should say of it. A right engine's has no `stage`."""

    name: str
    group: str
    dtype: str
    taps: str
    model: str  # Relative to the folder, if it lies inside.
    about: str
    layer: int | None = None
    stage: str | None = None
    causes: Iterable[str] = ()

    @property
    def dump(self) -> str:
        return f"{self.dtype}-{self.taps}/{self.name}"

    def outcomes(self, report: dict[str, Any]) -> set[str]:
        """The columns in which the report counts."""
        verdict = report["verdict"]
        if self.stage is None or verdict == "error":
            return {"false alarm" if verdict == "diverged" else verdict}
        if verdict != "diverged":
            return {"missed"}
        first = report["first"]
        place = "placed" if (first["layer"], first["stage"]) == (self.layer, self.stage) else "misplaced"
        if first["cause"] in ("unexplained", "undiagnosed"):
            return {place, "unexplained"}
        return {place, "named" if first["cause"] in self.causes else "wrongly named"}


class Writer:
    """Fills a folder. Runs with the same model share its files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.models: dict[object, tuple[Path, Path]] = {}

    def model(self, run: Run) -> tuple[Path, str]:
        """The folder that the engine loads, and the one for an Entry."""
        key = run.model, run.repack
        if key not in self.models:
            self.models[key] = run.write_model(self.folder / "models" / str(len(self.models)))
        loaded, given = self.models[key]
        return loaded, str(given.relative_to(self.folder) if given.is_relative_to(self.folder) else given)

    def clean(self, name: str, group: str, run: Run) -> Entry:
        loaded, given = self.model(run)
        entry, engine = Entry(name, group, run.dtype, run.taps, given, str(run)), run.engine(loaded)
        run.write_dump(self.folder / entry.dump, engine, run.execute(engine))
        return entry

    def bug(self, bug: Bug, dtype: str) -> list[Entry]:
        """With coarser taps, the place to be found is the first tapped tensor after the bug."""
        run = bug.in_type(dtype)
        loaded, given = self.model(run)
        places = {"all": (bug.layer, bug.stage)}
        if bug.layer is None:
            places["outputs"] = (0, "output") if bug.stage == "embed" else (None, "logits")
        else:
            places["outputs"] = bug.layer, "output"
            if run.bug_layer is None:
                places["logits"] = None, "logits"
        engine = run.engine(loaded)
        results, entries = run.execute(engine), []
        for taps, place in places.items():
            entries.append(Entry(bug.name, bug.group, dtype, taps, given, bug.mechanism, *place, bug.causes))
            replace(run, taps=taps).write_dump(self.folder / entries[-1].dump, engine, results)
        return entries


def write(args: argparse.Namespace) -> int:
    if args.folder.exists():
        sys.exit(f"{args.folder} exists. Remove it, or choose another folder.")
    writer = Writer(args.folder)
    if args.set in RIGHT_ENGINES:
        trained = os.environ.get("FIRSTDIFF_TRAINED_MODEL")
        groups = RIGHT_ENGINES[args.set](Path(trained).resolve() if trained else None)
        entries = [writer.clean(name, title, run) for title in groups for name, run in groups[title].items()]
    else:
        entries = [e for dtype in ("bf16", "f32") for bug in SETS[args.set] for e in writer.bug(bug, dtype)]
    (args.folder / "index.json").write_text(json.dumps([asdict(entry) for entry in entries], indent=1))
    print(f"{len(entries)} dumps in {args.folder}")
    return 0


def print_totals(title: str, rows: dict[str, Counter[str]], columns: tuple[str, ...]) -> None:
    print(f"\n{title:<16}  dumps  {'  '.join(columns)}")
    for name, counts in rows.items():
        print(f"{name:<16}" + "".join(f"{counts[c]:>{len(c) + 2}}" for c in ("dumps", *columns)))


def judge(args: argparse.Namespace) -> int:
    index = args.folder / "index.json"
    if not index.is_file():
        sys.exit(f"{index} is missing. `corpus.py write` makes such a folder.")
    if not args.program.is_file():
        sys.exit(f"{args.program} is missing. Give the path of firstdiff as --program.")
    entries = [
        entry
        for entry in (Entry(**fields) for fields in json.loads(index.read_text()))
        if args.dtype in (None, entry.dtype) and args.taps in (None, entry.taps)
        if any(fnmatch(entry.name, name) or entry.group == name for name in args.names or ["*"])
    ]
    if not entries:
        sys.exit(f"No dump in {index} has that name, type and set of taps.")
    by_group, by_setting, seen, highest = defaultdict(Counter), defaultdict(Counter), set(), 0.0
    began = time.monotonic()
    for entry in entries:
        report = check_dump(args.program, args.folder / entry.model, args.folder / entry.dump)
        outcomes = entry.outcomes(report)
        if args.all or outcomes not in ({"pass"}, {"placed", "named" if entry.causes else "unexplained"}):
            print(f"{entry.dump}: {', '.join(sorted(outcomes))}: {summary(report)}")
            truth = f"layer {entry.layer}, {entry.stage}: {' or '.join(entry.causes) or 'no cause fits'}: "
            print(f"    is {truth if entry.stage else ''}{entry.about} [{entry.model}]", flush=True)
        for counts in by_group[entry.group], by_setting[f"{entry.dtype}, {entry.taps}"]:
            counts.update(["dumps", *outcomes])
        seen |= outcomes
        highest = max(highest, highest_score(report))
    columns = BUG_COLUMNS if entries[0].stage else CLEAN_COLUMNS
    print_totals("group", by_group, columns)
    print_totals("type, taps", dict(sorted(by_setting.items())), columns)
    score = "" if entries[0].stage else f"; the highest score is {highest:.2f}"
    print(f"\n{time.monotonic() - began:.0f} s{score}")
    return int(bool(seen & FAILURES))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_subparsers(required=True)
    writing, judging = modes.add_parser("write"), modes.add_parser("judge")
    writing.set_defaults(run=write)
    writing.add_argument("set", choices=[*SETS, *RIGHT_ENGINES])
    writing.add_argument("folder", type=Path)
    judging.set_defaults(run=judge)
    judging.add_argument("folder", type=Path)
    judging.add_argument("--only", dest="names", nargs="+", help="groups, or names, in which * is any text")
    judging.add_argument("--program", type=Path, default=Path("build/bin/firstdiff"), help="firstdiff itself")
    judging.add_argument("--dtype", help="only the dumps in this type")
    judging.add_argument("--taps", help="only those with these taps, such as all, outputs or logits")
    judging.add_argument("--all", action="store_true", help="print those that are right too")
    args = parser.parse_args()
    return int(args.run(args))


if __name__ == "__main__":
    sys.exit(main())
