"""A Python engine in a process of its own, where the command runs it as it does a plugin."""

import os
import signal
import sys
import traceback
from typing import Any

from . import _native
from ._bridge import Bridge
from ._errors import InputError
from ._host import ADAPTERS, Host, is_python_engine

_START = "import sys; sys.path[:] = sys.argv[2:]; from firstdiff._worker import main; main(sys.argv[1])"


class CommandHost(Host):
    """The command's side. It never imports the engine."""

    def find_engine(self, name: str) -> bool:
        return False

    def open_source(self, path: bytes, name: str, trusted: bool) -> Any:
        if name != "transformers":
            sys.path.append(os.getcwd())
        return super().open_source(path, name, trusted)

    def find_worker(self, name: str) -> list[bytes]:
        super().find_worker(name)
        if not is_python_engine(name):
            return []
        # After a crash, what the engine printed is not left in a buffer, and its Python stack is shown.
        python = [sys.executable, "-u", "-X", "faulthandler"]
        return [os.fsencode(word) for word in [*python, "-c", _START, name, *sys.path]]


class _WorkerHost(Host):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def create(self, model: bytes, **settings: Any) -> Bridge:
        try:
            self.find_engine(self._name)
            return super().create(model, **settings)
        except InputError as error:
            raise _native.EngineFailed("bad_input", str(error)) from error

    def _note(self, error: BaseException) -> None:
        traceback.print_exception(error)


def main(name: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # as an exception, it would count as the engine's
    del sys.argv[1:]
    if name not in ADAPTERS:
        sys.path.insert(0, os.getcwd())
    _native.serve(_WorkerHost(name))
