"""Presets with the head sizes that vLLM's CPU kernels take.

python tests/python/vllm_models.py PRESET FOLDER
"""

import json
import re
import sys

import numpy as np
from safetensors.numpy import load_file, save_file

import firstdiff

WIDE_DELTA_NET = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
# By the end of a weight's name: the axis that grows with the heads.
ATTENTION_AXES = {r"[qk]_(layer)?norm\.weight": 0}
DELTA_NET_AXES = {
    r"linear_attn\.(in_proj_qkvz?|in_proj_z|conv1d|norm)\.weight": 0,
    r"attn\.out_proj\.weight": 1,
}


def _resample(tensors, axes, factor):
    """A wider weight is drawn from the values of the narrow one."""
    random = np.random.default_rng(0)
    for name, x in sorted(tensors.items()):
        for axis in (axis for pattern, axis in axes.items() if re.search(pattern + "$", name)):
            shape = [size * factor if each == axis else size for each, size in enumerate(x.shape)]
            tensors[name] = random.choice(x.ravel(), shape) / np.float32(factor**0.5 if axis else 1)


def widen(folder):
    whole = json.loads((folder / "config.json").read_text())
    config = whole.get("text_config", whole)
    tensors = load_file(folder / "model.safetensors")
    if config.get("head_dim", 16) == 16 and config["num_key_value_heads"] % 2 == 0:
        # Half as many heads, twice as wide, leave the matrices as they are.
        config |= {key: config[key] // 2 for key in ("num_attention_heads", "num_key_value_heads")}
        config["head_dim"] = 32
        _resample(tensors, ATTENTION_AXES, 2)
    if "linear_key_head_dim" in config:
        _resample(tensors, DELTA_NET_AXES, 64 // config["linear_key_head_dim"])
        config |= WIDE_DELTA_NET
    if "conv_L_cache" in config:  # Released configs have this key, and only vLLM reads it.
        config["conv_dim"] = config["hidden_size"]
    tensors = {name: x.copy() for name, x in tensors.items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(whole))
    return folder


def make(preset, folder):
    return widen(firstdiff.make_model(preset, folder))


if __name__ == "__main__":
    make(*sys.argv[1:])
