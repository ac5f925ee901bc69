"""What Python brings to a job: its engines, a tokenizer, and transformers' architectures."""

import errno
import importlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from . import _native
from ._bridge import Bridge
from ._engine import EngineConfig, EngineFactory
from ._errors import AdapterError, InputError, describe

_Result = TypeVar("_Result")
# The engines in this package. Each has a module and an extra of its name, and this class in that module.
ADAPTERS = {
    "llama-cpp-python": "LlamaCppPythonEngine",
    "mlx": "MlxEngine",
    "transformers": "TransformersEngine",
    "vllm": "VllmEngine",
}


def _import_named(what: str, name: str) -> Any:
    module, _, attributes = name.partition(":")
    try:
        found: Any = importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except (Exception, SystemExit) as error:
        raise InputError(f"{what} {name} cannot be imported: {describe(error)}") from error
    if not callable(found):
        raise InputError(f"{what} {name} is not a class or a function")
    return found


def _import_adapter(name: str) -> Any:
    try:
        return getattr(importlib.import_module("." + name.replace("-", "_"), __package__), ADAPTERS[name])
    except Exception as error:
        raise InputError(f"the {name} engine cannot run here: {error}; install firstdiff[{name}]") from error


def is_python_engine(name: str) -> bool:
    return name in ADAPTERS or bool(re.fullmatch(r"[\w.]+:[\w.]+", name) and not os.path.isfile(name))


def _status(error: BaseException) -> str:
    """The fd_status that an engine's exception stands for."""
    # torch has an exception of its own for a GPU's memory, and a plain RuntimeError for the host's.
    if (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or "can't allocate memory" in str(error)
    ):
        return "unavailable"
    return "adapter_error" if isinstance(error, AdapterError) else "error"


class Host:
    """Serves one job, with Python engines in this process. C++ calls its methods."""

    home = os.fsencode(Path(_native.__file__).parent / "lib")

    def __init__(
        self, factory: EngineFactory | None = None, call: str = "", reference: object = None
    ) -> None:
        self._factory = factory
        self._reference = reference  # a torch.nn.Module, or what makes one
        self.call = call.encode(errors="backslashreplace")  # what reports give in place of a command line
        self.exception: BaseException | None = None  # the first that an engine raised

    def find_engine(self, name: str) -> bool:
        """Whether the engine is a Python one. If so, `create` makes it."""
        if self._factory is None and is_python_engine(name):
            self._factory = _import_adapter(name) if name in ADAPTERS else _import_named("engine", name)
        return self._factory is not None

    def find_worker(self, name: str) -> list[bytes]:
        """The command of a worker that holds the engine, if it is to run in one."""
        return []

    def create(self, model: bytes, **settings: Any) -> Bridge:
        factory, config = self._factory, EngineConfig(model=Path(os.fsdecode(model)), **settings)
        assert factory is not None
        bridge = self._blame(lambda: Bridge(factory(config), config), unless=(InputError,))
        self._blame(lambda: bridge.info)  # A field of the wrong type is the engine's mistake.
        return bridge

    def apply(self, bridge: Bridge, step: str, sink: _native.Sink) -> None:
        self._blame(lambda: bridge.apply(step, sink))

    def states(self, bridge: Bridge, seq: int, sink: _native.Sink) -> None:
        self._blame(lambda: bridge.states(seq, sink))

    def encode(self, file: bytes, text: bytes) -> list[int]:
        try:
            prompt = text.decode()
        except UnicodeDecodeError as error:
            raise InputError("--prompt is not UTF-8 text") from error
        return list(_tokenizer(file).encode(prompt).ids)

    def decode(self, file: bytes, tokens: list[int]) -> str:
        return str(_tokenizer(file).decode(tokens, skip_special_tokens=False))

    def open_source(self, path: bytes, name: str, trusted: bool) -> Any:
        """The PyTorch source that --reference names."""
        given = self._reference
        try:
            from ._pytorch.opening import open_source

            if given is None and name != "transformers":
                given = _import_named("reference", name)
            return open_source(given, os.fsdecode(path), name.removeprefix(":"), trusted)
        except ImportError as error:
            raise InputError(
                f"--reference {name} cannot run here: {error}; install firstdiff[transformers]"
            ) from error

    def make_model_like(self, model: bytes, folder: bytes, seed: int) -> None:
        try:
            from ._like import write_model_like
        except ImportError as error:
            raise InputError(f"--like cannot run here: {error}; install firstdiff[transformers]") from error
        write_model_like(os.fsdecode(model), Path(os.fsdecode(folder)), seed)

    def _blame(self, call: Callable[[], _Result], unless: tuple[type[Exception], ...] = ()) -> _Result:
        try:
            return call()
        except unless:
            raise
        except (Exception, SystemExit) as error:
            self._note(error)
            why = str(error) if isinstance(error, AdapterError) else describe(error)
            raise _native.EngineFailed(_status(error), why) from error

    def _note(self, error: BaseException) -> None:
        self.exception = self.exception or error


def _tokenizer(file: bytes) -> Any:
    from tokenizers import Tokenizer, models

    path = os.fsdecode(file)
    try:
        tokenizer = Tokenizer.from_file(path)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path}: not a tokenizer.json: {error}") from error
    # Training leaves these in the file. They would cut a prompt, pad it, and split its words at random.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    return tokenizer
