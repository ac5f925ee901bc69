"""The line of an engine's source at which a tensor is tapped."""

import sys

# They pass a tensor on, as a hook does, and are not where it comes from.
_BETWEEN = frozenset({"firstdiff", "torch", "contextlib"})


def tap_place() -> tuple[str, int]:
    """The file and line of the nearest caller that is the engine's own; ("", 0) if there is none.

    A function that sets `__tracebackhide__`, as pytest's helpers do, is passed over for its caller.
    """
    frame = sys._getframe().f_back
    while frame is not None:
        module, code = frame.f_globals.get("__name__") or "", frame.f_code
        if module == "firstdiff._bridge" and code.co_name in ("apply", "states"):
            break  # Whatever lies above has called firstdiff, and is not the engine.
        if module.partition(".")[0] not in _BETWEEN and "__tracebackhide__" not in code.co_varnames:
            return code.co_filename.encode(errors="replace").decode(), frame.f_lineno
        frame = frame.f_back
    return "", 0
