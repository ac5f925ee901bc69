"""PyTorch models in the styles that people write, and an engine that runs one."""

import contextlib
import copy
import functools
import math
import re

import torch
from torch import nn
from torch.nn import functional

from firstdiff.torch import mark

WIDTH, HEADS, VOCABULARY, EXPERTS = 32, 2, 64, 4


class Attention(nn.Module):
    """With a table of RoPE's angles, and a mask in a buffer."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        size = WIDTH // HEADS
        angles = torch.arange(256.0)[:, None] * 1e4 ** -(torch.arange(0, size, 2) / size)
        self.register_buffer("cos", angles.cos().repeat(1, 2))
        self.register_buffer("sin", angles.sin().repeat(1, 2))
        self.register_buffer("seen", torch.ones(256, 256).tril())
        self.start = 0

    def turn(self, x):
        first, second = x.chunk(2, -1)
        rows = slice(self.start, self.start + x.shape[2])
        return x * self.cos[rows] + torch.cat([-second, first], -1) * self.sin[rows]

    def attend(self, q, k, v):
        scores = self.turn(q) @ self.turn(k).mT / math.sqrt(q.shape[-1])
        return scores.masked_fill(self.seen[: q.shape[2], : q.shape[2]] == 0, -math.inf).softmax(-1) @ v

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


class FusedAttention(Attention):
    """With complex numbers, in inference mode."""

    def turn(self, x):
        turns = torch.complex(self.cos.float(), self.sin.float())[: x.shape[2], : x.shape[3] // 2]
        return (
            torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous()) * turns)
            .flatten(3)
            .to(x.dtype)
        )

    @torch.inference_mode()
    def attend(self, q, k, v):
        return functional.scaled_dot_product_attention(self.turn(q), self.turn(k), v, is_causal=True)


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.forgets_at = None

    def forward(self, x):
        decay, value = torch.sigmoid(self.gate(x)), self.value(x)
        state, rows = torch.zeros_like(x[:, 0]), torch.empty_like(x)
        for t in range(x.shape[1]):
            state = torch.zeros_like(state) if t == self.forgets_at else state
            state = decay[:, t] * state + value[:, t]
            rows[:, t] = state
        return self.out(mark("scan", rows))


class MaskedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 16), nn.ReLU(), nn.Linear(16, WIDTH)) for _ in range(EXPERTS)
        )

    def mix(self, x, weights, chosen):
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == number)
            if len(tokens):
                out.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, slots, None])
        return out

    def forward(self, x):
        return self.mix(x[0], *self.router(x[0]).softmax(-1).topk(2))[None]


class SortedExperts(MaskedExperts):
    def mix(self, x, weights, chosen):
        order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=EXPERTS).tolist()
        results = torch.cat(
            [expert(rows) for expert, rows in zip(self.experts, x[order // 2].split(counts), strict=True)]
        )
        unsorted = torch.empty_like(results)
        unsorted[order] = results
        return torch.einsum("tkc,tk->tc", unsorted.view(len(x), 2, -1), weights)


class Block(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.norm, self.mixer = nn.RMSNorm(WIDTH, 1e-5), mixer()

    def forward(self, h):
        return h + self.mixer(self.norm(h))


class Net(nn.Module):
    def __init__(self, mixer=Recurrence):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.table = nn.Embedding(VOCABULARY, WIDTH)
            self.blocks = nn.ModuleList(Block(mixer) for _ in range(2))
            self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        h = self.table(tokens)
        for block in self.blocks:
            h = block(h)
        return self.head(self.norm(h))


def default_net():
    print("This must not end up in a report.")
    return Net()


def engine_of(net, spoil=lambda _net, _position: None, paths=r"blocks.*"):
    """It runs the whole sequence in each step. `spoil` may first change its copy of the model."""

    class Engine:
        def __init__(self, config):
            self.net = copy.deepcopy(net).to({"f32": torch.float32, "bf16": torch.bfloat16}[config.precision])
            self.tokens = []

        def eval(self, seq, tokens, tap):
            def send(path, _module, _args, y):
                tap(path, y.flatten(0, -2)[-len(tokens) :])

            spoil(self.net, len(self.tokens))
            self.tokens += tokens
            with contextlib.ExitStack() as hooks, torch.no_grad():
                for path, module in self.net.named_modules():
                    if re.fullmatch(paths, path) and "experts" not in path:
                        hooks.enter_context(module.register_forward_hook(functools.partial(send, path)))
                tap("logits", self.net(torch.tensor([self.tokens]))[0, -len(tokens) :])

    return Engine
