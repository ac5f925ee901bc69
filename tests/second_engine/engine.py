"""The forward pass of llama, Qwen3, Qwen3.5 and Granite 4, with every stage of docs/dumps.md tapped.

A tap is a copy of a tensor, kept for the dump.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from arithmetic import Array, round_to
from checkpoint import read_model
from routines import Kernels


def rope_frequencies(config: dict[str, Any], head_size: int) -> Array:
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    width = int(head_size * rope.get("partial_rotary_factor", 1))
    frequencies: Array = float(rope.get("rope_theta", 10000)) ** (-np.arange(0, width, 2) / width)
    if rope.get("rope_type") == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        smooth = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= smooth + (1 - smooth) / rope["factor"]
    return frequencies


class Block:
    """Some of a model's weights, the kernels that run them, and the taps of the present step."""

    def __init__(self, config: dict[str, Any], weights: dict[str, Array], kernels: Kernels) -> None:
        self.config, self.weights, self.kernels = config, weights, kernels
        self.is_qwen3_5 = config["model_type"].startswith("qwen3_5")
        self.eps = config.get("rms_norm_eps", 1e-6)
        self.taps: dict[str, Array] = {}

    def tap(self, stage: str, x: Array) -> Array:
        self.taps[stage] = x
        return x

    def linear(self, name: str, x: Array) -> Array:
        return self.kernels.linear(x, self.weights[name + ".weight"], self.weights.get(name + ".bias"))

    def last_linear(self, name: str, x: Array) -> Array:
        """The product that ends a mixer or an MLP. It joins the heads of x."""
        weight, bias = self.weights[name + ".weight"], self.weights.get(name + ".bias")
        return self.kernels.row_parallel_linear(x.reshape(len(x), -1), weight, bias)

    def norm(self, name: str, x: Array) -> Array:
        weight = self.weights[name + ".weight"]
        return self.kernels.store(
            self.kernels.rms_norm(x, 1 + weight if self.is_qwen3_5 else weight, self.eps)
        )


