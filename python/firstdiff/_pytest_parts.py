"""The parts of one trace as tests of their own, whose results are merged where pytest was started.

A part's JSON report travels as an attribute of its test's report. pytest-xdist sends those to the controller,
so a worker needs no disk in common with it.
"""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

import firstdiff


def folder_name(nodeid: str, name: str) -> str:
    """A name for a test's folder that no other test has."""
    digest = hashlib.sha256(nodeid.encode()).hexdigest()[:8]
    return re.sub(r"[^\w.-]+", "-", name).strip("-")[:100] + f"-{digest}"


@dataclasses.dataclass
class Part:
    """What the fixture firstdiff_part gives: share `index` of `count`, counted from 1."""

    index: int
    count: int
    _documents: list[str] = dataclasses.field(default_factory=list, repr=False)

    def check(self, *args: Any, **options: Any) -> firstdiff.Report:
        """firstdiff.check on this share of a trace. The result also goes into the merged report."""
        __tracebackhide__ = True
        report = firstdiff.check(*args, part=(self.index, self.count), **options)
        self._documents.append(report.json)
        return report


PART = pytest.StashKey[Part]()


def part_id(share: tuple[int, int]) -> str:
    return "part{}of{}".format(*share)


def attach(item: pytest.Item, report: pytest.TestReport) -> None:
    """Tells the controller of a part's test. The report of its setup arrives even if the worker then dies."""
    share = getattr(getattr(item, "callspec", None), "params", {}).get("firstdiff_part")
    if share is None:
        return
    before, _, after = item.nodeid.rpartition(part_id(share))
    documents = item.stash[PART]._documents if PART in item.stash and report.when == "call" else []
    told = {"test": f"{before}merged{after}", "index": share[0], "count": share[1], "documents": documents}
    report.firstdiff_part = told  # type: ignore[attr-defined]


@dataclasses.dataclass
class _Parts:
    """Those of one test."""

    count: int
    documents: dict[int, list[str]] = dataclasses.field(default_factory=dict)  # by part, one for each check
    ran: bool = False  # not every one was skipped
    expects_failure: bool = False


class Merging:
    """A plugin for the controller, or for the only process."""

    def __init__(self, config: pytest.Config, folder: Callable[[], Path]) -> None:
        self._config, self._folder = config, folder
        self._tests: dict[str, _Parts] = {}
        self._by_nodeid: dict[str, _Parts] = {}
        self._passed: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if told := getattr(report, "firstdiff_part", None):
            parts = self._by_nodeid[report.nodeid] = self._tests.setdefault(
                told["test"], _Parts(told["count"])
            )
            if report.when == "call":
                parts.documents[told["index"]] = told["documents"]
        if known := self._by_nodeid.get(report.nodeid):
            known.expects_failure |= hasattr(report, "wasxfail")
            known.ran |= report.failed or (report.when == "call" and (report.passed or known.expects_failure))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, None]:
        outcome = yield
        if outcome.excinfo and outcome.excinfo[0] is KeyboardInterrupt:
            return
        for test, parts in self._tests.items():
            checks = max(map(len, parts.documents.values()), default=0)
            for check in range(max(checks, 1) if parts.ran else 0):
                if why := self._merge(test, parts, check):
                    self._fail(test, why)

    def _merge(self, test: str, parts: _Parts, check: int) -> str | None:
        """Why the parts' checks with this number are no pass, if they are not."""
        documents = {index: each[check] for index, each in parts.documents.items() if check < len(each)}
        missing = [str(index) for index in range(1, parts.count + 1) if index not in documents]
        lack = f"no result came from part {', '.join(missing)} of {parts.count}\n" * bool(missing)
        out = self._folder() / folder_name(test, test.rpartition("::")[2]) / str(check)
        try:
            report = firstdiff.merge(
                [firstdiff.Report(text, "", None) for text in documents.values()], out=out
            )
        except (firstdiff.InputError, OSError) as error:
            return f"{lack}{error}"
        if not missing and (report or (parts.expects_failure and report.first)):
            self._passed.append(f"{test}: {report.verdict}, in {out / 'report.html'}")
            return None
        facts, _, verdict = str(report).rpartition("\n\n")
        return f"{lack}{verdict}\n\n{facts}"

    def _fail(self, test: str, why: str) -> None:
        """As a test of its own, so that it is in the summary, the exit status and a JUnit file."""
        location = (test.partition("::")[0], None, test.rpartition("::")[2])
        for when in ("call", "teardown"):
            failed = when == "call"
            self._config.hook.pytest_runtest_logreport(
                report=pytest.TestReport(
                    test, location, {}, "failed" if failed else "passed", why if failed else None, when
                )
            )

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._passed:
            terminalreporter.section("firstdiff")
            terminalreporter.write_line("\n".join(self._passed))
