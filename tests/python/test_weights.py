"""`weights`, on conversions and quantisations that gguf-py writes."""

import json

import gguf
import numpy as np
import pytest
from support import FIXTURES, command

import firstdiff

SOURCE = FIXTURES / "oracles" / "qwen3_5_sharded"
SETTINGS = FIXTURES / "oracles" / "qwen3_5_mtp_gguf" / "model.gguf"  # of the same sizes
NAMES = {
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "norm": "output_norm",
    "layers.": "blk.",
}


def source_tensors():
    for path in sorted(SOURCE.glob("*.safetensors")):
        data = path.read_bytes()
        size = int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8 : 8 + size]).items():
            if name.startswith("model.language_model."):
                raw = data[8 + size :][slice(*entry["data_offsets"])]
                wide = entry["dtype"] == "F32"
                bits = (
                    np.frombuffer(raw, np.uint32)
                    if wide
                    else np.frombuffer(raw, np.uint16).astype(np.uint32) << 16
                )
                yield (
                    name.removeprefix("model.language_model."),
                    bits.view(np.float32).reshape(entry["shape"]).squeeze(),
                )


def tile_heads(rows):
    """Six value heads over two key heads go from 0 0 0 1 1 1 to 0 1 0 1 0 1."""
    return rows.reshape(2, 3, -1).swapaxes(0, 1).reshape(rows.shape)


def converted(name, value):
    if name.endswith("norm.weight") and "ssm" not in name:
        return value + 1
    if "attn_qkv" in name or "conv1d" in name:
        return np.concatenate([value[:64], tile_heads(value[64:])])
    if "ssm_out" in name:
        return tile_heads(value.T).T
    if name.endswith("ssm_a"):
        return tile_heads(-np.exp(value))
    return tile_heads(value) if any(x in name for x in ("attn_gate", "alpha", "beta", "ssm_dt")) else value


def convert(path, kind="F32", wrong=None, mistake=None):
    """`mistake` makes the tensor `wrong` from its right value and from that of the source."""
    writer = gguf.GGUFWriter(path, "qwen35")
    for key, field in gguf.GGUFReader(SETTINGS).fields.items():
        if key.startswith("qwen35.") and "nextn" not in key:
            writer.add_key_value(key, 4 if "block_count" in key else field.contents(), *field.types)
    for name, source in source_tensors():
        for old, new in NAMES.items():
            name = name.replace(old, new) if "." in old or "_" in old or name == "norm.weight" else name
        value = converted(name, source)
        value = np.ascontiguousarray(mistake(value, source) if name == wrong else value, np.float32)
        stored = gguf.GGMLQuantizationType[kind if value.ndim == 2 and value.shape[1] % 32 == 0 else "F32"]
        writer.add_tensor(name, gguf.quantize(value, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"])
def test_a_right_conversion_passes(tmp_path, kind):
    report = firstdiff.weights(SOURCE, convert(tmp_path / "model.gguf", kind))
    report.assert_passed()
    assert report.compared > 50
    if kind.startswith("Q"):  # the bound is not much wider than a quantiser needs
        assert report.data["worst_passing"]["score"] > 0.4


@pytest.mark.parametrize("kind", ["F32", "Q4_0"])
@pytest.mark.parametrize(
    ("wrong", "mistake", "cause", "words"),
    [
        ("blk.1.attn_norm.weight", lambda right, _: right + 1, "norm_offset", "1 was added twice"),
        ("blk.3.attn_q_norm.weight", lambda _, source: source, "norm_offset", "1 was not added"),
        ("blk.0.ssm_norm.weight", lambda right, _: right + 1, "norm_offset", "this norm has no offset"),
        ("blk.3.attn_v.weight", lambda right, _: right.T, "layout", "transposed"),
        ("blk.2.attn_qkv.weight", lambda right, _: right.T.reshape(right.shape), "layout", "transposed"),
        ("blk.1.attn_qkv.weight", lambda _, source: source, "head_mapping", "both files have one order"),
        ("blk.1.ssm_out.weight", lambda _, source: source, "head_mapping", "both files have one order"),
        ("blk.2.attn_gate.weight", lambda right, _: tile_heads(right), "head_mapping", "heads are reordered"),
        ("blk.0.ssm_dt.bias", lambda _, source: source, "head_mapping", "heads are reordered"),
        (
            "blk.3.attn_q.weight",
            lambda right, _: np.roll(right, 64, 0),
            "head_mapping",
            "heads are reordered",
        ),
        ("blk.0.ffn_up.weight", lambda right, _: right * 1.08, "scale", "multiplied by 1.0"),
        (
            "blk.1.ffn_up.weight",
            lambda right, _: np.vstack([right[:-1], -right[-1:]]),
            "unexplained",
            "differ",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, kind, wrong, mistake, cause, words):
    report = firstdiff.weights(SOURCE, convert(tmp_path / "model.gguf", kind, wrong, mistake))
    assert [(each.name_in_b, each.cause) for each in report.divergences] == [(wrong, cause)], report
    assert words in report.first.message


@pytest.mark.parametrize(
    ("wrong", "mistake", "words"),
    [
        ("blk.2.ssm_out.weight", lambda right, _: right.T, "has shape"),
        ("blk.0.ssm_a", lambda right, _: -right, "must be negative"),
    ],
)
def test_a_file_that_does_not_load_gets_no_verdict(tmp_path, wrong, mistake, words):
    result = command("weights", SOURCE, convert(tmp_path / "model.gguf", "F32", wrong, mistake))
    assert result.returncode == 2
    assert f"'{wrong}' {words}" in result.stderr


def test_the_command(tmp_path):
    path = convert(
        tmp_path / "model.gguf", "Q8_0", "blk.2.post_attention_norm.weight", lambda right, _: right + 1
    )
    result = command("weights", SOURCE, path)
    assert result.returncode == 1
    assert (
        "DIVERGED  layers.2.mlp_norm.weight\n  cause   norm_offset: every value is 1 larger in B"
        in result.stdout
    )
    assert "model.language_model.layers.2.post_attention_layernorm.weight" in result.stdout
    first = json.loads(command("weights", path, SOURCE, "--json").stdout)["first"]
    assert (first["layer"], first["stage"]) == (2, "mlp_norm")
    assert first["message"].endswith("if A was converted from B, 1 was added twice")
    assert command("weights", SOURCE, tmp_path / "absent.gguf").returncode == 2
