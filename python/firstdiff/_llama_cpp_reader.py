"""Lets the llama.cpp plugin read a context that llama-cpp-python drives. Its other half is guest.cpp."""

import ctypes
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from . import _native
from ._errors import AdapterError, InputError

Tensors = dict[str, np.ndarray[Any, Any]]

BUILT_IN = Path(_native.__file__).parent / "lib" / "llama.cpp.so"

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int32
_RECEIVE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, _INT, _INT, ctypes.POINTER(ctypes.c_int64), _POINTER)
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "libraries": (ctypes.c_char_p, []),
    "reply": (ctypes.c_char_p, []),
    "attach": (_INT, [ctypes.c_char_p, _POINTER, _POINTER, _INT, _INT, _INT, _POINTER]),
    "activations": (_INT, [_POINTER, _POINTER, _INT, _RECEIVE]),
    "states": (_INT, [_POINTER, _POINTER, _RECEIVE]),
    "detach": (None, [_POINTER]),
}
_ERRORS: dict[int, type[Exception]] = {2: InputError, 5: AdapterError}  # by fd_status


class Reader:
    def __init__(self, plugin: Path, libllama: Path) -> None:
        """Raises InputError unless the plugin was built for that very library, whose structs it will read."""
        advice = f"build it with FIRSTDIFF_LLAMA={libllama.parent.parent}"
        try:
            library = ctypes.CDLL(os.path.abspath(plugin))
            self._call = {name: getattr(library, f"firstdiff_llama_{name}") for name in _FUNCTIONS}
        except (OSError, AttributeError) as error:
            raise InputError(f"{plugin}: not a llama.cpp plugin that loads: {error}; {advice}") from error
        for name, function in self._call.items():
            function.restype, function.argtypes = _FUNCTIONS[name]
        own = Path(os.fsdecode(self._call["libraries"]()))
        if own.resolve() != libllama.parent.resolve():
            raise InputError(f"{plugin}: it reads the llama.cpp in {own}, not llama-cpp-python's; {advice}")
        self._handle = _POINTER()
        self.declared: dict[str, Any] = {}  # precision, conventions and gpu

    def attach(self, file: Path, model: Any, params: Any, taps: bool, graph: bool, state: bool) -> None:
        """Puts the plugin's callback into the parameters from which the context is about to be made."""
        handle = ctypes.byref(self._handle)
        self._run("attach", os.fsencode(file), model, ctypes.byref(params), taps, graph, state, handle)
        self.declared = json.loads(self._call["reply"]())

    def activations(self, tokens: list[int]) -> Tensors:
        """Of the decode call that has just run these tokens."""
        return self._tensors("activations", (_INT * len(tokens))(*tokens), len(tokens))

    def states(self, context: Any) -> Tensors:
        return self._tensors("states", context)

    def close(self) -> None:
        """Call it once the context is gone."""
        self._call["detach"](self._handle)
        self._handle = _POINTER()

    def _tensors(self, function: str, *arguments: Any) -> Tensors:
        tensors: Tensors = {}
        failures: list[Exception] = []  # ctypes would only print one

        def receive(name: bytes, is_f16: int, rank: int, shape: Any, data: int | None) -> None:
            try:
                array = np.empty(shape[:rank], np.float16 if is_f16 else np.float32)
                if data and math.prod(array.shape):
                    ctypes.memmove(array.ctypes.data, data, array.nbytes)
                tensors[name.decode()] = array
            except Exception as error:
                failures.append(error)

        self._run(function, self._handle, *arguments, _RECEIVE(receive))
        if failures:
            raise failures[0]
        return tensors

    def _run(self, function: str, *arguments: Any) -> None:
        if status := self._call[function](*arguments):
            raise _ERRORS.get(status, RuntimeError)(self._call["reply"]().decode(errors="replace"))
