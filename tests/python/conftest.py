"""Reports that several tests read."""

import json
import shutil

import pytest
from support import FIXTURES, HOSTILE, command


@pytest.fixture(scope="session")
def hostile_out(tmp_path_factory):
    """The reports on a dump with NaN in it, whose every name holds markup and control characters."""
    root = tmp_path_factory.mktemp("hostile")
    name = HOSTILE.replace("/", "") + "\udcff"  # the last byte is not UTF-8
    model = shutil.copytree(FIXTURES / "dumps" / "model", root / f"m{name}")
    dump = shutil.copytree(FIXTURES / "dumps" / "clean_fp32", root / f"d{name}")
    manifest = json.loads((dump / "manifest.json").read_text())
    (dump / "manifest.json").write_text(json.dumps({**manifest, "engine": HOSTILE, "device": HOSTILE}))

    data = bytearray((dump / "3.safetensors").read_bytes())
    size = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + size])
    for tensor, value in (("layers.1.mlp_out", b"\0\0\xc0\x7f"), ("logits", b"\0\0\x80\x7f")):
        start = 8 + size + header[tensor]["data_offsets"][0]
        data[start : start + 4] = value
    (dump / "3.safetensors").write_bytes(data)

    (root / "waivers.json").write_text(json.dumps({"waivers": [{"stage": "attn", "reason": HOSTILE}]}))
    out = root / "out"
    result = command("check", "--model", model, dump, "--waivers", root / "waivers.json", "--out", out)
    assert result.returncode == 1, result.stderr
    (out / "stdout").write_text(result.stdout)
    return out
