"""Traces as NumPy arrays."""

import json
import os
from typing import Any

import numpy as np

from . import _native


class Trace:
    """An HDF5 trace, as `record` and `run` write. `trace["logits", 2]` is a tensor of event 2.

    An event is a step, or an operation that the engine reported inside a generate step. So up to the first
    generate step, events and steps have the same numbers. A third index chooses a sequence other than 0.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = _native.TraceFile(os.fsencode(path))
        self._keys = dict.fromkeys(self._file.keys())
        #: Each is spelt as in a scenario file, with the number of its "step".
        self.events: list[dict[str, Any]] = json.loads(self._file.events())

    def keys(self) -> list[tuple[str, int, int]]:
        """(name, event, sequence) of every tensor."""
        return list(self._keys)

    def __contains__(self, key: tuple[str, int] | tuple[str, int, int]) -> bool:
        return _whole(key) in self._keys

    def __getitem__(self, key: tuple[str, int] | tuple[str, int, int]) -> np.ndarray[Any, Any]:
        """The tensor in the engine's type, except that bfloat16 is widened to float32."""
        if key not in self:
            raise KeyError(key)
        dtype, shape, data = self._file.read(*_whole(key))
        if dtype == "bf16":
            return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(shape)
        return np.frombuffer(data, dtype.replace("f", "float")).reshape(shape).copy()


def _whole(key: tuple[str, int] | tuple[str, int, int]) -> tuple[str, int, int]:
    if not isinstance(key, tuple) or len(key) not in (2, 3):
        raise TypeError(f"a trace is indexed by [name, event] or [name, event, sequence], not by {key!r}")
    return key if len(key) == 3 else (key[0], key[1], 0)
