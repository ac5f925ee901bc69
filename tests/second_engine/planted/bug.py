"""What a planted bug is, and the models and scenarios in which bugs are planted."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from arithmetic import KINDS, Array
from checkpoint import RandomModel
from engine import Layer
from runs import Run, make_steps

LLAMA = RandomModel("llama", 11, "aaa", hidden=128, mlp=352, vocab=256, heads=4, kv_heads=2)
BIASED = replace(LLAMA, seed=12, bias=True)
LARGE_GATES = replace(LLAMA, seed=13, gate_spread=3)
SMALL_EMBEDDING = replace(LLAMA, seed=14, embedding=0.04)
QWEN = replace(LLAMA, family="qwen3_5", seed=15, layers="sasa", head_size=64)
MOE = replace(QWEN, family="qwen3_5_moe", seed=16, layers="sas", mlp=96)

# Scenarios, as keywords of a group's decorator. A piece of 0 tokens is a reset.
SHORT = (17, 5, 1, 1, 1, 1)
LONG = {"pieces": (75, 5, 1, 1)}
REUSED_SLOT = {"pieces": (17, 1, 0, 5, 1, 1)}
TWO_SEQUENCES = {"pieces": (17, 21, 1, 1, 1, 1), "sequences": (0, 1, 0, 1, 0, 1)}
LEFT_PADS = {"pad_to": 8, "pad_side": "left"}
RIGHT_PADS = {"pad_to": 8}
FLASH = {"kinds": ("flash-attention",)}
CHUNKED = {"kinds": ("chunked-delta",)}

PAGE = 16  # Positions in a page of the KV cache.
SUBTLE = 0.008  # A subtle bug changes its tensor by less than this.

# The honest arithmetic around a bug is one of these, chosen by the bug's name.
SURROUNDINGS = ((), ("unfused", "16-bit-rope"), ("fused-residual", "split-k"))


@dataclass(frozen=True)
class Bug:
    name: str
    group: str
    mechanism: str
    layer: int | None  # The first that is wrong. None is the embedding or the head.
    stage: str  # The first that is wrong.
    causes: tuple[str, ...]  # Those that describe the mechanism truly. There may be none.
    run: Run  # In bf16, with every tap.

    def in_type(self, dtype: str) -> Run:
        suitable = {kind for part in KINDS.values() for kind, types in part.items() if dtype in types}
        return replace(self.run, dtype=dtype, kinds=tuple(k for k in self.run.kinds if k in suitable))

    def first_change(self, model: Path) -> tuple[str, float] | None:
        """The first tensor that differs from the right engine's in f32, and its relative L2 error."""
        runs = self.in_type("f32"), replace(self.in_type("f32"), bug=None)
        for wrong, right in zip(*(run.execute(run.engine(model)) for run in runs), strict=True):
            for name, tensor in right.items():
                error = float(np.linalg.norm(wrong[name] - tensor) / np.linalg.norm(tensor))
                if not error < 1e-5:  # Less may come from another order of the same sums.
                    return name, error
        return None


def group(title: str, bugs: list[Bug]) -> Callable[..., Callable[[type], type]]:
    """A decorator that labels a class and adds it to `bugs`. Its other keywords are those of a Run."""

    def label(
        model: RandomModel,
        layer: int | None,
        stage: str,
        *causes: str,
        everywhere: bool = False,
        pieces: tuple[int, ...] = SHORT,
        kinds: tuple[str, ...] = (),
        prompt: str = "random",
        **settings: Any,
    ) -> Callable[[type], type]:
        def add(wrong: type) -> type:
            name = re.sub(r"(?<=.)([A-Z])", r"-\1", wrong.__name__).lower()
            seed = zlib.crc32(name.encode())
            steps = make_steps(prompt, pieces, seed, model.vocab)
            run = Run(model, "bf16", kinds + SURROUNDINGS[seed % len(SURROUNDINGS)], steps, **settings)
            run = replace(run, bug=wrong, bug_layer=None if everywhere else layer)
            bugs.append(Bug(name, title, " ".join((wrong.__doc__ or "").split()), layer, stage, causes, run))
            return wrong

        return add

    return label


class Faulty(Layer):
    """A layer with two shortcuts for a bug that is in one place.

    A method `spoil_STAGE(x)` changes that stage's result. A method `product_NAME(x, weight, bias)` computes
    the product with the matrix NAME, such as `down_proj`. What either returns is then stored.
    """

    @property
    def is_decode(self) -> bool:
        return self.piece.count == 1

    def tap(self, stage: str, x: Array) -> Array:
        spoil = getattr(self, "spoil_" + stage, None)
        return super().tap(stage, self.kernels.store(spoil(x.copy())) if spoil else x)

    def wrong_product(self, name: str, x: Array) -> Array | None:
        product = getattr(self, "product_" + name.rpartition(".")[2], None)
        if product is None:
            return None
        y = product(x.reshape(len(x), -1), self.weight(name + ".weight"), self.bias(name))
        return self.kernels.store(y)

    def linear(self, name: str, x: Array) -> Array:
        y = self.wrong_product(name, x)
        return super().linear(name, x) if y is None else y

    def last_linear(self, name: str, x: Array) -> Array:
        y = self.wrong_product(name, x)
        return super().last_linear(name, x) if y is None else y


def truncate_to_bf16(x: Array) -> Array:
    return (np.asarray(x, np.float32).view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
