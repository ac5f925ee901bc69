"""The commands, as functions. Each keyword is the option of the same name."""

import dataclasses
import inspect
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from . import _native
from ._engine import EngineFactory, Precision
from ._errors import EngineError, InputError
from ._host import Host, is_python_engine
from ._report import Report, Waiver, WeightsReport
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
    layers: str | Iterable[int] | None = None,
    stages: str | Iterable[str] | None = None,
    states_every: int = 1,
    out: StrPath | None = None,
) -> Report:
    """Runs an engine beside the reference, and judges it.

    `model` is a Hugging Face folder, a GGUF file or a preset. `engine` is anything that `--engine` takes, or
    a class or function that makes an Engine from an EngineConfig. `out` keeps the traces and the reports.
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
    layers: str | Iterable[int] | None = None,
    stages: str | Iterable[str] | None = None,
    states_every: int = 1,
) -> Trace:
    """Runs one engine and writes its trace to the file `out`.

    If a step fails, the file holds the steps before it, and EngineError is raised. Such a trace does not
    replace a whole one, but goes beside it as NAME.failed.h5.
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
    texts, _ = _call(_native.judge, "check", options, ["trace"])
    return Report(*texts, None)


def diff(
    a: StrPath,
    b: StrPath,
    *,
    atol: float = 0,
    rtol: float = 0,
    model: StrPath | None = None,
    out: StrPath | None = None,
) -> Report:
    """Finds the first tensor of the trace `b` that is further than atol + rtol × |a| from that of `a`."""
    options = dict(locals())
    texts, _ = _call(_native.judge, "diff", options, ["a", "b"])
    return Report(*texts, None)


def weights(a: StrPath, b: StrPath) -> WeightsReport:
    """Compares two checkpoints of one model, such as a Hugging Face folder and its GGUF conversion."""
    texts, _ = _call(_native.weights, "weights", {"a": a, "b": b}, ["a", "b"])
    return WeightsReport(*texts, None)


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
    _call(
        _native.make_model,
        "make-model",
        {"preset": preset, "folder": folder, "seed": seed},
        ["preset", "folder"],
    )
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
    positional: Iterable[str] = (),
) -> tuple[_Result, BaseException | None]:
    """Returns the job's result, and the first exception of a Python engine."""
    try:
        return _start(job, command, options, positional)
    except (InputError, TypeError):
        # The job withdraws an earlier verdict when it fails, but here it may not have begun.
        if (
            command in ("run", "check", "diff")
            and isinstance(out := options.get("out"), str | os.PathLike)
            and out
        ):
            _native.withdraw_reports(os.fsencode(out))
        raise


def _start(
    job: Callable[[list[bytes], Host], _Result],
    command: str,
    options: dict[str, Any],
    positional: Iterable[str],
) -> tuple[_Result, BaseException | None]:
    engine = options.get("engine", "")
    options = {name: list(value) if isinstance(value, Iterator) else value for name, value in options.items()}
    host = Host(engine if callable(engine) else None, _as_python(command, options))
    paths = [os.fspath(options.pop(name)) for name in positional]
    if callable(engine):
        options["engine"] = getattr(engine, "__qualname__", "a Python engine")
    elif not isinstance(engine, str | os.PathLike):
        raise TypeError(
            f"engine must be a name, a path, or a class or function that makes one, not {engine!r}"
        )
    if options.get("timeout") is not None and (callable(engine) or is_python_engine(os.fspath(engine))):
        raise InputError(
            "timeout cannot stop a Python engine, which runs in this process; leave it out, or use the "
            "command `firstdiff run --engine module:Class --timeout SECONDS`"
        )
    with tempfile.TemporaryDirectory() as scratch:
        words = ["firstdiff", command]
        for name, value in options.items():
            words += _spell(name, value, Path(scratch))
        if paths:
            words += ["--", *paths]
        if any("\0" in word for word in words):
            raise InputError("an argument has a NUL character")
        try:
            return job([os.fsencode(word) for word in words], host), host.exception
        except InputError as error:
            error.args = (str(error).replace(scratch + os.sep, ""),)
            raise
        except EngineError as error:
            raise error from host.exception


def _as_python(command: str, options: dict[str, Any]) -> str:
    """The call that reproduces a job, since a command line cannot name an engine that is an object."""

    def source(value: Any) -> str:
        if isinstance(value, os.PathLike):
            return repr(os.fspath(value))
        return getattr(value, "__qualname__", None) or repr(
            value.tolist() if hasattr(value, "tolist") else value
        )

    function = globals()[command.replace("-", "_")]
    defaults = {name: source(each.default) for name, each in inspect.signature(function).parameters.items()}
    given = [f"{k}={text}" for k, v in options.items() if k != "out" and (text := source(v)) != defaults[k]]
    return f"firstdiff.{function.__name__}({', '.join(given)})"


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
    if name == "tokens" or (name in ("layers", "stages") and not isinstance(value, str)):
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
