"""Reads Hugging Face folders, and writes ones with random weights in any shape."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from arithmetic import Array, round_to

FAMILIES = ("llama", "qwen3", "qwen3_5", "qwen3_5_moe", "granitemoehybrid")
LAYER_TYPES = {"a": "full_attention", "s": "linear_attention", "w": "sliding_attention"}
STORAGE = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8", "I32": "<i4", "U32": "<u4"}


def read_safetensors(path: Path) -> dict[str, Array]:
    """Every tensor of the file. Those in 16 bits are widened to f32."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        offset, shape = start + entry["data_offsets"][0], entry["shape"]
        values = np.frombuffer(data, STORAGE[entry["dtype"]], math.prod(shape), offset).reshape(shape)
        if entry["dtype"] == "BF16":
            values = (values.astype(np.uint32) << np.uint32(16)).view(np.float32)
        tensors[name] = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    return tensors


def write_safetensors(path: Path, tensors: dict[str, Array], dtype: str) -> None:
    header, blobs, offset = {}, [], 0
    for name, values in tensors.items():
        own = {"int32": "I32", "uint32": "U32"}.get(values.dtype.name, dtype.upper())
        if values.dtype.kind == "f":
            values = round_to(dtype, values)
        if own == "BF16":
            values = values.view(np.uint32) >> np.uint32(16)
        blobs.append(values.astype(STORAGE[own]).tobytes())
        end = offset + len(blobs[-1])
        header[name] = {"dtype": own, "shape": values.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *blobs]))


def read_model(folder: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    """The settings of the language model, and its weights by their names after `model.`."""
    config = json.loads((folder / "config.json").read_text())
    weights = {
        name.removeprefix("model.").removeprefix("language_model."): values
        for shard in sorted(folder.glob("*.safetensors"))
        for name, values in read_safetensors(shard).items()
    }
    return config | config.get("text_config", {}), weights


@dataclass(frozen=True)
class RandomModel:
    """A checkpoint with random weights. A scan is the delta net or Mamba-2, whichever the family has."""

    family: str
    seed: int = 0
    layers: str = "a"  # A letter for each: a for attention, s for a scan, w for Qwen3's sliding attention.
    hidden: int = 64
    mlp: int = 96
    vocab: int = 64
    heads: int = 2
    kv_heads: int = 1
    head_size: int = 32  # Granite's is always hidden / heads.
    theta: float = 10000.0
    bias: bool = False  # In llama, on every projection.
    scan_heads: int = 4
    scan_groups: int = 2  # Key heads, or Mamba-2's groups.
    scan_size: int = 32  # Of keys and values, or of Mamba-2's state.
    memory: tuple[float, float] = (2, 300)  # The range of tokens in which a head's state decays by 1/e.
    gate_spread: float = 1.0  # The standard deviation of what goes into a sigmoid or a SiLU.
    outlier: float = 1.0  # The size of two channels of the embedding, as in a trained model's residual.
    stored: str = "bf16"
    embedding: float = 1.0  # Its standard deviation. A trained one is small enough for a norm's ε to matter.
    window: int = 0
    scaling: str = "default"  # Of RoPE: yarn, llama3, longrope or dynamic, each by a factor of 8.
    original_context: int = 0  # That the scaling starts from.
    value_gain: float = 1.0  # The size of attention's values.

    def scaling_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"rope_type": self.scaling, "factor": 8.0}
        if self.scaling != "dynamic":
            settings["original_max_position_embeddings"] = self.original_context
        if self.scaling == "llama3":
            settings |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        if self.scaling == "longrope":
            for key, largest in ("short_factor", 1.5), ("long_factor", 8):
                settings[key] = np.linspace(1, largest, self.head_size // 2).tolist()
        return settings

    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = {
            "model_type": self.family + "_text" * self.family.startswith("qwen3_5"),
            "num_hidden_layers": len(self.layers),
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "vocab_size": self.vocab,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": 32768,
            "tie_word_embeddings": False,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.theta},
        }
        if self.scaling != "default":
            config["rope_parameters"] |= self.scaling_settings()
        if self.scaling == "dynamic":
            config["max_position_embeddings"] = self.original_context
        layer_types = [LAYER_TYPES[letter] for letter in self.layers]
        if self.window:
            config |= {"layer_types": layer_types, "use_sliding_window": True, "sliding_window": self.window}
        if self.family == "granitemoehybrid":
            return config | {
                "layer_types": layer_types,
                "num_local_experts": 0,
                "num_experts_per_tok": 0,
                "shared_intermediate_size": self.mlp,
                "position_embedding_type": "rope" if self.seed % 2 else "nope",
                "embedding_multiplier": 1.5,
                "residual_multiplier": 0.7,
                "attention_multiplier": 0.15,
                "logits_scaling": 3.0,
                "mamba_expand": 2,
                "mamba_n_heads": self.scan_heads,
                "mamba_d_head": 2 * self.hidden // self.scan_heads,
                "mamba_n_groups": self.scan_groups,
                "mamba_d_state": self.scan_size,
                "mamba_d_conv": 4,
            }
        config["head_dim"] = self.head_size
        if self.family == "llama":
            config |= {"attention_bias": self.bias, "mlp_bias": self.bias}
        if self.family.startswith("qwen3_5"):
            config["rope_parameters"]["partial_rotary_factor"] = 0.25
            config |= {
                "layer_types": layer_types,
                "linear_num_value_heads": self.scan_heads,
                "linear_num_key_heads": self.scan_groups,
                "linear_key_head_dim": self.scan_size,
                "linear_value_head_dim": self.scan_size,
                "linear_conv_kernel_dim": 4,
            }
        if self.family == "qwen3_5_moe":
            config |= {
                "num_experts": 8,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 32,
                "shared_expert_intermediate_size": self.mlp,
            }
        return config

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config(), indent=1))
        write_safetensors(folder / "model.safetensors", RandomWeights(self).tensors, self.stored)


