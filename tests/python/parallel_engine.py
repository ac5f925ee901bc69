"""A tensor-parallel and a pipeline-parallel engine for tiny:llama, on real ranks of torch.distributed.

`python parallel_engine.py MODEL OUT RANK SIZE` is one rank. It runs each of CASES, and dumps it to
OUT/NAME/rankN. The ranks meet through a file in OUT, and talk over the loopback.
"""

import json
import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from numpy_engine import read_safetensors

from firstdiff.dump import DumpWriter

STEPS = [[5, 200, 9, 131, 2, 77, 250], [140], [3]]
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
JOINED = {
    "layers.{layer}.qkv": ["q_proj", "k_proj", "v_proj"],
    "layers.{layer}.gate_up": ["mlp_gate", "mlp_up"],
}
SUMS = {"embed": "sum", "mixer_out": "sum", "mlp_out": "sum"}


@dataclass(frozen=True)
class Case:
    precision: str
    taps: str  # "partial" or "reduced": before or after each all-reduce; or "outputs" alone
    bug: str = ""  # of the last rank, in layer 2
    pipeline: bool = False

    @property
    def name(self):
        return "-".join(filter(None, ["pp" if self.pipeline else "tp", self.precision, self.taps, self.bug]))


SPLIT_BUGS = ["rope", "cache", "shard", "activation"]
SUM_BUGS = ["columns", "scale", "bias", "vocabulary"]
REDUCE_BUGS = ["skipped", "absent", "norm"]
CASES = [
    *(Case(p, taps, pipeline=pp) for p in TYPES for taps in ("reduced", "outputs") for pp in (False, True)),
    *(Case(p, "partial", bug) for p in TYPES for bug in ["", *SPLIT_BUGS, *SUM_BUGS, "skipped"]),
    *(Case(p, "reduced", bug) for p in TYPES for bug in REDUCE_BUGS),
    *(Case(p, "outputs", bug) for p in TYPES for bug in ("skipped", "absent")),
    *(Case(p, "reduced", bug, pipeline=True) for p in TYPES for bug in ("rope", "handover")),
]