class Layer(Block):
    """A mixer and an MLP. The taps of the last step are also the layer's state."""

    def forward(self, residual: Array, start: int) -> Array:
        """The new residual stream. With fused residuals it is returned, and taken, before it is stored."""
        x = self.tap("mixer_norm", self.norm("input_layernorm", residual))
        residual = self.tap("input", self.kernels.store(residual))
        if "self_attn.q_proj.weight" in self.weights:
            mixed = self.attention(x, start)
        else:
            mixed = self.delta_net(x) if self.is_qwen3_5 else self.mamba(x)
        residual = self.add(residual, self.tap("mixer_out", mixed))
        x = self.tap("mlp_norm", self.norm("post_attention_layernorm", residual))
        residual = self.tap("mixer_residual", self.kernels.store(residual))
        y = self.experts(x) if "mlp.gate.weight" in self.weights else self.mlp("mlp.", x)
        residual = self.add(residual, self.tap("mlp_out", y))
        self.tap("output", self.kernels.store(residual))
        return residual

    def add(self, residual: Array, term: Array) -> Array:
        total = residual + self.kernels.between(term * self.config.get("residual_multiplier", 1))
        return total if "fused-residual" in self.kernels.kinds else self.kernels.store(total)

    def state(self, stage: str, *shape: int) -> Array:
        """What the last step left, or zeros."""
        return self.taps[stage] if stage in self.taps else np.zeros(shape, self.kernels.register)

    def attention(self, x: Array, start: int) -> Array:
        kernels, config = self.kernels, self.config
        heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
        q = self.tap("q_proj", self.linear("self_attn.q_proj", x).reshape(len(x), heads, -1))
        k = self.tap("k_proj", self.linear("self_attn.k_proj", x).reshape(len(x), groups, -1))
        v = self.tap("v_proj", self.linear("self_attn.v_proj", x).reshape(len(x), groups, -1))
        size = k.shape[-1]
        q, gate = q[..., :size], q[..., size:]
        if "self_attn.q_norm.weight" in self.weights:
            q = self.tap("q_norm", self.norm("self_attn.q_norm", q))
            k = self.tap("k_norm", self.norm("self_attn.k_norm", k))
        if config["model_type"] != "granitemoehybrid" or config.get("position_embedding_type") == "rope":
            frequencies = rope_frequencies(config, size)
            q = self.tap("q_rope", kernels.rope(q, start, frequencies))
            k = self.tap("k_rope", kernels.rope(k, start, frequencies))
        for stage, rows in (("k_cache", k), ("v_cache", v)):
            earlier = self.state(stage, 0, groups, size)
            self.tap(stage, np.concatenate([earlier, kernels.to_cache(rows)]))
        k, v = kernels.from_cache(self.taps["k_cache"], k), kernels.from_cache(self.taps["v_cache"], v)
        scale = config.get("attention_multiplier", size**-0.5)
        y = self.tap("attn", kernels.attention(q, k, v, scale))
        if self.is_qwen3_5:
            y = self.tap("attn_gated", kernels.store(y * kernels.between(kernels.sigmoid(gate))))
        return self.last_linear("self_attn.o_proj", y)

    def conv(self, name: str, x: Array) -> Array:
        weight = self.weights[name + ".weight"]
        window = np.concatenate([self.state("conv_state", weight.shape[-1] - 1, x.shape[1]), x])
        self.tap("conv_state", window[len(x) :])
        return self.tap("conv", self.kernels.conv(window, weight, self.weights.get(name + ".bias")))

    def delta_net(self, x: Array) -> Array:
        kernels, weights, count = self.kernels, self.weights, len(x)
        heads, groups = self.config["linear_num_value_heads"], self.config["linear_num_key_heads"]
        qkv = self.tap("qkv_proj", self.linear("linear_attn.in_proj_qkv", x))
        z = self.tap("z_proj", self.linear("linear_attn.in_proj_z", x).reshape(count, heads, -1))
        b = self.tap("b_proj", self.linear("linear_attn.in_proj_b", x))
        a = self.tap("a_proj", self.linear("linear_attn.in_proj_a", x))
        width = groups * self.config["linear_key_head_dim"]
        q, k, v = np.split(self.conv("linear_attn.conv1d", qkv), [width, 2 * width], 1)
        q, k = (part.reshape(count, groups, -1).repeat(heads // groups, 1) for part in (q, k))
        beta = kernels.store(kernels.sigmoid(b))
        g = -kernels.exp(weights["linear_attn.A_log"]) * kernels.softplus(a + weights["linear_attn.dt_bias"])
        state = self.state("recurrent_state", heads, k.shape[-1], z.shape[-1])
        y, state = kernels.delta_net(q, k, v.reshape(z.shape), beta, g, state)
        self.tap("recurrent_state", state)
        y = kernels.rms_norm(self.tap("scan", y), weights["linear_attn.norm.weight"], self.eps)
        y = self.tap("scan_gated", kernels.store(kernels.between(y) * kernels.silu(z)))
        return self.last_linear("linear_attn.out_proj", y)

    def mamba(self, x: Array) -> Array:
        kernels, weights, count = self.kernels, self.weights, len(x)
        heads, groups, size = (self.config["mamba_" + key] for key in ("n_heads", "n_groups", "d_state"))
        inner = len(weights["mamba.norm.weight"])
        z, u, dt = np.split(self.linear("mamba.in_proj", x), [inner, -heads], 1)
        self.taps |= {"z_proj": z, "conv_in": u, "dt_proj": dt}
        u, b, c = np.split(self.conv("mamba.conv1d", u), [inner, inner + groups * size], 1)
        u = u.reshape(count, heads, -1)
        b, c = (part.reshape(count, groups, size).repeat(heads // groups, 1) for part in (b, c))
        dt = kernels.softplus(dt + weights["mamba.dt_bias"])
        state = self.state("recurrent_state", heads, size, inner // heads)
        y, state = kernels.mamba(u, b, c, dt, kernels.exp(weights["mamba.A_log"]), state)
        self.tap("recurrent_state", state)
        y = self.tap("scan", kernels.store(y + weights["mamba.D"][:, None] * u))
        y = self.tap("scan_gated", self.norm("mamba.norm", y.reshape(z.shape) * kernels.silu(z)))
        return self.last_linear("mamba.out_proj", y)

    def mlp(self, prefix: str, x: Array) -> Array:
        if "shared_mlp.input_linear.weight" in self.weights:
            gate, up = np.split(self.linear("shared_mlp.input_linear", x), 2, 1)
            down = "shared_mlp.output_linear"
        else:
            gate, up = self.linear(prefix + "gate_proj", x), self.linear(prefix + "up_proj", x)
            down = prefix + "down_proj"
        act = self.kernels.swiglu(self.tap("mlp_gate", gate), self.tap("mlp_up", up))
        return self.last_linear(down, self.tap("mlp_act", act))

    def experts(self, x: Array) -> Array:
        kernels = self.kernels
        logits = self.tap("router", self.linear("mlp.gate", x))
        rank = np.argsort(np.argsort(-logits, kind="stable"))
        chosen = rank < self.config["num_experts_per_tok"]
        shares = kernels.softmax(logits) * chosen
        shares = self.tap("expert_weights", kernels.store(shares / shares.sum(1, keepdims=True)))
        total = np.zeros_like(x)
        for expert in np.flatnonzero(chosen.any(0)):
            rows = chosen[:, expert]
            gate, up = np.split(
                kernels.linear(x[rows], self.weights["mlp.experts.gate_up_proj"][expert]), 2, 1
            )
            y = kernels.linear(kernels.swiglu(gate, up), self.weights["mlp.experts.down_proj"][expert])
            total[rows] = kernels.between(total[rows] + kernels.between(y * shares[rows, expert, None]))
        total = self.tap("experts_out", kernels.store(total))
        shared = self.tap("shared_out", self.mlp("mlp.shared_expert.", x))
        gate = kernels.between(kernels.sigmoid(self.linear("mlp.shared_expert_gate", x)))
        return kernels.store(total + kernels.between(gate * shared))


class Engine(Block):
    """Runs one sequence. To plant a bug, give one of its `layers` other kernels."""

    def __init__(self, folder: Path, kernels: Kernels) -> None:
        config, stored = read_model(folder)
        weights = {name: round_to(kernels.weight_type, stored.pop(name)) for name in list(stored)}
        super().__init__(config, weights, kernels)
        self.length = 0
        self.layers = []
        for i in range(config["num_hidden_layers"]):
            prefix = f"layers.{i}."
            own = {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
            self.layers.append(Layer(config, own, kernels))

    def eval(self, tokens: Sequence[int], last_row_only: bool = False) -> dict[str, Array]:
        """Appends the tokens, and returns every tap by its name in a dump."""
        kernels, embedding = self.kernels, self.weights["embed_tokens.weight"]
        x = kernels.store(embedding[list(tokens)] * self.config.get("embedding_multiplier", 1))
        taps = {"embed": x}
        for i, layer in enumerate(self.layers):
            x = layer.forward(x, self.length)
            taps |= {f"layers.{i}.{stage}": tensor for stage, tensor in layer.taps.items()}
        self.length += len(tokens)
        x = taps["final_norm"] = self.norm("norm", x[-1:] if last_row_only else x)
        logits = kernels.linear(x, self.weights.get("lm_head.weight", embedding))
        return taps | {"logits": kernels.store(logits / self.config.get("logits_scaling", 1))}
