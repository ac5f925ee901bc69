"""How the package behaves as a guest in a Python process."""

import importlib.util
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from numpy_engine import Minimal
from support import COMMAND, python

import firstdiff

HANG = {"engine": "cuda-sim", "scenario": "generate-same-prompt", "fault": "spin", "timeout": 60}


@pytest.fixture(autouse=True)
def heed_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def children(pid):
    return [
        child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
    ]


@pytest.mark.parametrize("other", ["h5py", "torch"])
@pytest.mark.parametrize("order", ["firstdiff, {}", "{}, firstdiff"])
def test_it_imports_beside(other, order, tmp_path):
    if not importlib.util.find_spec(other):
        pytest.skip(f"{other} is not installed")
    use = {
        "h5py": f"assert len(h5py.File('{tmp_path}/candidate.h5')) > 0",
        "torch": "assert (torch.ones(300, 300) @ torch.ones(300, 300)).mean() == 300",
    }[other]
    run = f"assert firstdiff.run('tiny:qwen2', 'cuda-sim', scenario='prompt-2', out='{tmp_path}')"
    result = python(f"import {order.format(other)}\n{run}\n{use}\n{run}")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_binaries_leave_a_wheel_only_two_libraries_to_carry_and_hide_hdf5():
    package = Path(firstdiff.__file__).parent
    module = next(package.glob("_native.*so"))
    runtime = ("libc.", "libm.", "libz.", "libstdc++.", "libgcc_s.", "libdl.", "libpthread.")
    carried = ("libfmt.", "libboost_context.")
    for file in [module, *package.glob("lib/cuda-sim*.so"), *package.glob("lib/firstdiff-*")]:
        lines = subprocess.check_output(["ldd", file], text=True).splitlines()
        outside = [line.split()[0] for line in lines if "=>" in line and str(package) not in line]
        assert [name for name in outside if not name.startswith(runtime + carried)] == []
    assert " H5" not in subprocess.check_output(["nm", "-D", module], text=True)


def test_ctrl_c_ends_a_hung_worker_while_other_threads_run():
    before = children(os.getpid())

    def interrupt():  # needs the GIL throughout
        while children(os.getpid()) == before:
            time.sleep(0.01)
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        firstdiff.run("tiny:qwen2", **HANG)
    assert time.monotonic() - started < HANG["timeout"] / 2
    assert children(os.getpid()) == before


def test_ctrl_c_ends_the_judge():
    class Announcing(Minimal):
        def __del__(self):  # the recording is over
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()

    out = []
    with pytest.raises(KeyboardInterrupt):
        out.append(firstdiff.run("tiny:qwen2", Announcing, tokens=[1, 2, 3] * 200))
    assert out == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_command_and_leaves_no_files(tmp_path, number):
    words = [COMMAND, "run", "--model", "tiny:qwen2", *(f"--{key}={value}" for key, value in HANG.items())]
    with subprocess.Popen(words, env={**os.environ, "TMPDIR": tmp_path}, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not children(process.pid):
            time.sleep(0.01)
        process.send_signal(number)
        assert process.wait(HANG["timeout"] / 2) == 128 + number
        assert [line for line in process.stderr if b"the trace will take" not in line] == []
    assert list(tmp_path.iterdir()) == []


def test_threads_may_run_jobs_and_read_traces_at_once(tmp_path):
    def work(n):
        engine = Minimal if n % 2 else "cuda-sim"
        trace = firstdiff.record("tiny:qwen2", engine, tokens=[n], decode=0, out=tmp_path / f"{n}.h5")
        return trace["logits", 0].size, firstdiff.check("tiny:qwen2", tmp_path / f"{n}.h5").verdict

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [(256, "pass")] * 8
