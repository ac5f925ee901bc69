"""Tells the failures of someone else's engine from those of the adapter that wraps it."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from ._errors import AdapterError, describe


def call_engine(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Makes a call whose failure is the engine's own. Its frame in a traceback says so."""
    return function(*args, **kwargs)


@contextlib.contextmanager
def adapting(release: str) -> Iterator[None]:
    """Turns each exception into an AdapterError, except those from inside `call_engine`."""
    try:
        yield
    except (AdapterError, MemoryError):
        raise
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        ours = [
            frame for frame in frames if frame.f_globals.get("__name__", "").startswith(f"{__package__}.")
        ]
        if ours[-1].f_code is call_engine.__code__:
            raise
        raise AdapterError(f"{describe(error)}; it may not know {release}, or a patch to it") from error
