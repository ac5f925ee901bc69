"""Turns what prove.py's commands printed into rows of its table."""

import json
import math
import re
from dataclasses import astuple, dataclass
from typing import Any, Literal

# On a GPU these two are undefined behaviour, which only the emulator turns into a known symptom.
EMULATOR_ONLY_FAULTS = {"missing-barrier", "last-tile-overrun"}
# The exit status of peer.py on a machine that has no PyTorch, or no transformers that will do.
ABSENT = 77
MOST_NAMES = 6

Verdict = Literal["ok", "FAILED", "MISSED", "CUT OFF", "not run"]  # MISSED is for a speed target


@dataclass
class Row:
    check: str
    verdict: Verdict
    result: str


@dataclass
class Outcome:
    status: int | None  # None if it was stopped, or there was no time to start it
    out: str
    err: str

    def trouble(self) -> str:
        if self.status is None:
            return "there was no time to finish"
        last = (self.err.strip() or self.out.strip()).rpartition("\n")[2]
        return f"exit status {self.status}: {last[:240]}"

    def json(self) -> Any:
        try:
            return json.loads(re.sub(r"-NaN\b", "NaN", self.out))
        except ValueError:
            return None

    def no_result(self, check: str) -> Row:
        """The row of a command that did not give what it should have."""
        verdicts: dict[int | None, Verdict] = {None: "CUT OFF", ABSENT: "not run"}
        return Row(check, verdicts.get(self.status, "FAILED"), self.trouble())


def verdict(passed: bool) -> Verdict:
    return "ok" if passed else "FAILED"


