"""A Llama with the modules and the packed batches of SGLang's, for SGLang's own dump hook to record."""

import concurrent.futures
import importlib.util
import sys
import threading
import types
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

HEADS, KV_HEADS, SIZE, LAYERS = 4, 2, 32, 4  # of tiny:llama


class ForwardBatch(types.SimpleNamespace):
    pass


class LogitsProcessorOutput(types.SimpleNamespace):
    pass


class PPProxyTensors(types.SimpleNamespace):
    pass


def load_hook():
    """The hook's file, run alone. It takes only these three classes from the server."""
    root = Path(importlib.util.find_spec("sglang").origin).parent
    spec = importlib.util.spec_from_file_location(
        "hook", root / "srt/debug_utils/tensor_dump_forward_hook.py"
    )
    hook = importlib.util.module_from_spec(spec)
    names = "sglang.srt.layers.logits_processor", "sglang.srt.model_executor.forward_batch_info"
    with mock.patch.dict(sys.modules, dict.fromkeys(names, sys.modules[__name__])):
        spec.loader.exec_module(hook)
    return hook


class Leaf(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def branch(**children):
    return torch.nn.ModuleDict(children)


class Rank(torch.nn.Module):
    """`in_place` does as SGLang's kernels do: RoPE and the norms overwrite their inputs."""

    def __init__(self, weights, tp, tp_size, layers, all_reduce, in_place):
        super().__init__()
        self.weights, self.tp, self.tp_size, self.in_place = weights, tp, tp_size, in_place
        self.numbers, self.all_reduce = layers, all_reduce
        rope = Leaf(self.rotate)
        self.model = Leaf(self.decode)
        self.model.embed_tokens = Leaf(lambda ids: weights["model.embed_tokens.weight"][ids])
        self.model.layers = torch.nn.ModuleList(self.layer(number, rope) for number in range(LAYERS))
        self.model.norm = self.norm("model.norm")
        head = weights["lm_head.weight"]
        self.logits_processor = Leaf(lambda x: LogitsProcessorOutput(next_token_logits=(x @ head.T).float()))

    def shard(self, name, axis):
        return self.weights[name].chunk(self.tp_size, axis)[self.tp]

    def columns(self, *names):
        weight, bias = (
            torch.cat([self.shard(f"{n}.{kind}", 0) for n in names]) for kind in ("weight", "bias")
        )
        return Leaf(lambda x: (torch.nn.functional.linear(x, weight, bias), None))

    def rows(self, name):
        bias = None if self.tp else self.weights[f"{name}.bias"]
        return Leaf(lambda x: (torch.nn.functional.linear(x, self.shard(f"{name}.weight", 1), bias), None))

    def norm(self, name):
        def apply(x, residual=None):
            total = x if residual is None else x + residual
            y = torch.nn.functional.rms_norm(total, (64,), self.weights[f"{name}.weight"], 1e-6)
            if residual is None:
                return y
            return (x.copy_(y), residual.copy_(total)) if self.in_place else (y, total)

        return Leaf(apply)

    def rotate(self, positions, *both):
        angles = positions[:, None, None] * 100.0 ** -(torch.arange(0, SIZE, 2) / SIZE)
        turned = []
        for x in both:
            a, b = x.unflatten(1, (-1, SIZE)).chunk(2, -1)
            y = torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)
            turned.append(x.copy_(y.flatten(1)) if self.in_place else y.flatten(1).to(x.dtype))
        return tuple(turned)

    def attend(self, q, k, v, number, batch):
        results = []
        for cache, *rows in zip(batch.caches, *(x.split(batch.counts) for x in (q, k, v)), strict=True):
            q, k, v = (x.unflatten(1, (-1, SIZE)).transpose(0, 1) for x in rows)
            old = cache.get((self.tp, number), (k[:, :0], v[:, :0]))
            k, v = cache[self.tp, number] = torch.cat([old[0], k], 1), torch.cat([old[1], v], 1)
            mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
            y = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
            results.append(y.transpose(0, 1).flatten(1))
        return torch.cat(results)

    def layer(self, number, rope):
        at = f"model.layers.{number}."
        return branch(
            self_attn=branch(
                qkv_proj=self.columns(*(f"{at}self_attn.{x}_proj" for x in "qkv")),
                o_proj=self.rows(f"{at}self_attn.o_proj"),
                rotary_emb=rope,
                attn=Leaf(self.attend),
            ),
            mlp=branch(
                gate_up_proj=self.columns(f"{at}mlp.gate_proj", f"{at}mlp.up_proj"),
                down_proj=self.rows(f"{at}mlp.down_proj"),
                act_fn=Leaf(lambda x: torch.nn.functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]),
            ),
            input_layernorm=self.norm(f"{at}input_layernorm"),
            post_attention_layernorm=self.norm(f"{at}post_attention_layernorm"),
        )

    def decode(self, batch, given):
        x, residual = given.tensors.values() if given else (self.model.embed_tokens(batch.input_ids), None)
        for number in self.numbers:
            layer = self.model.layers[number]
            attention, mlp = layer.self_attn, layer.mlp
            x, residual = (
                (layer.input_layernorm(x), x) if residual is None else layer.input_layernorm(x, residual)
            )
            widths = [heads * SIZE // self.tp_size for heads in (HEADS, KV_HEADS, KV_HEADS)]
            q, k, v = attention.qkv_proj(x)[0].split(widths, -1)
            x = attention.attn(*attention.rotary_emb(batch.positions, q, k), v, number, batch)
            x, residual = layer.post_attention_layernorm(self.all_reduce(attention.o_proj(x)[0]), residual)
            x = self.all_reduce(mlp.down_proj(mlp.act_fn(mlp.gate_up_proj(x)[0]))[0])
        if self.numbers[-1] < LAYERS - 1:
            return PPProxyTensors(tensors={"hidden_states": x, "residual": residual})
        return self.model.norm(x, residual)[0]

    def forward(self, batch, given):
        x = self.model(batch, given)
        if isinstance(x, PPProxyTensors):
            return x
        return self.logits_processor(x[torch.tensor(batch.counts).cumsum(0) - 1])


class Server:
    """Each tensor-parallel rank runs in a thread. `ranks[pp][tp]` can be tampered with."""

    def __init__(self, model, folder, dtype=torch.bfloat16, tp=1, pp=1, in_place=False, layers=None):
        weights = {name: x.to(dtype) for name, x in load_file(model / "model.safetensors").items()}
        barrier, terms, hook = threading.Barrier(tp, timeout=60), [None] * tp, load_hook()

        def reducer(rank):
            def all_reduce(x):
                terms[rank] = x
                barrier.wait()
                total = sum(terms[1:], terms[0])
                barrier.wait()
                return total

            return all_reduce

        stages = torch.arange(LAYERS).view(pp, -1).tolist()
        self.ranks = [[Rank(weights, n, tp, own, reducer(n), in_place) for n in range(tp)] for own in stages]
        for stage, ranks in enumerate(self.ranks):
            for rank in ranks:
                hook.register_forward_hook_for_model(rank, str(folder), layers, tp, rank.tp, stage)
        self.caches, self.lengths = {}, {}

    def share(self, request, source, length):
        """A hit in the radix cache."""
        self.caches[request] = {key: [x[:, :length] for x in kv] for key, kv in self.caches[source].items()}
        self.lengths[request] = length

    def run(self, **tokens):
        """One pass. Returns each request's best token."""
        positions = []
        for request, more in tokens.items():
            start = self.lengths.get(request, 0)
            self.lengths[request] = start + len(more)
            positions += range(start, start + len(more))
        batch = ForwardBatch(
            input_ids=torch.tensor([token for more in tokens.values() for token in more]),
            positions=torch.tensor(positions),
            seq_lens=torch.tensor([self.lengths[request] for request in tokens]),
            counts=[len(more) for more in tokens.values()],
            caches=[self.caches.setdefault(request, {}) for request in tokens],
        )
        results = [None] * len(self.ranks[0])
        with concurrent.futures.ThreadPoolExecutor(len(results)) as pool:
            for ranks in self.ranks:
                results = list(pool.map(lambda rank, given: rank(batch, given), ranks, results))
        return dict(zip(tokens, results[0].next_token_logits.argmax(-1).tolist(), strict=True))
