"""Installs the broken and the mended release of each real bug, and scores firstdiff on them."""

import argparse
import dataclasses
import fnmatch
import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from case import HERE, Bug, Release, load_bugs
from record import PROBLEM, TRACE, folder_of
from score import Result, complaints, score
from table import totals, write_page

ROOT = HERE.parents[1]
# No engine may fetch a model or report its use.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev real-bugs", description=__doc__)
    parser.add_argument("names", nargs="*", help="bugs or packages, with wildcards; by default, all")
    parser.add_argument("--list", action="store_true", help="list them, and run nothing")
    parser.add_argument("--judge", action="store_true", help="judge the kept traces again, and run no engine")
    parser.add_argument("--check", action="store_true", help="change neither the results nor the table")
    parser.add_argument("--accept", action="store_true", help="record a result even if it is worse")
    parser.add_argument(
        "--work", type=Path, default=ROOT / ".cache/real-bugs", help="for releases and traces"
    )
    parser.add_argument("--cases", type=Path, default=HERE, help="the folder of the files *_bugs.py")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/real-bugs.md", help="where the table goes")
    arguments = parser.parse_args(words)
    arguments.work, arguments.cases = arguments.work.resolve(), arguments.cases.resolve()
    return arguments


def choose(bugs: list[Bug], patterns: list[str]) -> list[Bug]:
    def matches(bug: Bug, pattern: str) -> bool:
        return bool(fnmatch.filter([bug.name, bug.broken.package], pattern))

    names = [bug.name for bug in bugs]
    problems = [f"two bugs are named {name}" for name in names if names.count(name) > 1]
    problems += [
        f"no bug or package is named {pattern}; see --list"
        for pattern in patterns
        if not any(matches(bug, pattern) for bug in bugs)
    ]
    if problems:
        print(problems[0], file=sys.stderr)
        raise SystemExit(2)
    return [bug for bug in bugs if any(matches(bug, pattern) for pattern in patterns or ["*"])]


def record_release(release: Release, runs: list[tuple[Bug, str]], cases: Path, work: Path) -> None:
    folders = [folder_of(work, bug, side) for bug, side in runs]
    for folder in folders:  # An earlier trace must not stand in for one that fails now.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    log = work / "releases" / f"{release.name}.log"
    log.parent.mkdir(exist_ok=True)
    try:
        installed = release.install(release, work / "releases" / release.name)
        path = [*map(str, installed.path), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {**os.environ, **OFFLINE, "PYTHONPATH": os.pathsep.join(path), **installed.environment}
        command = [installed.python, str(HERE / "record.py"), str(cases), str(work), installed.engine or ""]
        command += [f"{bug.name}:{side}" for bug, side in runs]
        with log.open("w") as out:
            status = subprocess.run(command, env=environment, stdout=out, stderr=out).returncode
        problem = f"{release.name} ended with status {status}; see {log}"
    except (OSError, subprocess.CalledProcessError) as error:
        problem = f"{release.name} could not be installed: {error}"
    for folder in folders:
        if not (folder / TRACE).exists() and not (folder / PROBLEM).exists():
            (folder / PROBLEM).write_text(problem)


def record_all(bugs: list[Bug], cases: Path, work: Path) -> None:
    by_release: dict[Release, list[tuple[Bug, str]]] = defaultdict(list)
    for bug in bugs:
        for side, release in (("broken", bug.broken), ("mended", bug.mended)):
            if release:
                by_release[release].append((bug, side))
    for release, runs in by_release.items():
        started = time.monotonic()
        record_release(release, runs, cases, work)
        print(f"ran {release.name} on {len(runs)} in {time.monotonic() - started:.0f} s", flush=True)


def read_results(file: Path) -> dict[str, Result]:
    stored = json.loads(file.read_text()) if file.exists() else {}
    return {name: Result(**fields) for name, fields in stored.items()}


def write_results(file: Path, bugs: list[Bug], results: dict[str, Result]) -> None:
    stored = {bug.name: dataclasses.asdict(results[bug.name]) for bug in bugs if bug.name in results}
    if stored:
        file.write_text(json.dumps(stored, indent=2) + "\n")


def main(words: list[str] | None = None) -> int:
    arguments = parse(words)
    files = {arguments.cases / f"{stem}.json": bugs for stem, bugs in load_bugs(arguments.cases).items()}
    every = [bug for bugs in files.values() for bug in bugs]
    chosen = choose(every, arguments.names)
    if arguments.list:
        print("\n".join(f"{bug.name:32} {bug.broken.package:18} {bug.summary}" for bug in chosen))
        return 0
    if not arguments.judge:
        record_all(chosen, arguments.cases, arguments.work)

    recorded = {name: result for file in files for name, result in read_results(file).items()}
    rows, failures = [], []
    for bug in chosen:
        result = score(bug, arguments.work)
        rows.append((bug, result))
        mended = f"; mended release: {result.mended}" if result.mended else ""
        print(f"{bug.name:32} {result.outcome:12} {result.said}{mended}", flush=True)
        found = complaints(result, recorded.get(bug.name))
        failures += [f"FAILED {bug.name}: {each}" for each in found]
        if arguments.accept or not found:  # Otherwise a second run would take the worse result as known.
            recorded[bug.name] = result
    print(totals(rows), f"The traces and reports are in {arguments.work / 'traces'}.", *failures, sep="\n")
    if not arguments.check:
        for file, bugs in files.items():
            write_results(file, bugs, recorded)
        if absent := [bug.name for bug in every if bug.name not in recorded]:
            print(f"The table is left as it was, since it would lack {', '.join(absent)}.")
        else:
            write_page(arguments.page, [(bug, recorded[bug.name]) for bug in every])
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
