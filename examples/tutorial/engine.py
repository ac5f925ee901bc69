"""A llama in NumPy that takes one token at a time. docs/tutorial.md finds its bug.

usage: python engine.py MODEL
"""

import json
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]


def read_weights(file: Path) -> dict[str, Array]:
    """A safetensors file of float32."""
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(data[start:][slice(*entry["data_offsets"])], np.float32).reshape(entry["shape"])
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


class Llama:
    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_text())
        self.weights = read_weights(folder / "model.safetensors")
        self.layers = config["num_hidden_layers"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.size = config["hidden_size"] // self.heads
        self.eps, self.theta = config["rms_norm_eps"], config["rope_theta"]
        self.keys: list[list[Array]] = [[] for _ in range(self.layers)]
        self.values: list[list[Array]] = [[] for _ in range(self.layers)]

    def norm(self, name: str, x: Array) -> Array:
        y: Array = self.weights[f"{name}.weight"] * x / np.sqrt(np.mean(x * x) + np.float32(self.eps))
        return y

    def linear(self, name: str, x: Array) -> Array:
        return self.weights[f"{name}.weight"] @ x

    def rope(self, x: Array, position: int) -> Array:
        half = self.size // 2
        angles = (position * self.theta ** (-np.arange(half) / half)).astype(np.float32)
        a, b = np.split(x.reshape(-1, self.size), 2, axis=1)
        return np.hstack([a * np.cos(angles) - b * np.sin(angles), a * np.sin(angles) + b * np.cos(angles)])

    def attention(self, i: int, x: Array) -> Array:
        name, position = f"model.layers.{i}.self_attn", len(self.keys[i])
        q = self.rope(self.linear(f"{name}.q_proj", x), position)
        k = self.rope(self.linear(f"{name}.k_proj", x), position)
        v = self.linear(f"{name}.v_proj", x).reshape(-1, self.size)
        self.keys[i].append(k)
        self.values[i].append(v)
        keys, values = np.stack(self.keys[i]), np.stack(self.values[i])
        y = np.empty_like(q)
        for head in range(self.heads):
            shared = head % self.kv_heads
            scores = keys[:, shared] @ q[head] / np.float32(self.size**0.5)
            weights = np.exp(scores - scores.max())
            y[head] = weights / weights.sum() @ values[:, shared]
        return self.linear(f"{name}.o_proj", y.reshape(-1))

    def mlp(self, i: int, x: Array) -> Array:
        name = f"model.layers.{i}.mlp"
        gate, up = self.linear(f"{name}.gate_proj", x), self.linear(f"{name}.up_proj", x)
        return self.linear(f"{name}.down_proj", gate / (1 + np.exp(-gate)) * up)

    def forward(self, token: int) -> Array:
        x: Array = self.weights["model.embed_tokens.weight"][token]
        for i in range(self.layers):
            x = x + self.attention(i, self.norm(f"model.layers.{i}.input_layernorm", x))
            x = x + self.mlp(i, self.norm(f"model.layers.{i}.post_attention_layernorm", x))
        logits = self.linear("lm_head", self.norm("model.norm", x))
        return logits


model = Llama(Path(sys.argv[1]))
for token in [5, 9, 2, 7, 31, 8, 100, 64]:
    print(model.forward(token).argmax())
