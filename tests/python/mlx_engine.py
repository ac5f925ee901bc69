"""mlx-lm as an engine, with its modules tapped under their paths."""

import itertools
import json
import re

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import QuantizedKVCache, make_prompt_cache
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


# A module of a Llama layer, and the common stages that its input and its output are.
STAGES = {
    "": (None, "output"),
    ".input_layernorm": (None, "mixer_norm"),
    ".self_attn.q_proj": (None, "q_proj"),
    ".self_attn.k_proj": (None, "k_proj"),
    ".self_attn.v_proj": (None, "v_proj"),
    ".self_attn.o_proj": ("attn", "mixer_out"),
    ".post_attention_layernorm": ("mixer_residual", "mlp_norm"),
    ".mlp.gate_proj": (None, "mlp_gate"),
    ".mlp.up_proj": (None, "mlp_up"),
    ".mlp.down_proj": ("mlp_act", "mlp_out"),
}


class MlxLlamaEngine:
    """A Llama in the type that its folder has, with the common stages and its caches.

    The option `kv_cache`, such as affine8:64, quantises those. With `wrong`, that tensor is 2 % too large.
    """

    def __init__(self, config):
        self.model, _ = load_model(config.model, model_config=older_keys(config.model))
        self.wrong = config.options.get("wrong")
        self.cache = make_prompt_cache(self.model)
        precision = {"activations": config.precision}
        if kind := config.options.get("kv_cache"):
            bits, group = map(int, kind.removeprefix("affine").split(":"))
            self.cache = [QuantizedKVCache(group, bits) for _ in self.cache]
            precision["kv_cache"] = kind
        self.info = firstdiff.EngineInfo(name="mlx-lm", precision=precision)
        modules = dict(self.model.named_modules())
        self.watch(modules["model.embed_tokens"], None, "embed")
        self.watch(modules["model.norm"], None, "final_norm")
        for index in range(len(self.cache)):
            for path, stages in STAGES.items():
                names = (stage and f"layers.{index}.{stage}" for stage in stages)
                self.watch(modules[f"model.layers.{index}{path}"], *names)
            self.watch_rope(modules[f"model.layers.{index}.self_attn"], index)

    def send(self, name, x):
        self.tap(name, np.array(x.astype(mx.float32)))

    def watch(self, module, of_input, of_output):
        kind = type(module)

        def call(module, x, *args, **kwargs):
            if of_input:
                self.send(of_input, x)
            result = kind.__call__(module, x, *args, **kwargs)
            if of_output == self.wrong:
                result = (1.02 * result.astype(mx.float32)).astype(result.dtype)
            self.send(of_output, result)
            return result

        module.__class__ = type(kind.__name__, (kind,), {"__call__": call})

    def watch_rope(self, attention, index):
        rope, stages = attention.pop("rope"), itertools.cycle(["q_rope", "k_rope"])

        def call(x, offset):
            result = rope(x, offset=offset)
            self.send(f"layers.{index}.{next(stages)}", result[0].swapaxes(0, 1))
            return result

        attention.rope = call

    def eval(self, seq, tokens, tap):
        self.tap = tap
        self.send("logits", self.model(mx.array([tokens]), cache=self.cache))

    def states(self, seq, tap):
        self.tap = tap
        for index, cache in enumerate(self.cache):
            for stage, rows in (("k_cache", cache.keys), ("v_cache", cache.values)):
                if isinstance(cache, QuantizedKVCache):
                    rows = mx.dequantize(*rows, group_size=cache.group_size, bits=cache.bits)
                self.send(f"layers.{index}.{stage}", rows[0, :, : cache.offset].swapaxes(0, 1))
