"""From the keywords of a call such as firstdiff.run to the parts of a request in C++, which checks them."""

import contextlib
import dataclasses
import inspect
import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from . import _native
from ._errors import EngineError, InputError
from ._host import Host, is_python_engine
from ._scenario import Scenario, as_json_text


def encoded(value: object) -> bytes:
    """A path or any other text, as C++ takes it."""
    text = os.fsencode(value if isinstance(value, str | bytes | os.PathLike) else str(value))
    if b"\0" in text:
        raise InputError("an argument has a NUL character")
    return text


class Call:
    """The arguments of one call, by name. None stands for an option's default."""

    def __init__(self, function: Callable[..., object], arguments: dict[str, Any]) -> None:
        self._given: dict[str, Any] = {
            k: list(v) if isinstance(v, Iterator) else v for k, v in arguments.items()
        }
        # pathlib drops a leading "./", without which a mistyped path would be a name on the Hub.
        for name in ("model", "tokenizer", "a", "b"):
            if isinstance(path := arguments.get(name), os.PathLike) and not os.path.lexists(path):
                self._given[name] = os.path.join(os.curdir, os.fsdecode(path))
        engine = arguments.get("engine")
        self.host = Host(
            engine if callable(engine) else None, self._as_python(function), self._own_reference()
        )

    def path(self, name: str) -> bytes:
        return encoded(os.fspath(self._given[name]))

    def paths(self, name: str) -> list[bytes]:
        """One path, or several."""
        given = self._given[name]
        several = [given] if isinstance(given, str | bytes | os.PathLike) else given
        return [encoded(os.fspath(each)) for each in several]

    def text(self, name: str) -> bytes:
        text = self.optional_text(name)
        if text is None:
            raise InputError(f"--{name} is required")
        return text

    def optional_text(self, name: str) -> bytes | None:
        if self._given[name] is None:
            return None
        if text := encoded(self._given[name]):
            return text
        raise InputError(f"{name} is empty")

    def real(self, name: str) -> float | None:
        value = self._given[name]
        try:
            return None if value is None else float(value)
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"{_option(name)}: {value!r} is not a number") from None

    def seed(self) -> int:
        seed = self._whole("seed", bits=64) or 0
        if seed < 0:
            raise InputError("--seed: must not be negative")
        return seed

    def model(self) -> _native.ModelChoice:
        """A reference that is an object has no module:Factory, so it goes by ":" and its own name."""
        model, reference = self._given["model"], self._given["reference"]
        if callable(model) and reference not in (None, "auto"):
            raise InputError(
                "the model is a module, and so the reference; give a path as the model, or no reference"
            )
        own = self._own_reference()
        return _native.ModelChoice(
            name=b"" if callable(model) else self.optional_text("model") or b"",
            reference=self.optional_text("reference") or b"auto"
            if own is None
            else encoded(":" + _source(own)),
            trust_remote_code=bool(self._given["trust_remote_code"]),
        )

    def _own_reference(self) -> object:
        return next(filter(callable, map(self._given.get, ("model", "reference"))), None)

    def engine(self) -> _native.EngineChoice:
        engine, timeout = self._given["engine"], self.real("timeout")
        if callable(engine):
            name = encoded(getattr(engine, "__qualname__", "a Python engine"))
        elif isinstance(engine, str | os.PathLike):
            name = self.text("engine")
        else:
            raise TypeError(
                f"engine must be a name, a path, or a class or function that makes one, not {engine!r}"
            )
        if timeout is not None and (callable(engine) or is_python_engine(os.fspath(engine))):
            raise InputError(
                "timeout cannot stop a Python engine, which runs in this process; leave it out, or use the "
                "command `firstdiff run --engine module:Class --timeout SECONDS`"
            )
        return _native.EngineChoice(
            name=name,
            precision=self.optional_text("precision"),
            options={encoded(k): encoded(v) for k, v in (self._given["engine_options"] or {}).items()},
            fault=self.optional_text("fault") or b"",
            timeout=timeout,
        )

    def scenario(self) -> _native.ScenarioChoice:
        scenario = self._given["scenario"]
        is_object = isinstance(scenario, Scenario)
        return _native.ScenarioChoice(
            name=encoded(scenario.name) if is_object else self.optional_text("scenario") or b"basic",
            json=as_json_text(scenario) if is_object else None,
            prompt=self.prompt(),
            seed=self.seed(),
        )

    def prompt(self) -> _native.Prompt:
        """`check` has only the text."""
        text = self._given["prompt"]
        if not isinstance(text, str | None):
            raise InputError(f"prompt is a text, not a {type(text).__name__}; give numbers as tokens")
        return _native.Prompt(
            tokens=self._tokens() if "tokens" in self._given else None,
            text=None if text is None else text.encode(errors="surrogatepass"),
            tokenizer=self.optional_text("tokenizer"),
            decode=self._whole("decode") if "decode" in self._given else None,
            chat=bool(self._given["chat"]),
        )

    def allowances(self) -> _native.Allowances:
        conventions, waivers = self._given["conventions"], self._given["waivers"]
        if isinstance(conventions, str):
            conventions = [conventions]
        is_file = isinstance(waivers, str | os.PathLike)
        items = [] if is_file or waivers is None else [dataclasses.asdict(each) for each in waivers]
        return _native.Allowances(
            conventions=[] if conventions is None else [encoded(name) for name in conventions],
            no_conventions=bool(self._given["no_conventions"]),
            waivers_file=self.text("waivers") if is_file else None,
            waivers_json=json.dumps(
                {"waivers": [{k: v for k, v in item.items() if v is not None} for item in items]}
            ),
            mapping=self.mapping(),
        )

    def mapping(self) -> _native.MappingChoice:
        mapping = self._given["mapping"]
        if mapping is None or isinstance(mapping, str | os.PathLike):
            return _native.MappingChoice(file=self.optional_text("mapping"), json=None)
        try:
            return _native.MappingChoice(file=None, json=json.dumps(mapping, default=dict))
        except (TypeError, ValueError) as error:
            raise InputError(f"mapping: expected a path, or a dict of JSON's types: {error}") from None

    def capture(self) -> _native.Capture:
        every = self._whole("states_every")
        return _native.Capture(
            layers=self._selection("layers"),
            stages=self._selection("stages"),
            states_every=1 if every is None else every,
            steps=self._selection("steps"),
            last=self._whole("last"),
        )

    def part(self) -> _native.PartChoice:
        share = self._given["part"]
        return _native.PartChoice(
            steps=self._selection("steps"),
            positions=self._selection("positions"),
            layers=self._selection("layers"),
            last=self._whole("last"),
            part=b"/".join(map(encoded, share))
            if isinstance(share, tuple | list)
            else self.optional_text("part"),
        )

    def _whole(self, name: str, bits: int = 31) -> int | None:
        if self._given[name] is None:
            return None
        number = _whole_number(self._given[name], bits)
        if number is None:
            raise InputError(f"{_option(name)}: {self._given[name]!r} is not a whole number, or is too large")
        return number

    def _tokens(self) -> list[int] | None:
        if self._given["tokens"] is None:
            return None
        tokens = []
        # A tokenizer gives a batch of one prompt.
        for token in np.array(_as_list(self._given["tokens"]), dtype=object).flat:
            if (number := _whole_number(token, bits=63)) is None:
                raise InputError(f"--tokens: '{token}' is not a token number")
            tokens.append(number)
        return tokens

    def _selection(self, name: str) -> bytes | None:
        """A list of numbers or of stages as one text, which is how it may also be given."""
        value = self._given[name]
        if value is None or isinstance(value, str) or not isinstance(value, Iterable):
            return self.optional_text(name)
        if isinstance(value, range) and value and value.step == 1:
            return b"%d-%d" % (value[0], value[-1])
        return b",".join(map(encoded, _as_list(value)))

    def _as_python(self, function: Callable[..., object]) -> str:
        """The call that reproduces a job, since a command line cannot name an engine that is an object."""
        defaults = {k: _source(each.default) for k, each in inspect.signature(function).parameters.items()}
        sources = {k: _source(v) for k, v in self._given.items() if k != "out"}
        given = [f"{k}={text}" for k, text in sources.items() if text != defaults[k]]
        return f"firstdiff.{function.__name__}({', '.join(given)})"


@contextlib.contextmanager
def calling(function: Callable[..., object], arguments: dict[str, Any], out: object = None) -> Iterator[Call]:
    """Surrounds a job. `out` is its folder for reports, where an error must leave no earlier verdict."""
    try:
        call = Call(function, arguments)
        try:
            yield call
        except EngineError as error:
            raise error from call.host.exception or error.__cause__
    except Exception:
        # The job withdraws an earlier verdict when it fails, but it may not have begun.
        if isinstance(out, str | os.PathLike) and (folder := os.fsencode(out)) and b"\0" not in folder:
            _native.withdraw_reports(folder)
        raise


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")


def _as_list(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _whole_number(value: object, bits: int) -> int | None:
    """None unless the value is written as a whole number whose size fits so many bits."""
    with contextlib.suppress(ValueError):
        if abs(number := int(str(value))) < 2**bits:
            return number
    return None


def _source(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if callable(value) and not hasattr(value, "__qualname__"):
        return f"<{type(value).__qualname__}>"
    return getattr(value, "__qualname__", None) or repr(value.tolist() if hasattr(value, "tolist") else value)
