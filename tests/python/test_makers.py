"""The codecs of quantised folders give the same values as their makers' libraries, to the last bit.

Ours are exact, so they are first rounded to the type in which the library computes.
"""

import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest
from support import FULL

from firstdiff import _native

torch = pytest.importorskip("torch")
makers = pytest.importorskip("makers")

pytestmark = pytest.mark.filterwarnings("ignore")  # The libraries have many.


def format_of(name):
    form = makers.FORMATS[name]
    if not importlib.util.find_spec(form.library):
        pytest.skip(f"{form.library} is not installed; see makers.txt")
    return form


def decoded(folder):
    """By module, one matrix at a time."""
    opened = _native.QuantisedFolder(os.fsencode(folder))
    for name, (shape, first, _) in opened.quantised.items():
        rows = np.arange(first, first + np.prod(shape[:-1])).reshape(shape[:-1])
        yield name.removesuffix(".weight"), torch.from_numpy(opened.decode(rows))


def assert_same(ours, theirs):
    assert theirs.dtype in (torch.float32, torch.bfloat16)
    assert theirs.isfinite().float().mean() > 0.9
    torch.testing.assert_close(ours.float().to(theirs.dtype), theirs, rtol=0, atol=0, equal_nan=True)


def random_like(x):
    return torch.randint(256, x.view(torch.uint8).shape, dtype=torch.uint8).view(x.dtype)


@pytest.mark.parametrize("name", makers.FORMATS)
def test_random_blocks(name, tmp_path):
    form = format_of(name)
    torch.manual_seed(1)
    # Its rows are longer than the runs in which they are decoded, and its groups differ widely in size.
    weight = (torch.randn(192, 1088) * torch.randn(192, 1).exp() * torch.randn(1088).exp() / 50).bfloat16()
    modules = {"rounded": form.quantise(weight)}
    modules["random"] = {
        k: random_like(x) if k in form.codes else x.clone() for k, x in modules["rounded"].items()
    }
    tensors = {f"{path}.{suffix}": x for path, stored in modules.items() for suffix, x in stored.items()}
    ours = dict(decoded(makers.write_folder(tmp_path, form.settings, tensors)))
    assert ours.keys() == modules.keys()
    for path, stored in modules.items():
        assert_same(ours[path], form.decode(stored))
    assert (ours["rounded"] - weight).norm() < 0.7 * weight.norm()


def test_gpt_oss_blocks(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(1)
    blocks = torch.randint(256, (3, 10, 35, 16), dtype=torch.uint8)
    scales = torch.randint(2, 250, (3, 10, 35), dtype=torch.uint8)
    settings = {"quantization_config": {"quant_method": "mxfp4"}}
    makers.write_folder(tmp_path, settings, {"down_proj_blocks": blocks, "down_proj_scales": scales})
    assert_same(dict(decoded(tmp_path))["down_proj"].mT, convert_moe_packed_tensors(blocks, scales))


@pytest.mark.skipif(
    not FULL or "FIRSTDIFF_TRAINED_MODEL" not in os.environ,
    reason="it needs FIRSTDIFF_FULL and FIRSTDIFF_TRAINED_MODEL",
)
@pytest.mark.parametrize("name", makers.FORMATS)
def test_a_trained_model(name, tmp_path):
    """FIRSTDIFF_LAYERS, such as 0,11,29, chooses the layers to quantise. By default they all are."""
    form, layers = format_of(name), os.environ.get("FIRSTDIFF_LAYERS", "").split(",")
    modules = makers.quantise_folder(
        form,
        Path(os.environ["FIRSTDIFF_TRAINED_MODEL"]),
        tmp_path,
        lambda name: layers == [""] or name.split(".")[2] in layers,
    )
    assert modules
    for path, ours in decoded(tmp_path):
        assert_same(ours, form.decode(modules.pop(path)))
    assert not modules
    (tmp_path / "model.safetensors").unlink()
