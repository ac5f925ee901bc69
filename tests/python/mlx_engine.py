"""mlx-lm as an engine, with its modules tapped under their paths."""

import json
import re

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

import firstdiff

TYPES = {"f32": mx.float32, "bf16": mx.bfloat16, "f16": mx.float16}
# The modules that mlx-lm and transformers both have, with the tokens first.
SHARED = re.compile(
    r"model\.layers\.\d+(\.(input_layernorm|self_attn|self_attn\.[qkvo]_proj|mlp|mlp\.(gate|up|down)_proj))?"
)


def older_keys(folder):
    """mlx-lm reads RoPE's settings and the heads' size from where transformers 4 kept them."""
    config = json.loads((folder / "config.json").read_text())
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return {"rope_scaling": None, **config.get("rope_parameters", {}), "head_dim": size}


class MlxEngine:
    def __init__(self, config):
        self.model, _ = load_model(config.model, model_config=older_keys(config.model))
        self.model.set_dtype(TYPES[config.precision])
        self.cache = make_prompt_cache(self.model)
        precision = {"activations": config.precision, "weights": config.precision}
        self.info = firstdiff.EngineInfo(name="mlx-lm", precision=precision)
        for path, module in self.model.named_modules():
            if SHARED.fullmatch(path):
                module.__class__ = self.tapped(type(module), path)

    def tapped(self, kind, path):
        def call(module, *args, **kwargs):
            result = kind.__call__(module, *args, **kwargs)
            self.tap(path, np.array(result.astype(mx.float32)))
            return result

        return type(kind.__name__, (kind,), {"__call__": call})

    def eval(self, seq, tokens, tap):
        self.tap = tap
        tap("logits", np.array(self.model(mx.array([tokens]), cache=self.cache).astype(mx.float32)))