def listed(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
    return ", ".join(names[:MOST_NAMES]) + more


def tests_row(check: str, outcome: Outcome) -> Row:
    """Of a GoogleTest program. It names the tests that failed, and one that began but did not end."""
    states = {
        name: state
        for state, name in re.findall(r"\[ +(RUN|OK|FAILED|SKIPPED) +\] (\w[\w/]*\.[\w/]+)", outcome.out)
    }
    passed, failed, running = ([n for n in states if states[n] == each] for each in ("OK", "FAILED", "RUN"))
    result = f"{len(passed)} passed"
    result += f"; failed: {listed(failed)}" if failed else ""
    result += f"; stopped in {running[0]}" if running else ""
    if failed:
        return Row(check, "FAILED", result)
    if outcome.status != 0:
        return Row(check, outcome.no_result(check).verdict, f"{result}; {outcome.trouble()}")
    return Row(check, verdict(bool(passed)), result)


def listing_row(check: str, outcome: Outcome) -> Row:
    """Of a GoogleTest program that only lists its tests, which shows that the filter still finds some."""
    if outcome.status != 0:
        return outcome.no_result(check)
    count = len(re.findall(r"^  \w", outcome.out, re.M))
    return Row(check, "not run" if count else "FAILED", f"tests listed: {count}")


def sanitizer_row(check: str, outcome: Outcome) -> Row:
    text = outcome.out + outcome.err
    if "Device not supported" in text:
        return Row(check, "not run", "compute-sanitizer does not support this device")
    tests = tests_row(check, outcome)
    if error := re.search(r"^========= ((?:Invalid|Error:|Barrier|Program hit).*)", text, re.M):
        return Row(check, "FAILED", f"{error[1]}; {tests.result}")
    summary = re.search(r"(?:ERROR|RACECHECK) SUMMARY: (.*)", text)
    result = f"{summary[1] if summary else 'no summary'}; {tests.result}"
    return Row(check, verdict(summary is not None) if tests.verdict == "ok" else tests.verdict, result)


def report_row(check: str, outcome: Outcome) -> Row:
    """Of `firstdiff run` or `check`."""
    if not (report := outcome.json()) or "scenarios" not in report:
        return outcome.no_result(check)
    scenarios = report["scenarios"]
    bad = [each["name"] for each in scenarios if each["verdict"] != "pass"]
    result = (
        f"{len(scenarios) - len(bad)} of {len(scenarios)} scenarios passed on {report['engine']['device']}"
    )
    if worst := report["worst_passing"]:
        result += f", worst score {worst['score']:.2f}"
    if first := report["first"]:
        layer = "" if first["layer"] is None else f"layers.{first['layer']}."
        result += f"; {listed(bad)} did not: step {first['step']}, {layer}{first['stage'] or 'no tensor'}, "
        result += f"{first['cause']}: {first['message']}"
    elif bad:
        result += f"; {listed(bad)} did not: {report['reason']}"
    return Row(check, verdict(outcome.status == 0 and bool(scenarios)), result)


def selftest_row(check: str, outcome: Outcome) -> Row:
    """It asks for no false alarm and no wrong cause, and in f32 for every fault to be placed."""
    if not (report := outcome.json()) or "precisions" not in report:
        return outcome.no_result(check)
    ((precision, card),) = report["precisions"].items()
    faults = [fault for fault in card["faults"] if fault["name"] not in EMULATOR_ONLY_FAULTS]
    unplaced = [fault["name"] for fault in faults if not fault["placed_exactly"]]
    wrong = [fault["name"] for fault in faults if fault["cause_wrong"]]
    result = f"{len(faults) - len(unplaced)} of {len(faults)} placed, {card['false_alarms']} false alarms"
    result += f"; not placed: {listed(unplaced)}" if unplaced else ""
    result += f"; wrong cause: {listed(wrong)}" if wrong else ""
    return Row(
        check, verdict(not (wrong or card["false_alarms"] or (precision == "f32" and unplaced))), result
    )


def benchmark_runs(outcome: Outcome) -> dict[str, Any]:
    """By the end of each name: `decode`, or `decode/layers.0.scan`. A model that did not load is `""`."""
    runs = (outcome.json() or {}).get("benchmarks", [])
    return {"/".join(run["name"].partition("/iterations:")[0].split("/")[2:]): run for run in runs}


def against(check: str, value: float, least: float | None, result: str) -> Row:
    if math.isnan(value):
        return Row(check, "not run", "the emulator is not timed")
    return Row(check, "ok" if least is None or value >= least else "MISSED", result)


def pass_rows(check: str, outcome: Outcome, targets: dict[str, float]) -> list[Row]:
    """Of engine_bench's whole passes for one model. A target is a share of the phase's ceiling."""
    runs, rows = benchmark_runs(outcome), []
    for phase, share, unit, ceiling in (
        ("decode", "of_copy", "GB/s", "copy"),
        ("prefill", "of_gemm", "TFLOP/s", "bf16 GEMM"),
    ):
        name, least = f"{check} {phase}", targets.get(phase)
        if not (run := runs.get(phase)):
            rows.append(outcome.no_result(name))
        elif run.get("error_occurred"):
            rows.append(Row(name, "FAILED", run["error_message"]))
        else:
            result = f"{run['tokens/s']:.0f} tokens/s, {run[unit]:.0f} {unit}"
            if math.isnan(run[share]) and not math.isnan(run[unit]):
                rows.append(Row(name, "FAILED", f"{result}; the {ceiling} rate could not be measured"))
                continue
            most = outcome.json()["context"][f"{ceiling} {unit}"]
            result += f": {run[share]:.1%} of the {ceiling} rate of {most}"
            rows.append(against(name, run[share], least, result + (f"; target {least:.0%}" if least else "")))
    return rows


def operations_row(check: str, outcome: Outcome) -> Row:
    """Of engine_bench's single operations. Their figures stay in the log."""
    if not (runs := benchmark_runs(outcome)):
        return outcome.no_result(check)
    lost = [name for name, run in runs.items() if run.get("error_occurred")]
    result = f"{len(runs) - len(lost)} operations ran"
    result += f"; {listed(lost)} did not: {runs[lost[0]]['error_message']}" if lost else ""
    return Row(check, verdict(not lost), result)


def peer_rows(check: str, peer: Outcome, engine: dict[str, Any]) -> list[Row]:
    """Of transformers' speed, beside the engine's `benchmark_runs` if there are any."""
    if peer.status != 0 or not (theirs := peer.json()):
        return [peer.no_result(check)]
    rows = []
    for phase, least in (("decode", 3), ("prefill", 1)):
        name, result = f"{check} {phase}", f"version {theirs['version']} has {theirs[phase]:.0f} tokens/s"
        if ours := engine.get(phase, {}).get("tokens/s"):
            ratio = ours / theirs[phase]
            rows.append(
                against(name, ratio, least, f"{result}, the engine {ratio:.2f} times that; target {least}")
            )
        else:
            rows.append(Row(name, "not run", f"{result}, and the engine's speed was not measured"))
    return rows


def table(rows: list[Row]) -> str:
    lines = [("Check", "Verdict", "Result"), ("---",) * 3, *map(astuple, rows)]
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)
