"""Records the traces of one release, in one process: record.py CASES WORK ENGINE BUG:SIDE...

Each BUG:SIDE gets a folder with the model and either a trace or the reason why there is none.
"""

import json
import sys
import traceback
from pathlib import Path
from typing import Any

from case import Bug, load_bugs

import firstdiff

TRACE, PROBLEM = "trace.h5", "problem.txt"


def folder_of(work: Path, bug: Bug, side: str) -> Path:
    return work / "traces" / bug.name / side


def model_in(folder: Path, bug: Bug) -> Path:
    return folder / ("converted" if bug.convert else "model")


def _make_model(bug: Bug, folder: Path) -> None:
    firstdiff.make_model(bug.model, folder / "model")
    if bug.config:
        file = folder / "model/config.json"
        changed = json.loads(file.read_text()) | dict(bug.config)
        kept = {key: value for key, value in changed.items() if value is not None or key not in bug.config}
        file.write_text(json.dumps(kept, indent=2))
    if bug.convert:
        bug.convert(folder / "model", model_in(folder, bug))


def record(bug: Bug, folder: Path, engine: str) -> None:
    try:
        _make_model(bug, folder)
        firstdiff.record(
            model_in(folder, bug),
            engine or bug.engine,
            scenario=bug.scenario,
            precision=bug.precision,
            engine_options=bug.options,
            out=folder / TRACE,
        )
    except Exception as error:  # An old release raises whatever it likes, and the next bug must still run.
        traceback.print_exc()
        if not (folder / TRACE).exists():  # A step that fails leaves a trace, which says so.
            (folder / PROBLEM).write_text(f"{type(error).__name__}: {error}")


def main(cases: str, work: str, engine: str, *runs: str) -> None:
    bugs = {bug.name: bug for listed in load_bugs(Path(cases)).values() for bug in listed}
    for name, side in (run.split(":") for run in runs):
        modules: dict[str, Any] = sys.modules  # None there makes an import fail.
        modules.update(dict.fromkeys(getattr(bugs[name], side).hidden))
        record(bugs[name], folder_of(Path(work), bugs[name], side), engine)


if __name__ == "__main__":
    main(*sys.argv[1:])
