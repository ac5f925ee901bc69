"""The steps of the GitHub Action in action.yml that are more than a line: `key` and `judge`."""

import hashlib
import json
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
SOURCES = [
    "CMakeLists.txt",
    "pyproject.toml",
    "cmake",
    "core",
    "fixtures",
    "harness",
    "optimized",
    "python",
    "reference",
]


def append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8") as file:
        file.write(text)


def key() -> int:
    """By the sources, since a branch's name stays the same when it moves."""
    digest = hashlib.sha256()
    for file in sorted(file for name in SOURCES for file in (ROOT / name, *(ROOT / name).rglob("*"))):
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(bytes(file.relative_to(ROOT)) + file.read_bytes())
    system = [platform.machine(), *platform.libc_ver(), sys.implementation.cache_tag or ""]
    append("GITHUB_OUTPUT", f"key=firstdiff-{'-'.join(system)}-{digest.hexdigest()[:16]}\n")
    return 0


def annotation(first: dict[str, Any]) -> str | None:
    """Marks the line of the tap in a pull request, if that is in the repository."""
    name, _, line = (first["tapped_at"] or "").rpartition(":")
    file, workspace = Path(name).resolve(), Path(os.environ["GITHUB_WORKSPACE"]).resolve()
    if not line.isdecimal() or not file.is_relative_to(workspace) or not file.is_file():
        return None
    escapes = {ord(character): f"%{ord(character):02X}" for character in "%\r\n"}
    path = str(file.relative_to(workspace)).translate(escapes | {ord(":"): "%3A", ord(","): "%2C"})
    text = f"{first['stage']} diverges in step {first['step']}: {first['cause']}: {first['message']}"
    return f"::error file={path},line={line},title=firstdiff::{text.translate(escapes)}"


def judge() -> int:
    out = Path(os.environ["OUT"])
    try:
        words = shlex.split(os.environ["ARGS"])
    except ValueError as error:
        print(f"firstdiff: the action's args are not a command line: {error}", file=sys.stderr)
        return 2
    status = subprocess.run([sys.executable, "-m", "firstdiff", *words, "--out", out]).returncode
    if status in (0, 1, 3) and (out / "report.json").exists():
        report = json.loads((out / "report.json").read_bytes())
        append("GITHUB_OUTPUT", f"verdict={report['verdict']}\n")
        append("GITHUB_STEP_SUMMARY", (out / "report.md").read_text(encoding="utf-8"))
        if report["first"] and (marked := annotation(report["first"])):
            print(marked)
    return status


if __name__ == "__main__":
    sys.exit({"key": key, "judge": judge}[sys.argv[1]]())