class RandomWeights:
    """Draws a model's weights, so that each product's output has about the size of its input."""

    def __init__(self, model: RandomModel) -> None:
        self.model = model
        self.random = np.random.RandomState(model.seed)  # Its numbers are the same in every NumPy.
        self.tensors: dict[str, Array] = {}
        embedding = model.embedding * self.random.standard_normal((model.vocab, model.hidden))
        embedding[:, [1, model.hidden // 2]] *= model.outlier
        self.tensors["model.embed_tokens.weight"] = embedding
        for i, letter in enumerate(model.layers):
            layer = f"model.layers.{i}."
            self.norm(layer + "input_layernorm", model.hidden)
            self.norm(layer + "post_attention_layernorm", model.hidden)
            if letter != "s":
                self.attention(layer + "self_attn.")
            elif model.family == "granitemoehybrid":
                self.mamba(layer + "mamba.")
            else:
                self.delta_net(layer + "linear_attn.")
            self.mlp(layer)
        self.norm("model.norm", model.hidden)
        self.linear("lm_head", model.vocab, model.hidden, 2)

    def matrix(self, shape: tuple[int, ...], gain: float = 1) -> Array:
        return self.random.standard_normal(shape) * (gain / math.sqrt(shape[-1]))

    def linear(self, name: str, rows: int, columns: int, gain: float = 1) -> None:
        self.tensors[name + ".weight"] = self.matrix((rows, columns), gain)
        if self.model.bias and name != "lm_head":
            self.tensors[name + ".bias"] = 0.3 * self.random.standard_normal(rows)

    def norm(self, name: str, size: int) -> None:
        is_offset = self.model.family.startswith("qwen3_5") and "linear_attn" not in name
        self.tensors[name + ".weight"] = self.random.uniform(0.6, 1.4, size) - is_offset

    def decays(self, prefix: str) -> None:
        """A head decays by exp(A_log) · softplus(dt_bias + its input) in each token."""
        shortest, longest = map(math.log, self.model.memory)
        memory = np.exp(self.random.uniform(shortest, longest, self.model.scan_heads))
        dt_bias = self.random.uniform(-3, 0, self.model.scan_heads)
        self.tensors[prefix + "dt_bias"] = dt_bias
        self.tensors[prefix + "A_log"] = -np.log(memory * np.log1p(np.exp(dt_bias)))

    def attention(self, prefix: str) -> None:
        m = self.model
        size = m.hidden // m.heads if m.family == "granitemoehybrid" else m.head_size
        if m.family.startswith("qwen3_5"):
            self.linear(prefix + "q_proj", 2 * m.heads * size, m.hidden, m.gate_spread)
        else:
            self.linear(prefix + "q_proj", m.heads * size, m.hidden, 1.5)
        self.linear(prefix + "k_proj", m.kv_heads * size, m.hidden)
        self.linear(prefix + "v_proj", m.kv_heads * size, m.hidden, m.value_gain)
        self.linear(prefix + "o_proj", m.hidden, m.heads * size, 1.5 / m.value_gain)
        if m.family.startswith("qwen3"):
            self.norm(prefix + "q_norm", size)
            self.norm(prefix + "k_norm", size)

    def delta_net(self, prefix: str) -> None:
        m = self.model
        inner = m.scan_heads * m.scan_size
        channels = inner + 2 * m.scan_groups * m.scan_size
        self.linear(prefix + "in_proj_qkv", channels, m.hidden)
        self.linear(prefix + "in_proj_z", inner, m.hidden, m.gate_spread)
        self.linear(prefix + "in_proj_a", m.scan_heads, m.hidden, 0.5)
        self.linear(prefix + "in_proj_b", m.scan_heads, m.hidden, m.gate_spread)
        self.tensors[prefix + "conv1d.weight"] = self.matrix((channels, 1, 4), m.gate_spread)
        self.decays(prefix)
        self.norm(prefix + "norm", m.scan_size)
        self.linear(prefix + "out_proj", m.hidden, inner, 1.5 / m.gate_spread)

    def mamba(self, prefix: str) -> None:
        m = self.model
        inner = 2 * m.hidden
        channels = inner + 2 * m.scan_groups * m.scan_size
        self.linear(prefix + "in_proj", inner + channels + m.scan_heads, m.hidden)
        self.tensors[prefix + "in_proj.weight"][:inner] *= m.gate_spread
        self.tensors[prefix + "conv1d.weight"] = self.matrix((channels, 1, 4), m.gate_spread)
        self.tensors[prefix + "conv1d.bias"] = 0.3 * self.random.standard_normal(channels)
        self.decays(prefix)
        self.tensors[prefix + "D"] = self.random.uniform(0.5, 1.5, m.scan_heads)
        self.norm(prefix + "norm", inner)
        self.linear(prefix + "out_proj", m.hidden, inner)

    def mlp(self, layer: str) -> None:
        m = self.model
        if m.family == "granitemoehybrid":
            self.linear(layer + "shared_mlp.input_linear", 2 * m.mlp, m.hidden)
            self.linear(layer + "shared_mlp.output_linear", m.hidden, m.mlp, 1.5)
            return
        prefix = layer + "mlp."
        if m.family == "qwen3_5_moe":
            self.linear(prefix + "gate", 8, m.hidden, 1.5)
            self.linear(prefix + "shared_expert_gate", 1, m.hidden, m.gate_spread)
            self.tensors[prefix + "experts.gate_up_proj"] = self.matrix((8, 2 * 32, m.hidden))
            self.tensors[prefix + "experts.down_proj"] = self.matrix((8, m.hidden, 32), 1.5)
            prefix += "shared_expert."
        self.linear(prefix + "gate_proj", m.mlp, m.hidden, m.gate_spread)
        self.linear(prefix + "up_proj", m.mlp, m.hidden)
        self.linear(prefix + "down_proj", m.hidden, m.mlp, 1.5 / m.gate_spread)
