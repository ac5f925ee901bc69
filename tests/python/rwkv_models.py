"""The two built-in families that transformers lacks, as a user would write them in PyTorch."""

import json
import math

import gguf
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from firstdiff.torch import mark


class Weights(nn.Module):
    """The tensors under a prefix, with underscores for dots."""

    def __init__(self, tensors, prefix=""):
        super().__init__()
        for name, tensor in tensors.items():
            if name.startswith(prefix) and (prefix or not name.startswith(("blk.", "model.layers."))):
                setattr(
                    self,
                    name.removeprefix(prefix).removesuffix(".weight").replace(".", "_"),
                    nn.Parameter(tensor),
                )


def rms_norm(x, weight, eps):
    return functional.rms_norm(x, weight.shape, weight, eps)


def token_shift(stage, x):
    """The previous token's row less each token's own."""
    mark(stage, x[:, -1:])
    return functional.pad(x, (0, 0, 1, -1)) - x


class Rwkv6Layer(Weights):
    def forward(self, h):
        x = mark("mixer_norm", rms_norm(h, self.input_layernorm, self.eps))
        h = mark("mixer_residual", h + mark("mixer_out", self.time_mix(x)))
        x = mark("mlp_norm", rms_norm(h, self.post_attention_layernorm, self.eps))
        gate = mark("mlp_gate", functional.linear(x, self.mlp_gate_proj))
        up = mark("mlp_up", functional.linear(x, self.mlp_up_proj))
        act = mark("mlp_act", functional.silu(gate) * up)
        return h + mark("mlp_out", functional.linear(act, self.mlp_down_proj))

    def time_mix(self, x):
        delta, size = token_shift("shift_state", x), self.head_size
        low = torch.tanh((x + delta * self.self_attn_time_maa_x) @ self.self_attn_time_maa_w1).chunk(5, -1)
        shifted = {
            name: x
            + delta * (getattr(self, f"self_attn_time_maa_{name}") + low[i] @ self.self_attn_time_maa_w2[i])
            for i, name in enumerate("rkvwg")
        }

        def project(stage, name, weight):
            y = functional.linear(shifted[name], getattr(self, weight), getattr(self, weight + "_bias", None))
            return mark(stage, y.unflatten(-1, (-1, size)))

        r = project("r_proj", "r", "self_attn_q_proj")
        k = project("k_proj", "k", "self_attn_k_proj")
        v = project("v_proj", "v", "self_attn_v_proj")
        gate = project("gate_proj", "g", "self_attn_gate")
        exponent = torch.tanh(shifted["w"] @ self.self_attn_time_decay_w1) @ self.self_attn_time_decay_w2
        log_decay = mark("log_decay", -(exponent + self.self_attn_time_decay).exp().unflatten(-1, (-1, size)))
        k, v = (each.float().repeat_interleave(r.shape[2] // k.shape[2], dim=2) for each in (k, v))
        decay = log_decay.float().exp()
        k = (k * (1 - decay)).to(x.dtype).float()
        state, rows = torch.zeros(1, r.shape[2], size, size), []
        for t in range(x.shape[1]):
            state = state * decay[:, t, :, :, None] + k[:, t, :, :, None] * v[:, t, :, None, :]
            rows.append((state * r[:, t, :, :, None].float()).sum(-2))
        y = mark("scan", (torch.stack(rows, 1) / math.sqrt(size)).to(x.dtype))
        mark("recurrent_state", state)
        return functional.linear(
            mark("scan_gated", y * torch.sigmoid(gate)).flatten(2), self.self_attn_o_proj
        )


class Rwkv6Qwen2(Weights):
    def __init__(self, folder):
        config, tensors = (
            json.loads((folder / "config.json").read_text()),
            load_file(folder / "model.safetensors"),
        )
        super().__init__(tensors)
        self.layers = nn.ModuleList(
            Rwkv6Layer(tensors, f"model.layers.{i}.") for i in range(config["num_hidden_layers"])
        )
        for layer in self.layers:
            layer.eps, layer.head_size = config["rms_norm_eps"], config["head_dim"]
        self.norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.norm.weight = self.model_norm

    def forward(self, tokens):
        h = self.model_embed_tokens[tokens]
        for layer in self.layers:
            h = layer(h)
        return functional.linear(self.norm(h), self.lm_head)


class Rwkv7Layer(Weights):
    def forward(self, h, first_v):
        x = mark(
            "mixer_norm",
            functional.layer_norm(h, h.shape[-1:], self.attn_norm, self.attn_norm_bias, self.eps),
        )
        mixed, first_v = self.time_mix(x, first_v)
        h = mark("mixer_residual", h + mark("mixer_out", mixed))
        x = mark(
            "mlp_norm",
            functional.layer_norm(h, h.shape[-1:], self.attn_norm_2, self.attn_norm_2_bias, self.eps),
        )
        shifted = x + token_shift("mlp_shift_state", x) * self.channel_mix_lerp_k.flatten()
        act = mark(
            "mlp_act", torch.relu(mark("mlp_up", functional.linear(shifted, self.channel_mix_key))) ** 2
        )
        return h + mark("mlp_out", functional.linear(act, self.channel_mix_value)), first_v

    def low_rank(self, letter, x, function=lambda x: x):
        bias, down, up = (getattr(self, f"time_mix_{letter}{i}", None) for i in range(3))
        return functional.linear(
            function(functional.linear(x, down)), up, None if bias is None else bias.flatten()
        )

    def time_mix(self, x, first_v):
        def heads(y):
            return y.unflatten(-1, (-1, self.head_size))

        delta = token_shift("shift_state", x)
        x_r, x_w, x_k, x_v, x_a, x_g = (x + delta * mix for mix in self.time_mix_lerp_fused.flatten(1))
        r = mark("r_proj", heads(functional.linear(x_r, self.time_mix_receptance)))
        k = mark("k_proj", heads(functional.linear(x_k, self.time_mix_key)))
        v = mark("v_proj", heads(functional.linear(x_v, self.time_mix_value)))
        a = torch.sigmoid(mark("a_proj", heads(self.low_rank("a", x_a))))
        gate = mark("gate_proj", heads(self.low_rank("g", x_g, torch.sigmoid)))
        log_decay = mark(
            "log_decay", heads(-math.exp(-0.5) * torch.sigmoid(self.low_rank("w", x_w, torch.tanh)))
        )
        if first_v is None:
            first_v = v
        else:
            v = mark("v_mixed", v + (first_v - v) * heads(torch.sigmoid(self.low_rank("v", x_v))))
        kappa = functional.normalize(k * heads(self.time_mix_k_k.flatten()), dim=-1)
        k = k * (1 + (a - 1) * heads(self.time_mix_k_a.flatten()))

        state, rows = torch.zeros(1, r.shape[2], self.head_size, self.head_size), []
        decay, removal = log_decay.float().exp(), (kappa * a).float()
        for t in range(x.shape[1]):
            removed = (state * kappa[:, t, :, :, None].float()).sum(-2, keepdim=True)
            update = k[:, t, :, :, None].float() * v[:, t, :, None, :].float()
            state = state * decay[:, t, :, :, None] - removal[:, t, :, :, None] * removed + update
            rows.append((state * r[:, t, :, :, None].float()).sum(-2))
        y = mark("scan", torch.stack(rows, 1).to(x.dtype))
        mark("recurrent_state", state)

        y = functional.layer_norm(y, y.shape[-1:], eps=64e-5) * heads(self.time_mix_ln) + heads(
            self.time_mix_ln_bias
        )
        bonus = (r * k * heads(self.time_mix_r_k.flatten())).sum(-1, keepdim=True) * v
        return functional.linear(
            mark("scan_gated", (y + bonus) * gate).flatten(2), self.time_mix_output
        ), first_v


class Rwkv7(Weights):
    def __init__(self, path):
        file = gguf.GGUFReader(path / "model.gguf" if path.is_dir() else path)
        tensors = {tensor.name: torch.tensor(tensor.data) for tensor in file.tensors}
        super().__init__(tensors)
        count, self.eps, size = (
            file.fields[f"rwkv7.{key}"].contents()
            for key in ("block_count", "attention.layer_norm_epsilon", "wkv.head_size")
        )
        self.layers = nn.ModuleList(Rwkv7Layer(tensors, f"blk.{i}.") for i in range(count))
        for layer in self.layers:
            layer.eps, layer.head_size = self.eps, size
        self.norm = nn.LayerNorm(self.output_norm.shape, self.eps)
        self.norm.weight, self.norm.bias = self.output_norm, self.output_norm_bias

    def forward(self, tokens):
        h, first_v = self.token_embd[tokens], None
        h = functional.layer_norm(h, h.shape[-1:], self.token_embd_norm, self.token_embd_norm_bias, self.eps)
        for layer in self.layers:
            h, first_v = layer(h, first_v)
        return functional.linear(self.norm(h), self.output)
