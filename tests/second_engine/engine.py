"""The forward pass of llama, Qwen3, Qwen3.5 and Granite 4, with every stage of docs/stages.md tapped.

A tap is a copy of a tensor, kept for the dump.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from arithmetic import Array, round_to
from checkpoint import read_model
from routines import Kernels

STATES = ("k_cache", "v_cache", "conv_state", "recurrent_state")
PAD_TOKEN = 0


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


@dataclass(frozen=True)
class Piece:
    """The tokens that one step appends to sequence `seq`, between `left` and `right` rows of padding."""

    seq: int
    start: int
    count: int
    left: int = 0
    right: int = 0

    @property
    def real(self) -> slice:
        return slice(self.left, self.left + self.count)

    def padded(self, x: Array) -> Array:
        """Puts rows of zeros around the rows of the real tokens."""
        return np.pad(x, [(self.left, self.right), *[(0, 0)] * (x.ndim - 1)])


class Block:
    """The part of a model whose weights start with `prefix`, and the kernels that run it."""

    prefix = ""

    def __init__(self, config: dict[str, Any], weights: dict[str, Array], kernels: Kernels) -> None:
        self.config, self.weights, self.kernels = config, weights, kernels
        self.is_qwen3_5 = config["model_type"].startswith("qwen3_5")
        self.eps = config.get("rms_norm_eps", 1e-6)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def weight(self, name: str) -> Array:
        return self.weights[self.prefix + name]

    def bias(self, name: str) -> Array | None:
        return self.weight(name + ".bias") if self.has(name + ".bias") else None

    def linear(self, name: str, x: Array) -> Array:
        return self.kernels.linear(x, self.weight(name + ".weight"), self.bias(name))

    def last_linear(self, name: str, x: Array) -> Array:
        """The product that ends a mixer or an MLP. It joins the heads of x."""
        weight = self.weight(name + ".weight")
        return self.kernels.row_parallel_linear(x.reshape(len(x), -1), weight, self.bias(name))

    def norm_weight(self, name: str) -> Array:
        weight = self.weight(name + ".weight")
        return 1 + weight if self.is_qwen3_5 else weight

    def norm(self, name: str, x: Array) -> Array:
        return self.kernels.store(self.kernels.rms_norm(x, self.norm_weight(name), self.eps))


class Layer(Block):
    """A mixer and an MLP. `taps` has the tensors of the present step, in the order of the dataflow."""

    def __init__(self, engine: Engine, index: int, kernels: Kernels) -> None:
        super().__init__(engine.config, engine.weights, kernels)
        self.index, self.prefix, self.states = index, f"layers.{index}.", engine.states
        self.piece = Piece(0, 0, 0)
        self.taps: dict[str, Array] = {}

    def tap(self, stage: str, x: Array) -> Array:
        self.taps[stage] = x[self.piece.real]
        return x

    def state(self, stage: str, *shape: int) -> Array:
        """What the sequence's last step left, or zeros."""
        return self.states.get((self.index, self.piece.seq, stage), np.zeros(shape, self.kernels.register))

    def keep(self, stage: str, x: Array) -> None:
        self.taps[stage] = self.states[self.index, self.piece.seq, stage] = x

    def reset(self, seq: int) -> None:
        for stage in STATES:
            self.states.pop((self.index, seq, stage), None)

    def forward(self, residual: Array, piece: Piece) -> Array:
        """The new residual stream. With fused residuals it is returned, and taken, before it is stored."""
        self.piece, self.taps = piece, {}
        stored = self.tap("input", self.kernels.store(residual))
        x = self.tap("mixer_norm", self.norm("input_layernorm", residual))
        residual = self.add("mixer_residual", stored, self.tap("mixer_out", self.mixer(x)))
        stored = self.tap("mixer_residual", self.kernels.store(residual))
        x = self.tap("mlp_norm", self.norm("post_attention_layernorm", residual))
        y = self.experts(x) if self.has("mlp.gate.weight") else self.mlp("mlp.", x)
        residual = self.add("output", stored, self.tap("mlp_out", y))
        self.tap("output", self.kernels.store(residual))
        return residual

    def add(self, stage: str, residual: Array, term: Array) -> Array:
        total = residual + self.kernels.between(term * self.config.get("residual_multiplier", 1))
        return total if "fused-residual" in self.kernels.kinds else self.kernels.store(total)

    def mixer(self, x: Array) -> Array:
        if self.has("self_attn.q_proj.weight"):
            return self.attention(x)
        return self.delta_net(x) if self.is_qwen3_5 else self.mamba(x)

    def attention(self, x: Array) -> Array:
        kernels, config = self.kernels, self.config
        heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
        q = self.tap("q_proj", self.linear("self_attn.q_proj", x).reshape(len(x), heads, -1))
        k = self.tap("k_proj", self.linear("self_attn.k_proj", x).reshape(len(x), groups, -1))
        v = self.tap("v_proj", self.linear("self_attn.v_proj", x).reshape(len(x), groups, -1))
        q, gate = self.query_and_gate(q, k.shape[-1])
        if self.has("self_attn.q_norm.weight"):
            q = self.tap("q_norm", self.norm("self_attn.q_norm", q))
            k = self.tap("k_norm", self.norm("self_attn.k_norm", k))
        if config["model_type"] != "granitemoehybrid" or config.get("position_embedding_type") == "rope":
            q = self.tap("q_rope", self.rope("q_rope", q))
            k = self.tap("k_rope", self.rope("k_rope", k))
        for stage, rows in (("k_cache", k), ("v_cache", v)):
            earlier = self.state(stage, 0, *rows.shape[1:])
            self.keep(stage, self.write_cache(stage, earlier, kernels.to_cache(rows[self.piece.real])))
        y = self.tap("attn", self.attend(q, k, v, config.get("attention_multiplier", k.shape[-1] ** -0.5)))
        if self.is_qwen3_5:
            y = self.tap("attn_gated", self.gated_attention(y, gate))
        return self.last_linear("self_attn.o_proj", y)

    def query_and_gate(self, q: Array, size: int) -> tuple[Array, Array]:
        return q[..., :size], q[..., size:]

    def rope(self, stage: str, x: Array) -> Array:
        first = self.piece.start - self.piece.left
        return self.kernels.rope(x, first, rope_frequencies(self.config, x.shape[-1]))

    def write_cache(self, stage: str, earlier: Array, rows: Array) -> Array:
        return np.concatenate([earlier, rows])

    def read_cache(self, stage: str, new_rows: Array) -> Array:
        return self.kernels.from_cache(self.taps[stage], new_rows)

    def attend(self, q: Array, k: Array, v: Array, scale: float) -> Array:
        """q, k and v are the step's own rows."""
        real = self.piece.real
        k, v = self.read_cache("k_cache", k[real]), self.read_cache("v_cache", v[real])
        return self.piece.padded(self.kernels.attention(q[real], k, v, scale))

    def gated_attention(self, y: Array, gate: Array) -> Array:
        return self.kernels.store(y * self.kernels.between(self.kernels.sigmoid(gate)))

    def conv(self, name: str, x: Array) -> Array:
        """It starts at the first real token. Pads on the right get a result, which nothing real reads."""
        weight, left = self.weight(name + ".weight"), self.piece.left
        window = np.concatenate([self.state("conv_state", weight.shape[-1] - 1, x.shape[1]), x[left:]])
        y = self.tap("conv", np.pad(self.kernels.conv(window, weight, self.bias(name)), [(left, 0), (0, 0)]))
        self.keep("conv_state", self.next_window(window, weight.shape[-1] - 1))
        return y

    def next_window(self, window: Array, rows: int) -> Array:
        return window[self.piece.count : self.piece.count + rows]

    def delta_net(self, x: Array) -> Array:
        count = len(x)
        heads, groups = self.config["linear_num_value_heads"], self.config["linear_num_key_heads"]
        qkv = self.tap("qkv_proj", self.linear("linear_attn.in_proj_qkv", x))
        z = self.tap("z_proj", self.linear("linear_attn.in_proj_z", x).reshape(count, heads, -1))
        b = self.tap("b_proj", self.linear("linear_attn.in_proj_b", x))
        a = self.tap("a_proj", self.linear("linear_attn.in_proj_a", x))
        width = groups * self.config["linear_key_head_dim"]
        q, k, v = np.split(self.conv("linear_attn.conv1d", qkv), [width, 2 * width], 1)
        q, k = (self.kernels.share_heads(part.reshape(count, groups, -1), heads) for part in (q, k))
        beta, g = self.mask_gates(self.beta(b), self.log_decay(a))
        state = self.state("recurrent_state", heads, k.shape[-1], z.shape[-1])
        y, state = self.scan(q, k, v.reshape(z.shape), beta, g, state)
        y = self.tap("scan", y)
        self.keep("recurrent_state", state)
        return self.last_linear("linear_attn.out_proj", self.tap("scan_gated", self.gated_norm(y, z)))

    def beta(self, b: Array) -> Array:
        return self.kernels.store(self.kernels.sigmoid(b))

    def log_decay(self, a: Array) -> Array:
        rate = self.kernels.exp(self.weight("linear_attn.A_log"))
        return -rate * self.kernels.softplus(a + self.weight("linear_attn.dt_bias"))

    def mask_gates(self, beta: Array, g: Array) -> tuple[Array, Array]:
        """With both at zero, a pad neither writes to the state nor lets it decay."""
        return self.piece.padded(beta[self.piece.real]), self.piece.padded(g[self.piece.real])

    def scan(self, q: Array, k: Array, v: Array, beta: Array, g: Array, state: Array) -> tuple[Array, Array]:
        return self.kernels.delta_net(q, k, v, beta, g, state)

    def gated_norm(self, y: Array, z: Array) -> Array:
        y = self.kernels.rms_norm(y, self.weight("linear_attn.norm.weight"), self.eps)
        return self.kernels.store(self.kernels.between(y) * self.kernels.silu(z))

    def mamba(self, x: Array) -> Array:
        kernels, count = self.kernels, len(x)
        heads, groups, size = (self.config["mamba_" + key] for key in ("n_heads", "n_groups", "d_state"))
        inner = len(self.weight("mamba.norm.weight"))
        z, u, dt = np.split(self.linear("mamba.in_proj", x), [inner, -heads], 1)
        z, u, dt = self.tap("z_proj", z), self.tap("conv_in", u), self.tap("dt_proj", dt)
        u, b, c = np.split(self.conv("mamba.conv1d", u), [inner, inner + groups * size], 1)
        u = u.reshape(count, heads, -1)
        b, c = (kernels.share_heads(part.reshape(count, groups, size), heads) for part in (b, c))
        dt = self.piece.padded(kernels.softplus(dt + self.weight("mamba.dt_bias"))[self.piece.real])
        state = self.state("recurrent_state", heads, size, inner // heads)
        y, state = kernels.mamba(u, b, c, dt, kernels.exp(self.weight("mamba.A_log")), state)
        y = self.tap("scan", kernels.store(y + self.weight("mamba.D")[:, None] * u))
        self.keep("recurrent_state", state)
        y = self.tap("scan_gated", self.norm("mamba.norm", y.reshape(z.shape) * kernels.silu(z)))
        return self.last_linear("mamba.out_proj", y)

    def mlp(self, prefix: str, x: Array) -> Array:
        if self.has("shared_mlp.input_linear.weight"):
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
        shares = self.tap("expert_weights", kernels.store(self.shares(logits, self.choose(logits))))
        total = np.zeros_like(x)
        for expert in np.flatnonzero(shares.any(0)):
            rows = shares[:, expert] != 0
            y = self.expert(expert, x[rows], shares[rows, expert, None])
            total[rows] = kernels.between(total[rows] + y)
        total = self.tap("experts_out", kernels.store(total))
        shared = self.tap("shared_out", self.mlp("mlp.shared_expert.", x))
        return kernels.store(total + kernels.between(self.shared_gate(x) * shared))

    def choose(self, logits: Array) -> Array:
        return np.argsort(np.argsort(-logits, kind="stable")) < self.config["num_experts_per_tok"]

    def shares(self, logits: Array, chosen: Array) -> Array:
        shares = self.kernels.softmax(logits) * chosen
        return shares / shares.sum(1, keepdims=True)

    def expert(self, expert: int, x: Array, share: Array) -> Array:
        """One expert's term for the rows that chose it."""
        kernels = self.kernels
        gate, up = np.split(kernels.linear(x, self.weight("mlp.experts.gate_up_proj")[expert]), 2, 1)
        y = kernels.linear(kernels.swiglu(gate, up), self.weight("mlp.experts.down_proj")[expert])
        return kernels.between(y * share)

    def shared_gate(self, x: Array) -> Array:
        return self.kernels.between(self.kernels.sigmoid(self.linear("mlp.shared_expert_gate", x)))


class Engine(Block):
    """Runs one sequence at a time. To plant a bug, subclass it or replace one of its `layers`."""

    def __init__(self, folder: Path, kernels: Kernels) -> None:
        config, stored = read_model(folder)
        weights = {name: round_to(kernels.weight_type, stored.pop(name)) for name in list(stored)}
        super().__init__(config, weights, kernels)
        self.lengths: dict[int, int] = {}
        self.states: dict[tuple[int, int, str], Array] = {}  # By layer, sequence and stage.
        self.layers = [Layer(self, i, kernels) for i in range(config["num_hidden_layers"])]

    def reset(self, seq: int) -> None:
        self.lengths[seq] = 0
        for layer in self.layers:
            layer.reset(seq)

    def embed(self, tokens: list[int]) -> Array:
        rows = self.weight("embed_tokens.weight")[tokens]
        return self.kernels.store(rows * self.config.get("embedding_multiplier", 1))

    def logits(self, x: Array) -> Array:
        head = self.weight("lm_head.weight" if self.has("lm_head.weight") else "embed_tokens.weight")
        return self.kernels.store(self.kernels.linear(x, head) / self.config.get("logits_scaling", 1))

    def eval(
        self, tokens: Sequence[int], last_row_only: bool = False, seq: int = 0, pads: tuple[int, int] = (0, 0)
    ) -> dict[str, Array]:
        """Appends the tokens, and returns every tap by its name in a dump. Taps leave out the pads."""
        piece = Piece(seq, self.lengths.get(seq, 0), len(tokens), *pads)
        x = self.embed([*[PAD_TOKEN] * piece.left, *tokens, *[PAD_TOKEN] * piece.right])
        taps = {"embed": x[piece.real]}
        for i, layer in enumerate(self.layers):
            x = layer.forward(x, piece)
            taps |= {f"layers.{i}.{stage}": tensor for stage, tensor in layer.taps.items()}
        self.lengths[seq] = piece.start + piece.count
        x = taps["final_norm"] = self.norm("norm", x[piece.real][-1 if last_row_only else 0 :])
        return taps | {"logits": self.logits(x)}
