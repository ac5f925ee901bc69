"""The `firstdiff` command: the C++ command line, with Python engines and a tokenizer."""

import contextlib
import os
import signal
import sys
import traceback

from . import _native
from ._errors import InputError
from ._host import Host


class _Terminated(BaseException):
    """Unwinds the job as Ctrl-C does, which removes its temporary files."""


def _terminate(*_: object) -> None:
    raise _Terminated


def main() -> int:
    sys.path.insert(0, os.getcwd())  # for --engine module:Class
    signal.signal(signal.SIGTERM, _terminate)
    host = Host()
    try:
        # What an engine prints must not mix with the report, which C++ writes.
        with contextlib.redirect_stdout(sys.stderr):
            return _native.main([os.fsencode(word) for word in ["firstdiff", *sys.argv[1:]]], host)
    except InputError as error:
        print(f"firstdiff: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except _Terminated:
        return 128 + signal.SIGTERM
    except Exception:  # Python's own status would be 1, which means a divergence
        traceback.print_exc()
        return 2
    finally:
        if host.exception:
            traceback.print_exception(host.exception)


if __name__ == "__main__":
    sys.exit(main())
