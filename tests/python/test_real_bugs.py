"""The command that scores real bugs, on releases of a made-up engine."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "scripts/real_bugs/run.py"
ENGINE = """
import os
from numpy_engine import Minimal

class Engine(Minimal):
    def mlp(self, i, x):
        return super().mlp(i, x) * (2 if os.environ["TOY"] == "1" and i == 1 else 1)
"""
CASES = """
from pathlib import Path
from case import Bug, Installed, Release

def install(release, folder):
    if release.version == "0":
        raise OSError("no such release")
    return Installed(path=[Path(__file__).parent, Path({tests!r})], environment=dict(TOY=release.version))

BUGS = [
    Bug(name="twice", summary="An MLP counts twice", report="https://example.org/1", engine="toy:Engine",
        broken=Release("toy", {broken!r}, install=install),
        mended=Release("toy", {mended!r}, install=install),
        model="tiny:qwen2", scenario="prompt-2",
        step=0, layer={layer}, stages=("mlp_out",), causes=({cause!r},))
]
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "toy.py").write_text(ENGINE)
    (tmp_path / "page.md").write_text("A\n<!-- ./dev real-bugs writes from here -->\n<!-- to here -->\nZ\n")

    def run(*words, **changes):
        fields = {"broken": "1", "mended": "2", "layer": 1, "cause": "scale", **changes}
        (tmp_path / "toy_bugs.py").write_text(CASES.format(tests=str(Path(__file__).parent), **fields))
        places = ["--cases", tmp_path, "--work", tmp_path / "work", "--page", tmp_path / "page.md"]
        return subprocess.run([sys.executable, "-B", RUN, *places, *words], capture_output=True, text=True)

    return run


def outcome(folder):
    return json.loads((folder / "toy_bugs.json").read_text())["twice"]["outcome"]


def test_results_are_recorded_and_may_not_get_worse(run, tmp_path):
    first = run()
    assert (first.returncode, outcome(tmp_path)) == (0, "named"), first.stdout + first.stderr
    page = (tmp_path / "page.md").read_text()
    assert "| `scale` at `layers.1.mlp_out`, step 0 | named | 2 passes |" in page
    assert (page[0], page[-2]) == ("A", "Z")

    (tmp_path / "toy.py").unlink()  # The kept traces must do.
    worse = run("--judge", cause="mask")
    assert (worse.returncode, outcome(tmp_path)) == (1, "named")
    assert "it was named, and is now wrong cause" in worse.stdout
    run("--judge", "--accept", layer=0)
    assert outcome(tmp_path) == "misplaced"
    assert (run("--judge", "--check").returncode, outcome(tmp_path)) == (0, "misplaced")
    assert run().returncode == 1  # They do not stand in for an engine that no longer runs.


def test_a_mended_release_that_alarms_fails_it(run):
    result = run(mended="1")
    assert result.returncode == 1
    assert "the mended release does not pass: `scale`" in result.stdout


def test_a_release_that_cannot_be_installed_fails_it(run):
    result = run(broken="0")
    assert result.returncode == 1
    assert "toy-0 could not be installed: no such release" in result.stdout


def test_an_unknown_name_is_refused(run):
    result = run("thrice")
    assert (result.returncode, result.stderr) == (2, "no bug or package is named thrice; see --list\n")
