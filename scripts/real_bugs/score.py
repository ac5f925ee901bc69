"""Judges a bug's traces, and compares what firstdiff says with the truth."""

from dataclasses import dataclass
from pathlib import Path

from case import Bug
from record import PROBLEM, TRACE, folder_of, model_in

import firstdiff

NAMED, PLACED, WRONG_CAUSE, MISPLACED, MISSED, NO_VERDICT = OUTCOMES = (
    "named",
    "placed",
    "wrong cause",
    "misplaced",
    "missed",
    "no verdict",
)  # from the best to the worst
PASSES, ALARMS = "passes", "alarms"


@dataclass(frozen=True)
class Result:
    outcome: str  # of the broken release
    said: str
    mended: str | None  # PASSES, ALARMS or NO_VERDICT
    said_of_mended: str = ""


def outcome_of(bug: Bug, first: firstdiff.Finding) -> str:
    if (first.step, first.layer) != (bug.step, bug.layer) or first.stage not in (bug.stages or (None,)):
        return MISPLACED
    if first.cause in bug.causes:
        return NAMED
    return PLACED if first.cause in ("unexplained", "undiagnosed") else WRONG_CAUSE


def _judge(bug: Bug, folder: Path) -> firstdiff.Finding | str | None:
    """The first divergence, or why there is no verdict, or None for a pass."""
    if not (folder / TRACE).exists():
        problem = folder / PROBLEM
        return problem.read_text() if problem.exists() else f"there is no trace in {folder}"
    try:
        report = firstdiff.check(model_in(folder, bug), folder / TRACE)
    except firstdiff.InputError as error:
        return str(error)
    (folder / "report.txt").write_text(f"{report}\n")
    return None if report else report.first or report.reason or report.verdict


def _words(finding: firstdiff.Finding) -> str:
    tensor = finding.stage if finding.layer is None else f"layers.{finding.layer}.{finding.stage}"
    return f"`{finding.cause}`" + (f" at `{tensor}`" if tensor else "") + f", step {finding.step}"


def score(bug: Bug, work: Path) -> Result:
    found = _judge(bug, folder_of(work, bug, "broken"))
    if isinstance(found, firstdiff.Finding):
        outcome, said = outcome_of(bug, found), _words(found)
    else:
        outcome, said = (MISSED, "pass") if found is None else (NO_VERDICT, found)
    if bug.mended is None:
        return Result(outcome, said, None)
    found = _judge(bug, folder_of(work, bug, "mended"))
    if isinstance(found, firstdiff.Finding):
        return Result(outcome, said, ALARMS, _words(found))
    return Result(outcome, said, NO_VERDICT if found else PASSES, found or "")


def complaints(result: Result, recorded: Result | None) -> list[str]:
    """Why the command must fail."""
    found = []
    if result.mended not in (None, PASSES):
        found.append(f"the mended release does not pass: {result.said_of_mended}")
    if result.outcome == NO_VERDICT:
        found.append(f"the broken release has no verdict: {result.said}")
    elif recorded and OUTCOMES.index(result.outcome) > OUTCOMES.index(recorded.outcome):
        found.append(f"it was {recorded.outcome}, and is now {result.outcome}: {result.said}")
    return found
