"""The script that makes the stored oracles, on a sample of them."""

import shutil
import subprocess
import sys

import pytest
from support import COMMAND, FIXTURES, FULL

h5py = pytest.importorskip("h5py", reason="h5py is not installed")
pytest.importorskip("gguf", reason="gguf is not installed")
pytest.importorskip("transformers", reason="transformers is not installed")

ROOT = FIXTURES.parent
pytestmark = pytest.mark.skipif(
    not (ROOT / ".cache/llama.cpp-b9222").exists(), reason="`.ci/llama --install` has not been run"
)


def make(*words):
    script = [sys.executable, ROOT / "scripts/oracles/make.py", "--firstdiff", COMMAND]
    return subprocess.run([*script, *words], capture_output=True, text=True, timeout=300)


def test_it_computes_what_is_stored():
    sample = ["quant_blocks", "qwen3_5_q4_k_m", "rwkv6qwen2_fast_decay", "tiny:gemma3", "tiny:nemotron_h"]
    result = make("--check", *([] if FULL else sample))
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("same ") >= len(sample)


def test_it_finds_a_wrong_value_and_mends_only_that_oracle(tmp_path):
    for name in ["presets.h5", "quant_blocks.h5"]:
        shutil.copy(FIXTURES / "oracles" / name, tmp_path)
    with h5py.File(tmp_path / "presets.h5", "r+") as file:
        groups, right = set(file), file["tiny:lfm2:gguf/state/0/conv"][0, 0]
        file["tiny:lfm2:gguf/state/0/conv"][0, 0] += 1e-3
    before = (tmp_path / "presets.h5").read_bytes()

    result = make("--folder", tmp_path, "--check", "tiny:lfm2:gguf")
    assert (result.returncode, "state/0/conv is off by 1.0e-03" in result.stdout) == (1, True)
    assert (tmp_path / "presets.h5").read_bytes() == before

    assert make("--folder", tmp_path, "tiny:lfm2:gguf").returncode == 0
    with h5py.File(tmp_path / "presets.h5") as file:
        assert set(file) == groups
        assert file["tiny:lfm2:gguf/state/0/conv"][0, 0] == pytest.approx(right, abs=1e-4)
