"""The `firstdiff` command: the C++ command line, with Python engines and a tokenizer."""

import contextlib
import os
import signal
import sys
import traceback

from . import importers
from ._errors import InputError

try:
    from . import _native, get_include
    from ._worker import CommandHost
except ImportError as missing:
    print(
        f"firstdiff: this command needs the native code, which is not installed: {missing}", file=sys.stderr
    )
    sys.exit(2)


class _Terminated(BaseException):
    """Unwinds the job as Ctrl-C does, which removes its temporary files."""


def _terminate(*_: object) -> None:
    raise _Terminated


def _refuse(message: str) -> int:
    with contextlib.suppress(OSError):  # a closed stderr must not change the status
        os.write(2, f"{message}\n".encode(errors="backslashreplace"))
    return 2


def main() -> int:
    signal.signal(signal.SIGTERM, _terminate)
    try:
        if sys.argv[1:2] == ["import"]:
            return importers.main(sys.argv[2:])
        if sys.argv[1:] == ["--include-dir"]:
            print(get_include())
            return 0
        # C++ prints the report. What a reference model prints must not end up in it.
        with contextlib.redirect_stdout(sys.stderr):
            return _native.main([os.fsencode(word) for word in ["firstdiff", *sys.argv[1:]]], CommandHost())
    except InputError as error:
        return _refuse(f"firstdiff: {error}")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except _Terminated:
        return 128 + signal.SIGTERM
    except Exception:  # Python's own status would be 1, which means a divergence
        return _refuse(traceback.format_exc().rstrip())


if __name__ == "__main__":
    sys.exit(main())
