"""The commands, as functions. Each keyword is the option of the same name."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from . import _native
from ._call import calling, encoded
from ._engine import EngineFactory, Precision
from ._errors import EngineError
from ._report import Report, Waiver, WeightsReport
from ._scenario import Scenario
from ._trace import Trace

StrPath = str | os.PathLike[str]
Numbers = str | int | Iterable[int]  # a text is as the option takes it, such as "0,3-5,9-"
Module = Callable[..., Any]  # a torch.nn.Module, or a class or function that makes one


def run(
    model: StrPath | Module,
    engine: StrPath | EngineFactory = "auto",
    *,
    reference: str | Module = "auto",
    trust_remote_code: bool = False,
    scenario: StrPath | Scenario = "basic",
    precision: Precision = "bf16",
    tokens: Iterable[int] | None = None,
    prompt: str | None = None,
    chat: bool = False,
    tokenizer: StrPath | None = None,
    decode: int | None = None,
    seed: int = 0,
    fault: str | None = None,
    timeout: float | None = None,
    engine_options: Mapping[str, str] | None = None,
    conventions: Iterable[str] = (),
    no_conventions: bool = False,
    waivers: StrPath | Iterable[Waiver] = (),
    mapping: StrPath | Mapping[str, Any] | None = None,
    max_kl: float | None = None,
    require_all: bool = False,
    layers: str | Iterable[int] | None = None,
    stages: str | Iterable[str] | None = None,
    states_every: int = 1,
    steps: Numbers | None = None,
    last: int | None = None,
    out: StrPath | None = None,
) -> Report:
    """Runs an engine beside the reference, and judges it.

    `model` is a Hugging Face folder or name, a GGUF file or a preset. `engine` is anything that `--engine`
    takes, or a class or function that makes an Engine from an EngineConfig. `out` keeps the traces and the
    reports.
    `reference` is anything that `--reference` takes, or a torch.nn.Module, which may also stand as `model`.
    `mapping` declares the engine's own names and layouts: a file, or a dict such as a finding's `mapping`.
    """
    with calling(run, dict(locals()), out) as call:
        texts = _native.run(
            call.host,
            call.model(),
            call.engine(),
            call.scenario(),
            call.allowances(),
            call.capture(),
            call.real("max_kl"),
            bool(require_all),
            call.optional_text("out"),
        )
    return Report(*texts, call.host.exception)


def record(
    model: StrPath | Module,
    engine: StrPath | EngineFactory = "auto",
    *,
    out: StrPath,
    reference: str | Module = "auto",
    trust_remote_code: bool = False,
    scenario: StrPath | Scenario = "basic",
    precision: Precision = "bf16",
    tokens: Iterable[int] | None = None,
    prompt: str | None = None,
    chat: bool = False,
    tokenizer: StrPath | None = None,
    decode: int | None = None,
    seed: int = 0,
    fault: str | None = None,
    timeout: float | None = None,
    engine_options: Mapping[str, str] | None = None,
    layers: str | Iterable[int] | None = None,
    stages: str | Iterable[str] | None = None,
    states_every: int = 1,
    steps: Numbers | None = None,
    last: int | None = None,
    mapping: StrPath | Mapping[str, Any] | None = None,
) -> Trace:
    """Runs one engine and writes its trace to the file `out`.

    If a step fails, the file holds the steps before it, and EngineError is raised. Such a trace does not
    replace a whole one, but goes beside it as NAME.failed.h5.
    """
    with calling(record, dict(locals())) as call:
        failure = _native.record(
            call.host,
            call.model(),
            call.engine(),
            call.scenario(),
            call.capture(),
            call.text("out"),
            call.mapping(),
        )
    if failure:
        raise EngineError(failure) from call.host.exception
    return Trace(out)


def check(
    model: StrPath | Module,
    trace: StrPath | Iterable[StrPath],
    *,
    reference: str | Module = "auto",
    trust_remote_code: bool = False,
    conventions: Iterable[str] = (),
    no_conventions: bool = False,
    waivers: StrPath | Iterable[Waiver] = (),
    mapping: StrPath | Mapping[str, Any] | None = None,
    max_kl: float | None = None,
    prompt: str | None = None,
    chat: bool = False,
    tokenizer: StrPath | None = None,
    steps: Numbers | None = None,
    positions: Numbers | None = None,
    layers: Numbers | None = None,
    last: int | None = None,
    part: str | tuple[int, int] | None = None,
    out: StrPath | None = None,
) -> Report:
    """Judges a trace file or a dump folder; for a parallel engine, a list with one for each rank.

    `steps`, `positions`, `layers` and `last` choose a part of it, and `part=(i, n)` takes one of n shares of
    that, counted from 1. With `prompt`, the trace must also start with that text's tokens.
    """
    with calling(check, dict(locals()), out) as call:
        texts = _native.check(
            call.host,
            call.model(),
            call.paths("trace"),
            call.allowances(),
            call.real("max_kl"),
            call.optional_text("out"),
            call.part(),
            call.prompt(),
        )
    return Report(*texts, None)


def merge(reports: StrPath | Iterable[StrPath | Report], *, out: StrPath | None = None) -> Report:
    """One report from those of a trace's parts. Each is a Report, a check's `out`, or its report.json."""
    reports = [reports] if isinstance(reports, str | os.PathLike) else list(reports)
    # `out` may be one of the parts, so only the job, which can tell, withdraws what is there.
    with calling(merge, dict(locals())) as call:
        files = [encoded(os.fspath(each)) for each in reports if not isinstance(each, Report)]
        documents = [each.json for each in reports if isinstance(each, Report)]
        texts = _native.merge(call.host, files, documents, call.optional_text("out"))
    return Report(*texts, None)


def diff(
    a: StrPath,
    b: StrPath,
    *,
    atol: float = 0,
    rtol: float = 0,
    model: StrPath | Module | None = None,
    reference: str | Module = "auto",
    trust_remote_code: bool = False,
    out: StrPath | None = None,
) -> Report:
    """Finds the first tensor of the trace `b` that is further than atol + rtol × |a| from that of `a`."""
    with calling(diff, dict(locals()), out) as call:
        texts = _native.diff(
            call.host,
            call.path("a"),
            call.path("b"),
            call.real("atol") or 0,
            call.real("rtol") or 0,
            None if model is None else call.model(),
            call.optional_text("out"),
        )
    return Report(*texts, None)


def weights(a: StrPath, b: StrPath) -> WeightsReport:
    """Compares two checkpoints of one model, such as a Hugging Face folder and its GGUF conversion."""
    with calling(weights, dict(locals())) as call:
        texts = _native.weights(call.host, call.path("a"), call.path("b"))
    return WeightsReport(*texts, None)


def shrink(
    model: StrPath | Module,
    engine: StrPath | EngineFactory = "auto",
    *,
    reference: str | Module = "auto",
    trust_remote_code: bool = False,
    scenario: StrPath | Scenario = "basic",
    precision: Precision = "bf16",
    tokens: Iterable[int] | None = None,
    prompt: str | None = None,
    chat: bool = False,
    tokenizer: StrPath | None = None,
    decode: int | None = None,
    seed: int = 0,
    fault: str | None = None,
    timeout: float | None = None,
    engine_options: Mapping[str, str] | None = None,
    conventions: Iterable[str] = (),
    no_conventions: bool = False,
    waivers: StrPath | Iterable[Waiver] = (),
    mapping: StrPath | Mapping[str, Any] | None = None,
) -> Scenario | None:
    """A minimal scenario that diverges at the same tensor and with the same cause. None if the run passes."""
    with calling(shrink, dict(locals())) as call:
        text = _native.shrink(call.host, call.model(), call.engine(), call.scenario(), call.allowances())
    return None if text is None else Scenario("shrunk", **json.loads(text))


def make_model(preset: str, folder: StrPath, *, seed: int = 0) -> Path:
    """Writes a random checkpoint into a new or empty folder, and returns the folder."""
    with calling(make_model, dict(locals())) as call:
        _native.make_model(call.path("preset"), call.path("folder"), call.seed())
    return Path(folder)


def make_model_like(model: StrPath, folder: StrPath, *, seed: int = 0) -> Path:
    """Writes a tiny random checkpoint of a model's architecture, and returns the folder.

    `model` is a Hugging Face folder or name, a config.json, or a model type. This needs transformers.
    """
    with calling(make_model_like, dict(locals())) as call:
        _native.make_model_like(call.host, call.text("model"), call.text("folder"), call.seed())
    return Path(folder)


def models() -> list[str]:
    """The names of the presets."""
    return _native.models()


def scenarios(of: str = "all") -> list[str]:
    """The names of the built-in scenarios in a set: "all", which has the short ones, "long" or "longest"."""
    return _native.scenarios(of)
