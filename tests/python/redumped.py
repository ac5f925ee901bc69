"""A recorded trace, written again as the dump of an engine with another layout."""

import functools
import tempfile
from pathlib import Path

import numpy as np

import firstdiff
from firstdiff.dump import DumpWriter

STEPS = [{"op": "eval", "tokens": tokens} for tokens in ([5, 9, 2, 77, 31, 8, 100, 12, 64, 3], [7], [4, 1])]


@functools.cache
def recorded(model, precision="f32"):
    """Each step's tensors by name. In f32 they are the reference's, and else the CUDA engine's."""
    engine = "reference" if precision == "f32" else "cuda-sim"
    scenario = firstdiff.Scenario("steps", STEPS)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "trace.h5"
        trace = firstdiff.record(model, engine, out=out, scenario=scenario, precision=precision)
        steps = [{} for _ in STEPS]
        for name, step, _ in trace.keys():  # noqa: SIM118
            steps[step][name] = trace[name, step].astype(np.float32)
    return steps


def stage_of(name):
    return name.rpartition(".")[2]


def is_state(name):
    return name.endswith(("_cache", "_state"))


def write(folder, steps, change=lambda name, value: value, precision="f32", **manifest):
    """`change` gives a tensor's new value, or None to leave it out."""
    with DumpWriter(folder, precision={"activations": precision}, **manifest) as dump:
        for step, tensors in zip(STEPS, steps, strict=False):
            dump.step(step)
            for name, value in tensors.items():
                if (changed := change(name, value)) is not None:
                    dump.tensor(name, np.ascontiguousarray(changed))
    return folder


def edited(steps, step, name, edit):
    """A copy in which `edit` has changed one tensor in place."""
    value = steps[step][name].copy()
    edit(value)
    return [tensors | {name: value} if i == step else tensors for i, tensors in enumerate(steps)]
