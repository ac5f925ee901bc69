"""Runs prove.py's commands against a deadline, and keeps their output and its table in one archive."""

import io
import os
import re
import subprocess
import tarfile
import threading
import time
from pathlib import Path

import results
from results import Outcome, Row

# Of a longer log, the archive has the start and the end. So it stays within a few megabytes.
MOST_LOG_BYTES = 1 << 20

Command = list[str | Path]


def clipped(log: Path) -> bytes:
    with log.open("rb") as file:
        if log.stat().st_size <= MOST_LOG_BYTES:
            return file.read()
        start = file.read(MOST_LOG_BYTES // 2)
        file.seek(-MOST_LOG_BYTES // 2, os.SEEK_END)
        return start + b"\n[...]\n" + file.read()


class Logbook:
    """Any thread may call it. The archive is whole after each row, so even SIGKILL leaves one."""

    def __init__(self, archive: Path, logs: Path) -> None:
        self.archive, self.logs = archive, logs
        self.rows: list[Row] = []
        self.start = time.monotonic()
        self._stopped = False
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.RLock()

    def run(self, name: str, command: Command, end: float, environment: dict[str, str]) -> Outcome:
        """Keeps what the command prints under `name`, and stops it `end` seconds after the start."""
        stem = re.sub(r"[^\w.]+", "-", name).strip("-")
        out, err = self.logs / f"{stem}.out", self.logs / f"{stem}.err"
        with self._lock:
            left = end - self.seconds()
            if left < 0.1 or self._stopped:
                return Outcome(None, "", "")
            # `timeout` ends the command's children too, and does so even if this process has been killed.
            limited: Command = ["timeout", "--kill-after=3", f"{left:.1f}", *command]
            with out.open("w") as stdout, err.open("w") as stderr:
                process = subprocess.Popen(
                    limited,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    env=os.environ | environment,
                )
            self._running.add(process)
        status = process.wait()
        with self._lock:
            self._running.remove(process)
        cut_off = status != 0 and (self._stopped or self.seconds() > end - 0.1)
        return Outcome(None if cut_off else status, *(log.read_text(errors="replace") for log in (out, err)))

    def stop(self) -> None:
        """Ends the commands that run, and starts no more."""
        with self._lock:
            self._stopped = True
            for process in self._running:
                process.terminate()

    def seconds(self) -> float:
        return time.monotonic() - self.start

    def add(self, rows: list[Row]) -> None:
        with self._lock:
            self.rows += rows
            self._save()
            for row in rows:
                print(f"{self.seconds():3.0f} s  {row.verdict:7}  {row.check}: {row.result}", flush=True)

    def _save(self) -> None:
        files = {"table.md": results.table(self.rows).encode()}
        files |= {f"logs/{log.name}": clipped(log) for log in sorted(self.logs.iterdir())}
        partial = self.archive.with_suffix(".partial")
        with tarfile.open(partial, "w:gz", compresslevel=1) as tar:
            for name, content in files.items():
                entry = tarfile.TarInfo(f"{self.archive.name.partition('.')[0]}/{name}")
                entry.size, entry.mtime = len(content), int(time.time())
                tar.addfile(entry, io.BytesIO(content))
        partial.replace(self.archive)
