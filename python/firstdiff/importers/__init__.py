"""Turns another tool's tensor dump into a dump folder. No code from the source is run."""

import argparse
import importlib
import os
from collections.abc import Sequence
from pathlib import Path

from .._errors import InputError

__all__ = ["FORMATS", "import_dump"]

FORMATS = ("sglang", "transformers")


def import_dump(format: str, source: str | os.PathLike[str], dump: str | os.PathLike[str]) -> Path:
    """Reads the folder `source`, and returns the folder `dump`, which `firstdiff.check` takes.

    An earlier dump there is replaced. If the source is refused, nothing is written.
    """
    if format not in FORMATS:
        raise InputError(f"no format {format!r} to import; there are {' and '.join(FORMATS)}")
    try:
        reader = importlib.import_module(f"._{format}", __package__)
        from ._passes import write
    except ImportError as error:
        raise InputError(f"import cannot run here: {error}; install firstdiff[transformers]") from error
    try:
        if not Path(source).is_dir():
            raise InputError(f"{source}: not a folder")
        write(reader.read(Path(source)), Path(dump))
    except OSError as error:
        raise InputError(f"{error.filename or source}: {error.strerror or error}") from error
    return Path(dump)


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="firstdiff import", description="Turn another tool's tensor dump into a dump folder."
    )
    parser.add_argument("format", metavar="FORMAT", help=" or ".join(FORMATS))
    parser.add_argument("source", metavar="SOURCE", help="the folder that the tool wrote")
    parser.add_argument("dump", metavar="DUMP", help="the folder to write, for `firstdiff check`")
    arguments = parser.parse_args(words)
    import_dump(arguments.format, arguments.source, arguments.dump)
    return 0
