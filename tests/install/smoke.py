"""Tries an installed wheel as a new user would, with nothing but its own dependencies."""

import importlib.metadata
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import firstdiff


def command(*words):
    result = subprocess.run([sys.executable, "-m", "firstdiff", *words, "--json"], stdout=subprocess.PIPE)
    return result.returncode, json.loads(result.stdout)


model = ["--model", "tiny:llama:plain"]
assert command("run", *model, "--prompt", "Why do ships float?")[0] == 0

with tempfile.TemporaryDirectory() as out:
    status, report = command("run", *model, "--fault", "dropped-mlp-residual:1", "--out", out)
    # A stored trace also goes through the guard.
    checked = command("check", *model, f"{out}/candidate.h5")[1]
found = [report["first"][key] for key in ("layer", "stage", "cause")]
assert (status, found) == (1, [1, "output", "term_dropped"]), report["first"]
assert checked["first"] == report["first"] | {"scenario": checked["first"]["scenario"]}

assert (Path(firstdiff.get_include()) / "firstdiff_dump.h").is_file()
if "--from-source" not in sys.argv:
    licensed = {
        file.parent.name for file in importlib.metadata.files("firstdiff") if "licenses" in file.parts
    }
    libraries = {
        "Boost",
        "CLI11",
        "Eigen",
        "HDF5",
        "fmt",
        "libaec",
        "nlohmann-json",
        "pybind11",
        "xxHash",
        "zlib",
    }
    assert licensed >= libraries, libraries - licensed
print(f"firstdiff {firstdiff.__version__} names a planted bug: {report['first']['message']}")
