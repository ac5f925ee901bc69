"""Turns what prove.py's commands printed into rows of its table."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

# On a GPU these two are undefined behaviour, which only the emulator turns into a known symptom.
EMULATOR_ONLY_FAULTS = {"missing-barrier", "last-tile-overrun"}


@dataclass
class Row:
    check: str
    target: str
    result: str
    verdict: str  # ok, FAILED, MISSED (a speed target), or not run


@dataclass
class Outcome:
    status: int | None  # None if it ran out of time
    out: str
    err: str

    def trouble(self) -> str:
        if self.status is None:
            return "ran out of time"
        last = (self.err.strip() or self.out.strip()).rpartition("\n")[2]
        return f"exit status {self.status}: {last[:160]}"

    def json(self) -> Any:
        try:
            return json.loads(re.sub(r"-NaN\b", "NaN", self.out))
        except ValueError:
            return None


def verdict(passed: bool) -> str:
    return "ok" if passed else "FAILED"


def tests_row(check: str, outcomes: list[Outcome]) -> Row:
    passed = sum(each.out.count("[       OK ]") for each in outcomes)
    bad = [each for each in outcomes if each.status != 0]
    failed = {name for each in bad for name in re.findall(r"^\[  FAILED  \] (\w[\w/.]+)", each.out, re.M)}
    detail = f"; {len(failed)} failed" if failed else "".join(f"; {each.trouble()}" for each in bad[:1])
    return Row(check, "all pass", f"{passed} passed{detail}", verdict(passed > 0 and not bad))


def scenarios_row(check: str, outcomes: list[Outcome]) -> Row:
    reports = [each.json() or {} for each in outcomes]
    verdicts = [scenario["verdict"] for report in reports for scenario in report.get("scenarios", [])]
    bad = [(each, report) for each, report in zip(outcomes, reports, strict=True) if each.status != 0]
    result = f"{verdicts.count('pass')} of {len(verdicts)} passed"
    for each, report in bad[:1]:
        first = report.get("first")
        result += (
            f"; {first['scenario']}: {first['cause']} at {first['stage']}" if first else f"; {each.trouble()}"
        )
    return Row(check, "all pass", result, verdict(bool(verdicts) and not bad))


def selftest_row(check: str, outcomes: list[Outcome]) -> Row:
    target = "no false alarm or wrong cause; in f32, every fault placed"
    if not (report := outcomes[0].json()) or "precisions" not in report:
        return Row(check, target, outcomes[0].trouble(), "FAILED")
    ((precision, card),) = report["precisions"].items()
    faults = [fault for fault in card["faults"] if fault["name"] not in EMULATOR_ONLY_FAULTS]
    placed, wrong = (sum(fault[key] for fault in faults) for key in ("placed_exactly", "cause_wrong"))
    sound = not wrong and not card["false_alarms"] and (precision != "f32" or placed == len(faults))
    result = f"{placed} of {len(faults)} placed, {wrong} wrong causes, {card['false_alarms']} false alarms"
    return Row(check, target, result, verdict(sound))


def sanitizer_row(check: str, outcomes: list[Outcome]) -> Row:
    text = outcomes[0].out + outcomes[0].err
    if "Device not supported" in text:
        return Row(check, "no errors", "it does not support this device", "not run")
    summary = re.search(r"(?:ERROR|RACECHECK) SUMMARY: (.*)", text)
    tests = tests_row(check, outcomes)
    result = f"{summary[1] if summary else 'no summary'}; {tests.result}"
    return Row(check, "no errors", result, verdict(tests.verdict == "ok" and summary is not None))


def speed_rows(engine: Outcome, peer: Outcome) -> list[Row]:
    """The models are named bf16 and q4_0. An emulated figure is NaN."""
    if engine.status != 0 or not (report := engine.json()):
        return [Row("Benchmarks", "run", engine.trouble(), "FAILED")]
    runs = {"/".join(each["name"].split("/")[:3]): each for each in report["benchmarks"]}

    def against(check: str, target: str, least: float, value: float, result: str) -> Row:
        if math.isnan(value):
            return Row(check, target, "emulated, so not timed", "not run")
        return Row(check, target, result, "ok" if value >= least else "MISSED")

    rows = []
    for check, run, share, least in (
        ("Decode, bf16", runs["model/bf16/decode"], "of_copy", 0.70),
        ("Decode, Q4_0", runs["model/q4_0/decode"], "of_copy", 0.50),
        ("Prefill, bf16", runs["model/bf16/prefill"], "of_gemm", 0.45),
    ):
        unit, ceiling = ("GB/s", "copy") if share == "of_copy" else ("TFLOP/s", "bf16 GEMM")
        result = (
            f"{run[share]:.1%}: {run[unit]:.0f} of {report['context'][f'{ceiling} {unit}']} {unit}, "
            f"{run['tokens/s']:.0f} tokens/s"
        )
        rows.append(against(check, f"{least:.0%} of {ceiling}", least, run[share], result))

    theirs = peer.json() if peer.status == 0 else None
    for phase, least in (("decode", 3), ("prefill", 1)):
        check, target = f"{phase.capitalize()} beside transformers", f"{least:.1f} times"
        if not theirs:
            rows.append(Row(check, target, f"transformers did not run, {peer.trouble()}", "not run"))
            continue
        ratio = runs[f"model/bf16/{phase}"]["tokens/s"] / theirs[phase]
        result = f"{ratio:.2f} times its {theirs[phase]:.0f} tokens/s (version {theirs['version']})"
        rows.append(against(check, target, least, ratio, result))
    return rows


def table(rows: list[Row]) -> str:
    cells = [["Check", "Target", "Result", "Verdict"], *(list(vars(row).values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in cells)
