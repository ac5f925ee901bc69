"""`weights`, on what llama.cpp's own quantisers make of a matrix, with and without an importance matrix."""

import ctypes
import json

import gguf
import numpy as np
import pytest
from support import FIXTURES, command

LIBRARIES = sorted(FIXTURES.parent.glob(".cache/llama.cpp-*/lib/libggml-base.so"))
pytestmark = pytest.mark.skipif(not LIBRARIES, reason="needs the llama.cpp that .ci/llama installs")

KINDS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "Q8_0"]
ROWS, COLUMNS = 256, 1024
RANDOM = np.random.default_rng(0)
MATRIX = (0.03 * RANDOM.standard_t(6, (ROWS, COLUMNS))).astype(np.float32)
# Trained models have a few channels that matter millions of times more than the rest.
IMPORTANCE = np.exp(2 * RANDOM.normal(size=COLUMNS)).astype(np.float32)
IMPORTANCE[5::128] *= np.logspace(3, 8, 8, dtype=np.float32)


def quantise(matrix, kind, importance):
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.zeros((ROWS, COLUMNS // size * block_bytes), np.uint8)
    function = ctypes.CDLL(str(LIBRARIES[0])).ggml_quantize_chunk
    function.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    weights = None if importance is None else importance.ctypes.data
    function(kind, matrix.ctypes.data, blocks.ctypes.data, 0, ROWS, COLUMNS, weights)
    return blocks


def write(path, matrix, kind=None, importance=None):
    """A llama of one layer, with `matrix` as its MLP's last."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_embedding_length(ROWS)
    writer.add_feed_forward_length(COLUMNS)
    writer.add_head_count(1)
    writer.add_key_length(2)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes = {f"blk.0.attn_{x}": (2, ROWS) for x in "qkv"} | {"blk.0.attn_output": (ROWS, 2)}
    shapes |= dict.fromkeys(["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"], (ROWS,))
    shapes |= {"token_embd": (2, ROWS), "blk.0.ffn_gate": (COLUMNS, ROWS), "blk.0.ffn_up": (COLUMNS, ROWS)}
    for name, shape in shapes.items():
        writer.add_tensor(name + ".weight", np.ones(shape, np.float16))
    stored = kind and gguf.GGMLQuantizationType[kind]
    writer.add_tensor(
        "blk.0.ffn_down.weight", quantise(matrix, stored, importance) if kind else matrix, raw_dtype=stored
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def compare(folder, matrix, kind, importance):
    files = write(folder / "a.gguf", MATRIX), write(folder / "b.gguf", matrix, kind, importance)
    return json.loads(command("weights", *files, "--json").stdout)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("importance", [None, IMPORTANCE], ids=["plain", "imatrix"])
def test_a_quantised_matrix_passes(tmp_path, kind, importance):
    report = compare(tmp_path, MATRIX, kind, importance)
    assert report["verdict"] == "pass", report["first"]


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q4_K"])
@pytest.mark.parametrize(
    ("part", "factor"),
    [(np.s_[9, :32], 1e4), (np.s_[9, :32], 0), (np.s_[9], -1), (np.s_[:, 7], 0), (np.s_[:, 64:80], 0)],
    ids=["huge block", "zeroed block", "negated row", "zeroed column", "zeroed columns"],
)
def test_a_ruined_part_never_passes(tmp_path, kind, part, factor):
    ruined = MATRIX.copy()
    ruined[part] *= factor
    assert compare(tmp_path, ruined, kind, IMPORTANCE)["first"]["name"] == "layers.0.mlp.down.weight"


@pytest.mark.parametrize("other", ["Q8_0", "Q4_K"])
def test_a_huge_block_does_not_set_its_own_bound_where_both_files_are_quantised(tmp_path, other):
    def verdict(matrix):
        files = (
            write(tmp_path / "a.gguf", MATRIX, other, IMPORTANCE),
            write(tmp_path / "b.gguf", matrix, "Q4_K", IMPORTANCE),
        )
        return json.loads(command("weights", *files, "--json").stdout)["verdict"]

    ruined = MATRIX.copy()
    ruined[9, :32] *= 1e4
    assert (verdict(MATRIX), verdict(ruined)) == ("pass", "diverged")
