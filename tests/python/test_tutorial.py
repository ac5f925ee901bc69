"""docs/tutorial.md, followed block by block; and the steps of the GitHub Action, on the tutorial's engine."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support import COMMAND, HERE

ROOT = HERE.parent.parent
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S)


def shell(line, folder, **variables):
    path = f"{COMMAND.parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, **variables}
    return subprocess.run(line, shell=True, cwd=folder, env=environment, capture_output=True, text=True)


def edit(file, diff):
    """Each run of lines between two `@@` must be in the file once."""
    for hunk in diff.split("@@\n"):
        old, new = (
            "".join(line[1:] + "\n" for line in hunk.splitlines() if line[:1] != other) for other in "+-"
        )
        assert file.read_text().count(old) == 1, old
        file.write_text(file.read_text().replace(old, new))


def rough(text):
    """A measured figure may differ in its last digits from one processor to the next."""
    return re.sub(r"(?<=KL )[\d.]+|[\d.e+-]+(?= [×%])|(?<=noise, in )layers\S+", "N", text)


def follow(folder, blocks):
    """Returns the exit status of each command whose output is shown."""
    statuses = []
    for kind, text in blocks:
        if kind == "diff":
            edit(folder / "engine.py", text)
        for session in text.split("$ ")[1:] if kind == "console" else []:
            line, *shown = session.splitlines()
            result = shell(line, folder)
            printed = rough(result.stdout.replace(f"{folder}/", "")).splitlines()
            assert [each for each in map(rough, shown) if each not in printed] == [], (
                result.stdout + result.stderr
            )
            if shown:
                statuses.append(result.returncode)
            else:
                assert result.returncode == 0, result.stderr
    return statuses


@pytest.fixture
def folder(tmp_path):
    shutil.copy(ROOT / "examples/tutorial/engine.py", tmp_path)
    return tmp_path


def test_the_tutorial_prints_what_it_shows(folder):
    assert follow(folder, BLOCKS) == [1, 1, 0]


def test_the_action_gives_the_verdict_and_marks_the_line(folder):
    fix = max(place for place, (kind, _) in enumerate(BLOCKS) if kind == "diff")
    follow(folder, BLOCKS[:fix])
    files = {name: folder / name for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}

    def action(step, args=""):
        for file in files.values():
            file.write_text("")
        given = {name: str(file) for name, file in {**files, "GITHUB_WORKSPACE": folder}.items()}
        result = shell(
            f"{sys.executable} {ROOT}/scripts/action.py {step}", folder, ARGS=args, OUT="o", **given
        )
        return result.returncode, result.stdout, *(file.read_text() for file in files.values())

    args = re.search(r"args: (.*)", next(text for kind, text in BLOCKS if kind == "yaml"))[1]
    status, printed, output, summary = action("judge", args)
    assert (status, output) == (1, "verdict=diverged\n")
    assert "head_mapping" in summary
    line = int(
        re.search(r"^::error file=engine.py,line=(\d+),title=firstdiff::attn diverges", printed, re.M)[1]
    )
    assert '.attn"' in (folder / "engine.py").read_text().splitlines()[line - 1]

    assert action("judge", "check --model model 'absent; touch injected'") == (2, "", "", "")
    assert not (folder / "injected").exists()
    follow(folder, BLOCKS[fix:])
    assert action("judge", args)[::2] == (0, "verdict=pass\n")
    assert re.fullmatch(r"key=firstdiff-\S+-[0-9a-f]{16}\n", action("key")[2])
