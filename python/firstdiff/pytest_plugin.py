"""Fixtures and markers for testing an engine with pytest, which finds this module by itself."""

import contextlib
import ctypes
import functools
import itertools
import shutil
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

import firstdiff

from ._pytest_parts import PART, Merging, Part, attach, folder_name, part_id

# A fixed list, so that a release with a new family does not fail an engine that lacks it.
_DEFAULT_FAMILIES = (
    "qwen3_5",
    "rwkv6qwen2",
    "qwen3",
    "qwen2",
    "llama",
    "granitemoehybrid",
    "lfm2",
    "rwkv7",
    "qwen3_5_moe",
)

_DEFAULT_PARTS = 4

_FOLDER = pytest.StashKey[Path]()
_FAILED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("firstdiff")
    for what, default in (
        ("model", "a fixed list of nine tiny presets"),
        ("scenario", "each one of the set all"),
    ):
        about = f"for the fixture firstdiff_{what}; by default, {default}"
        group.addoption(
            f"--firstdiff-{what}", action="append", metavar=what.upper(), help=f"a {what} {about}"
        )
        parser.addini(f"firstdiff_{what}s", f"{what}s {about}", type="args")
    about = f"the number of shares for the fixture firstdiff_part; by default, {_DEFAULT_PARTS}"
    group.addoption("--firstdiff-parts", metavar="N", help=about)
    parser.addini("firstdiff_parts", about)
    group.addoption(
        "--firstdiff-reports",
        metavar="DIR",
        help="where merged reports and the files of failed tests are kept; by default, firstdiff-reports",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "firstdiff(models=, scenarios=, parts=): "
        "the values of firstdiff_model and firstdiff_scenario, and the number of firstdiff_part's",
    )
    config.addinivalue_line("markers", "firstdiff_gpu: skips the test where there is no NVIDIA GPU")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Merging(config, lambda: _reports(config)), "firstdiff-merging")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    markers = list(metafunc.definition.iter_markers("firstdiff"))
    if any(marker.args or marker.kwargs.keys() - {"models", "scenarios", "parts"} for marker in markers):
        pytest.fail("the firstdiff marker takes only models=, scenarios= and parts=", pytrace=False)
    for what in ("model", "scenario"):
        if f"firstdiff_{what}" not in metafunc.fixturenames:
            continue
        marked = [marker.kwargs[f"{what}s"] for marker in markers if f"{what}s" in marker.kwargs]
        values = (
            (marked and marked[0])
            or metafunc.config.getoption(f"firstdiff_{what}")
            or metafunc.config.getini(f"firstdiff_{what}s")
            or _defaults(what)
        )
        if isinstance(values, str | Path | firstdiff.Scenario):
            values = [values]
        metafunc.parametrize(f"firstdiff_{what}", values, indirect=True, ids=_name)
    if "firstdiff_part" in metafunc.fixturenames:
        count = _part_count(metafunc.config, markers)
        shares = [(index + 1, count) for index in range(count)]
        metafunc.parametrize("firstdiff_part", shares, indirect=True, ids=part_id)


def _part_count(config: pytest.Config, markers: list[pytest.Mark]) -> int:
    given = [marker.kwargs["parts"] for marker in markers if "parts" in marker.kwargs]
    given.append(config.getoption("firstdiff_parts") or config.getini("firstdiff_parts") or _DEFAULT_PARTS)
    if not str(given[0]).isdecimal() or int(given[0]) < 1:
        pytest.fail(f"firstdiff's number of parts must be 1 or more, not {given[0]!r}", pytrace=False)
    return int(given[0])


def _defaults(what: str) -> list[str]:
    if what == "scenario":
        return firstdiff.scenarios()
    return [f"tiny:{family}" for family in _DEFAULT_FAMILIES]


def _name(value: object) -> str:
    return value.name if isinstance(value, firstdiff.Scenario | Path) else str(value)


@pytest.fixture
def firstdiff_model(request: pytest.FixtureRequest) -> Any:
    """Each model in turn."""
    return request.param


@pytest.fixture
def firstdiff_scenario(request: pytest.FixtureRequest) -> Any:
    """Each scenario in turn."""
    return request.param


@pytest.fixture
def firstdiff_part(request: pytest.FixtureRequest) -> Part:
    """Each share of a trace in turn. The results of its method `check` are merged when all have run."""
    part = request.node.stash[PART] = Part(*request.param)
    return part


@pytest.fixture
def firstdiff_run(request: pytest.FixtureRequest) -> Iterator[Callable[..., firstdiff.Report]]:
    """firstdiff.run, but it keeps the files if the test fails, and skips what the engine cannot run."""
    node = request.node
    folder = node.stash[_FOLDER] = _reports(request.config) / folder_name(node.nodeid, node.name)
    node.stash[_FAILED] = False
    shutil.rmtree(folder, ignore_errors=True)
    numbers = itertools.count()

    def run(*args: Any, **options: Any) -> firstdiff.Report:
        __tracebackhide__ = True
        options.setdefault("out", folder / str(next(numbers)))
        report = firstdiff.run(*args, **options)
        if not options.get("require_all") and all(s.verdict == "skipped" for s in report.scenarios):
            pytest.skip(report.scenarios[0].reason or "")
        return report

    yield run
    if not node.stash[_FAILED]:
        shutil.rmtree(folder, ignore_errors=True)


def _reports(config: pytest.Config) -> Path:
    chosen = config.getoption("firstdiff_reports")
    return config.invocation_params.dir / str(chosen) if chosen else config.rootpath / "firstdiff-reports"


# The older kind of wrapper, since this module must load in whatever pytest is installed beside it.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    attach(item, report)
    if report.failed and _FOLDER in item.stash and item.stash[_FOLDER].exists():
        item.stash[_FAILED] = True
        folder = item.stash[_FOLDER]
        lines = [f"traces and reports are in {folder}", *map(str, sorted(folder.glob("*/report.html")))]
        report.sections.append(("firstdiff", "\n".join(lines)))


def pytest_sessionfinish(session: pytest.Session) -> None:
    # Under xdist, only the controller knows that no test is about to write there.
    if not hasattr(session.config, "workerinput") and not session.config.getoption("firstdiff_reports"):
        with contextlib.suppress(OSError):
            _reports(session.config).rmdir()


@functools.cache
def _why_no_gpu() -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "the driver's libcuda.so.1 is not installed"
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return f"the driver finds none (CUDA status {status})" if status or count.value == 0 else None


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("firstdiff_gpu") and (why := _why_no_gpu()):
            item.add_marker(pytest.mark.skip(reason=f"needs an NVIDIA GPU: {why}"))
