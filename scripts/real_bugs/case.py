"""What a real bug is, as data. Each file `*_bugs.py` in this folder has a list `BUGS` of them."""

import importlib
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

HERE = Path(__file__).parent


@dataclass(frozen=True, kw_only=True)
class Installed:
    """How to run a release."""

    python: str = sys.executable
    path: Sequence[Path] = ()  # in front of PYTHONPATH
    environment: Mapping[str, str] = field(default_factory=dict)
    engine: str | None = None  # in place of the bug's, such as a plugin that was built against this release


def install_beside(release: "Release", folder: Path) -> Installed:
    """Puts the release in a folder that goes in front of this environment's packages."""
    if not folder.exists():
        partial = folder.with_name(folder.name + ".partial")
        shutil.rmtree(partial, ignore_errors=True)
        command = [sys.executable, "-m", "uv", "pip", "install", "-q", "--python", sys.executable]
        command += ["--target", str(partial), *([] if release.dependencies else ["--no-deps"])]
        subprocess.run([*command, f"{release.package}=={release.version}", *release.beside], check=True)
        partial.rename(folder)
    return Installed(path=[folder])


@dataclass(frozen=True)
class Release:
    package: str
    version: str
    beside: tuple[str, ...] = ()  # further requirements
    dependencies: bool = False  # whether its own are installed too
    # It is called in every run, with a folder that lasts between runs and at first does not exist.
    install: Callable[["Release", Path], Installed] = install_beside
    hidden: tuple[str, ...] = ()  # modules of this environment that it must not find

    @property
    def name(self) -> str:
        return "+".join([f"{self.package}-{self.version}", *self.beside]).replace("==", "-")


@dataclass(frozen=True, kw_only=True)
class Bug:
    """The place and the causes come from the report and the source, and are written before firstdiff runs."""

    name: str
    summary: str
    report: str  # the address of a public issue or pull request
    broken: Release
    mended: Release | None

    engine: str
    model: str  # a preset
    config: Mapping[str, Any] = field(default_factory=dict)  # keys to change in its config.json; None removes
    # Makes a second folder or file from that one, in the release's process. It is then run and judged.
    convert: Callable[[Path, Path], object] | None = None
    scenario: str = "basic"
    precision: Literal["bf16", "f16", "f32"] = "bf16"
    options: Mapping[str, str] = field(default_factory=dict)  # those of the engine that the bug needs

    step: int
    layer: int | None  # None outside the layers
    stages: tuple[str, ...]  # any of these is the right place; none, if the engine fails or stalls
    causes: tuple[str, ...]  # any of these is right
    note: str = ""  # for the table


def load_bugs(folder: Path) -> dict[str, list[Bug]]:
    """By the stem of their file."""
    sys.path.insert(0, str(folder))
    files = sorted(folder.glob("*_bugs.py"))
    return {file.stem: importlib.import_module(file.stem).BUGS for file in files}
