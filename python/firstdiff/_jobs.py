"""The commands, as functions. Each keyword is the option of the same name."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from . import _native
from ._engine import EngineFactory, Precision
from ._errors import EngineError, InputError
from ._host import Host
from ._report import Report, Waiver
from ._scenario import Scenario
from ._trace import Trace

StrPath = str | os.PathLike[str]
_Result = TypeVar("_Result")


def run(
    model: StrPath,
    engine: StrPath | EngineFactory = "auto",
    *,
    scenario: StrPath | Scenario = "basic",
    precision: Precision = "bf16",
    tokens: Iterable[int] | None = None,
    decode: int | None = None,
    seed: int = 0,
    fault: str | None = None,
    timeout: float | None = None,
    engine_options: Mapping[str, str] | None = None,
    conventions: Iterable[str] = (),
    no_conventions: bool = False,
    waivers: StrPath | Iterable[Waiver] = (),
    max_kl: float | None = None,
    require_all: bool = False,
    out: StrPath | None = None,
) -> Report:
    """Runs an engine beside the reference, and judges it.

    `model` is a Hugging Face folder, a GGUF file or a preset. `engine` is anything that `--engine` takes, or
    a class or function that makes an Engine from an EngineConfig. `out` keeps the traces and the report.
    """
    options = dict(locals())
    texts, exception = _call(_native.judge, "run", options)
    return Report(*texts, exception)


def record(
    model: StrPath,
    engine: StrPath | EngineFactory = "auto",
    *,
    out: StrPath,
    scenario: StrPath | Scenario = "basic",
    precision: Precision = "bf16",
    tokens: Iterable[int] | None = None,
    decode: int | None = None,
    seed: int = 0,
    fault: str | None = None,
    timeout: float | None = None,
    engine_options: Mapping[str, str] | None = None,
) -> Trace:
    """Runs one engine and writes its trace to the file `out`.

    If the engine fails, the file holds the steps before that, and EngineError is raised.
    """
    options = dict(locals())
    failure, exception = _call(_native.record, "record", options)
    if failure:
        raise EngineError(failure) from exception
    return Trace(out)


def check(
    model: StrPath,
    trace: StrPath,
    *,
    conventions: Iterable[str] = (),
    no_conventions: bool = False,
    waivers: StrPath | Iterable[Waiver] = (),
    max_kl: float | None = None,
    out: StrPath | None = None,
) -> Report:
    """Judges a trace file or a dump folder."""
    options = dict(locals())
    texts, _ = _call(_native.judge, "check", options, [options.pop("trace")])
    return Report(*texts, None)


def shrink(
    model: StrPath,
    engine: StrPath | EngineFactory = "auto",
    *,
    scenario: StrPath | Scenario = "basic",
    precision: Precision = "bf16",
    tokens: Iterable[int] | None = None,
    decode: int | None = None,
    seed: int = 0,
    fault: str | None = None,
    timeout: float | None = None,
    engine_options: Mapping[str, str] | None = None,
    conventions: Iterable[str] = (),
    no_conventions: bool = False,
    waivers: StrPath | Iterable[Waiver] = (),
) -> Scenario | None:
    """A minimal scenario that diverges at the same tensor and with the same cause. None if the run passes."""
    options = dict(locals())
    text, _ = _call(_native.shrink, "shrink", options)
    return None if text is None else Scenario("shrunk", **json.loads(text))


def make_model(preset: str, folder: StrPath, *, seed: int = 0) -> Path:
    """Writes a random checkpoint into a new or empty folder, and returns the folder."""
    _call(_native.make_model, "make-model", {"seed": seed}, [preset, folder])
    return Path(folder)


def models() -> list[str]:
    """The names of the presets."""
    return _native.models()


def scenarios() -> list[str]:
    """The names of the built-in scenarios."""
    return _native.scenarios()


def _call(
    job: Callable[[list[bytes], Host], _Result],
    command: str,
    options: dict[str, Any],
    subjects: Iterable[StrPath] = (),
) -> tuple[_Result, BaseException | None]:
    """Returns the job's result, and the first exception of a Python engine."""
    engine = options.get("engine", "")
    host = Host(engine if callable(engine) else None)
    if callable(engine):
        options["engine"] = getattr(engine, "__qualname__", "a Python engine")
    elif not isinstance(engine, str | os.PathLike):
        raise TypeError(
            f"engine must be a name, a path, or a class or function that makes one, not {engine!r}"
        )
    with tempfile.TemporaryDirectory() as scratch:
        words = ["firstdiff", command]
        for name, value in options.items():
            words += _spell(name, value, Path(scratch))
        if paths := [os.fspath(subject) for subject in subjects]:
            words += ["--", *paths]
        if any("\0" in word for word in words):
            raise InputError("an argument has a NUL character")
        try:
            return job([os.fsencode(word) for word in words], host), host.exception
        except InputError as error:
            error.args = (str(error).replace(scratch + os.sep, ""),)
            raise


def _spell(name: str, value: Any, scratch: Path) -> list[str]:
    """One keyword, as the command line has it."""
    option = "--" + name.replace("_", "-")
    if value is None or value is False:
        return []
    if value is True:
        return [option]
    if name == "engine_options":
        return [f"--engine-option={key}={setting}" for key, setting in value.items()]
    if name == "conventions":
        return [f"--convention={each}" for each in ([value] if isinstance(value, str) else value)]
    if name == "tokens":
        value = f"[{','.join(map(str, value.tolist() if hasattr(value, 'tolist') else value))}]"
    elif isinstance(value, Scenario):
        value.write(file := scratch / f"{value.name}.json")
        value = file
    elif name == "waivers" and not isinstance(value, str | os.PathLike):
        items = [{k: v for k, v in dataclasses.asdict(each).items() if v is not None} for each in value]
        value = scratch / "waivers"
        value.write_text(json.dumps({"waivers": items}))
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if not text:
        raise InputError(f"{name} is empty")
    return [f"{option}={text}"]
