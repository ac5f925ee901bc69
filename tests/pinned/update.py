"""Measures the pinned outcomes again, and rewrites the two files beside this one.

Run it after a change that is meant to move them, and read the diff. To pin another clean run, first add a
line with its model, precision and scenario to clean.txt.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent


def run(program: Path, *words: str) -> Any:
    command = [str(program), *words, "--engine", "cuda-sim", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if not done.stdout:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def fault_rows(program: Path, precision: str) -> list[list[str]]:
    rows = []
    for fault in run(program, "selftest", "--precision", precision)["precisions"][precision]["faults"]:
        first = fault["first"] or {"cause": "missed"}
        found = [
            "-" if first.get(key) is None else str(first[key]) for key in ("step", "layer", "stage", "cause")
        ]
        rows.append([fault["name"], precision, *found])
    return rows


def clean_row(program: Path, model: str, precision: str, scenario: str) -> list[str]:
    with tempfile.TemporaryDirectory() as out:  # only the file lists every tensor
        run(program, "run", "--model", model, "--precision", precision, "--scenario", scenario, "--out", out)
        report = json.loads(Path(out, "report.json").read_text())
    if report["verdict"] != "pass":
        raise SystemExit(f"{model} {precision} {scenario} does not pass, so it cannot be pinned")
    mean = statistics.fmean(tensor["score"] for tensor in report["tensors"])
    figures = [
        f"{mean:.3f}",
        f"{report['worst_passing']['score']:.2f}",
        f"{report['sensitivity']['typical']:.3g}",
    ]
    return [model, precision, scenario, str(report["compared"]), *figures]


def write(name: str, heading: str, rows: list[list[str]]) -> None:
    rows = [f"#{heading}".split(), *rows]
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    ]
    (HERE / name).write_text("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, nargs="?", default=HERE.parents[1] / "build/bin/firstdiff")
    parser.add_argument("--only", choices=["faults", "clean"])
    arguments = parser.parse_args()
    program = arguments.program
    runs = [line.split()[:3] for line in (HERE / "clean.txt").read_text().splitlines()[1:]]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if arguments.only != "clean":
            faults = pool.map(lambda precision: fault_rows(program, precision), ["f32", "f16", "bf16"])
            write(
                "faults.txt",
                "fault precision step layer stage cause",
                sorted(row for rows in faults for row in rows),
            )
        if arguments.only != "faults":
            clean = pool.map(lambda cell: clean_row(program, *cell), runs)
            write("clean.txt", "model precision scenario tensors mean worst sensitivity", list(clean))


if __name__ == "__main__":
    main()