class Rank:
    def __init__(self, spec, weights, case, dump):
        self.spec, self.case, self.dump = spec, case, dump
        self.weights = {name: value.to(TYPES[case.precision]) for name, value in weights.items()}
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.tp, self.tp_size = (0, 1) if case.pipeline else (self.rank, self.size)
        self.layer, self.caches = None, {}

    def has(self, bug):
        return self.case.bug == bug and self.rank == self.size - 1 and self.layer in (2, None)

    def tap(self, stage, value):
        if self.case.taps != "outputs" or stage in ("output", "logits"):
            self.dump.tensor(stage if self.layer is None else f"layers.{self.layer}.{stage}", value)
        return value

    def weight(self, name):
        return self.weights[name if self.layer is None else f"model.layers.{self.layer}.{name}"]

    def share(self, value, axis=0, units=None, of=None):
        """Where there are fewer units than ranks, neighbouring ranks get the same one."""
        parts = min(self.tp_size, units or self.tp_size)
        return value.chunk(parts, axis)[(self.tp if of is None else of) * parts // self.tp_size]

    def joined(self, x, names, units):
        of = 0 if self.has("shard") and "mlp" in names[0] else None
        weight, bias = (
            [self.share(self.weight(f"{n}.{kind}"), 0, u, of) for n, u in zip(names, units, strict=True)]
            for kind in ("weight", "bias")
        )
        return torch.nn.functional.linear(x, torch.cat(weight), torch.cat(bias)), [len(w) for w in weight]

    def reduce(self, stage, partial):
        if self.case.taps == "partial":
            self.tap(stage, partial)
        total = torch.zeros_like(partial) if self.has("absent") and stage == "mlp_out" else partial.clone()
        if self.tp_size > 1:
            dist.all_reduce(total)
        if self.has("skipped") and stage == "mlp_out":
            total = partial
        return total if self.case.taps == "partial" else self.tap(stage, total)

    def row_parallel(self, stage, name, x):
        weight = self.share(self.weight(f"{name}.weight"), 1, of=0 if self.has("columns") else None)
        has_bias = self.tp == 0 or self.has("bias")
        partial = torch.nn.functional.linear(x, weight, self.weight(f"{name}.bias") if has_bias else None)
        return self.reduce(stage, partial / 2 if self.has("scale") else partial)

    def norm(self, name, x):
        wide = x.float()
        unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.spec["rms_norm_eps"])
        offset = 1 if self.has("norm") and self.layer is not None else 0
        return (offset + self.weight(f"{name}.weight")) * unit.to(x.dtype)

    def rope(self, x, positions):
        half = x.shape[-1] // 2
        angles = positions[:, None, None] * self.spec["rope_theta"] ** (-torch.arange(half) / half)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = x[..., :half], x[..., half:]
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    def attention(self, x):
        size, groups = self.spec["head_dim"], self.spec["num_key_value_heads"]
        qkv, widths = self.joined(x, [f"self_attn.{p}_proj" for p in "qkv"], [None, groups, groups])
        q, k, v = (each.reshape(len(x), -1, size) for each in self.tap("qkv", qkv).split(widths, -1))
        keys, values = self.caches.get(self.layer, (k[:0], v[:0]))
        positions = len(keys) + torch.arange(len(x))
        q = self.tap("q_rope", self.rope(q, positions + int(self.has("rope"))))
        k = self.tap("k_rope", self.rope(k, positions))
        keys, values = (
            torch.cat([keys, k]),
            torch.cat([values, v * 0 if self.has("cache") and len(keys) else v]),
        )
        self.caches[self.layer] = self.tap("k_cache", keys), self.tap("v_cache", values)
        keys, values = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (keys, values))
        scores = torch.einsum("thd,shd->hts", q, keys) * size**-0.5
        scores = scores.masked_fill(torch.arange(len(keys)) > positions[:, None], -torch.inf)
        mixed = torch.einsum("hts,shd->thd", scores.float().softmax(-1).to(x.dtype), values)
        return self.row_parallel("mixer_out", "self_attn.o_proj", self.tap("attn", mixed).flatten(1))

    def mlp(self, x):
        both, widths = self.joined(x, ["mlp.gate_proj", "mlp.up_proj"], [None, None])
        gate, up = self.tap("gate_up", both).split(widths, -1)
        opened = gate.sigmoid() if self.has("activation") else torch.nn.functional.silu(gate)
        return self.row_parallel("mlp_out", "mlp.down_proj", self.tap("mlp_act", opened * up))

    def embed(self, tokens):
        table = self.share(self.weight("model.embed_tokens.weight"))
        rows = torch.tensor(tokens) - self.tp * len(table) + int(self.has("vocabulary"))
        is_own = (rows >= 0) & (rows < len(table))
        return self.reduce("embed", table[rows * is_own] * is_own[:, None])

    def eval(self, tokens):
        self.dump.eval(tokens)
        layers = torch.arange(self.spec["num_hidden_layers"])
        stage, stages = (self.rank, self.size) if self.case.pipeline else (0, 1)
        if stage == 0:
            h = self.embed(tokens)
        else:
            h = torch.empty(len(tokens), self.spec["hidden_size"], dtype=TYPES[self.case.precision])
            dist.recv(h, stage - 1)
            h = h.flip(0) if self.has("handover") else h
        for layer in layers.chunk(stages)[stage].tolist():
            self.layer = layer
            x = self.tap("mixer_norm", self.norm("input_layernorm", self.tap("input", h)))
            h = self.tap("mixer_residual", h + self.attention(x))
            h = self.tap(
                "output", h + self.mlp(self.tap("mlp_norm", self.norm("post_attention_layernorm", h)))
            )
        self.layer = None
        if stage + 1 < stages:
            dist.send(h, stage + 1)
        else:
            x = self.tap("final_norm", self.norm("model.norm", h))
            self.tap("logits", x[-1:] @ self.share(self.weight("lm_head.weight")).T)


def main(model, out, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(out / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(minutes=3))
    spec = json.loads((model / "config.json").read_text())
    weights = {name: torch.tensor(w) for name, w in read_safetensors(model / "model.safetensors").items()}
    for case in CASES:
        kind = "pp" if case.pipeline else "tp"
        with DumpWriter(
            out / case.name / f"rank{rank}",
            precision={"activations": case.precision},
            rank={kind: rank, f"{kind}_size": size},
            mapping={"joined": JOINED, "ranks": SUMS if case.taps == "partial" else {}},
        ) as dump:
            engine = Rank(spec, weights, case, dump)
            for tokens in STEPS:
                engine.eval(tokens)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
