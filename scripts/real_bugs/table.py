"""The results as Markdown."""

import re
from collections import Counter
from pathlib import Path

from case import Bug
from score import MISPLACED, MISSED, NAMED, NO_VERDICT, PASSES, PLACED, WRONG_CAUSE, Result

Rows = list[tuple[Bug, Result]]
_START, _END = "<!-- ./dev real-bugs writes from here -->", "<!-- to here -->"


def totals(rows: Rows) -> str:
    count = Counter(result.outcome for _, result in rows)
    placed = count[NAMED] + count[PLACED] + count[WRONG_CAUSE]
    mended = [result.mended for _, result in rows if result.mended]
    return (
        f"Of {len(rows)} real bugs, {placed} are placed, and {count[NAMED]} "
        f"({100 * count[NAMED] // max(len(rows), 1)} %) are placed and named. "
        f"Wrong causes: {count[WRONG_CAUSE]}. Misplaced: {count[MISPLACED]}. "
        f"Missed: {count[MISSED] + count[NO_VERDICT]}. "
        f"The mended release passes for {mended.count(PASSES)} of the {len(mended)} that have one."
    )


def _row(bug: Bug, result: Result) -> list[str]:
    setup = [bug.model, bug.scenario, *([bug.precision] if bug.precision != "bf16" else [])]
    setup += [f"{key}={value}" for key, value in bug.options.items()]
    changes = ["a changed config"] * bool(bug.config) + ["converted"] * bool(bug.convert)
    return [
        f"`{bug.name}`: [{bug.summary}]({bug.report})" + (f". {bug.note}" if bug.note else ""),
        bug.broken.version,
        ", ".join([*(f"`{each}`" for each in setup), *changes]),
        result.said,
        result.outcome,
        f"{bug.mended.version} {result.mended}" if bug.mended else "none",
    ]


def tables(rows: Rows) -> str:
    lines = [totals(rows)]
    for package in dict.fromkeys(bug.broken.package for bug, _ in rows):
        lines += ["", f"### {package}", "", "| Bug | Broken | Run with | firstdiff says | Result | Mended |"]
        lines.append("|---" * 6 + "|")
        for bug, result in rows:
            if bug.broken.package == package:
                cells = (" ".join(cell.split()).replace("|", r"\|") for cell in _row(bug, result))
                lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def write_page(page: Path, rows: Rows) -> None:
    """Replaces what stands between the two marks."""
    new = f"{_START}\n\n{tables(rows)}\n\n{_END}"
    text, found = re.subn(f"{re.escape(_START)}.*{_END}", lambda _: new, page.read_text(), flags=re.DOTALL)
    if not found:
        raise SystemExit(f"{page}: the marks {_START} and {_END} are missing")
    page.write_text(text)
