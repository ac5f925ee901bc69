"""The `firstdiff` command: the C++ command line, with Python engines and a tokenizer."""

import contextlib
import os
import sys
import traceback

from . import _native
from ._errors import InputError
from ._host import Host


def main() -> int:
    sys.path.insert(0, os.getcwd())  # for --engine module:Class
    host = Host()
    try:
        # What an engine prints must not mix with the report, which C++ writes.
        with contextlib.redirect_stdout(sys.stderr):
            return _native.main([os.fsencode(word) for word in ["firstdiff", *sys.argv[1:]]], host)
    except InputError as error:
        print(f"firstdiff: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        if host.exception:
            traceback.print_exception(host.exception)


if __name__ == "__main__":
    sys.exit(main())
