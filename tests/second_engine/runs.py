"""One run of the engine: what it is, how it becomes a dump, and what `firstdiff check` says of it."""

from __future__ import annotations

import json
import os
import random
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from arithmetic import ANY, KINDS, Array
from checkpoint import FAMILIES, RandomModel, write_safetensors
from engine import STATES, Engine, Layer
from routines import Kernels

Steps = tuple[tuple[int, ...], ...]

OUTPUTS = {"output", "logits"}
TAPS = ("all", "all-but-states", "outputs", "outputs-and-states")
PROMPTS = ("random", "repeated", "two-in-turn", "run-of-40")


@dataclass(frozen=True)
class Run:
    model: RandomModel | Path
    dtype: str
    kinds: tuple[str, ...]
    steps: Steps  # One without tokens resets its sequence.
    taps: str = "all"  # One of TAPS, or "logits".
    last_row_only: bool = False  # Of the logits.
    declare_choices: bool = True
    bug: type[Kernels | Layer | Engine] | None = None  # What replaces the right class.
    bug_layer: int | None = 0  # None is every layer.
    sequences: tuple[int, ...] = ()  # Of each step, unless all are sequence 0.
    pad_to: int = 1  # A prefill is padded to a multiple of this, which the dump does not show.
    pad_side: str = "right"
    steps_without_states: tuple[int, ...] = ()
    kernels: type[Kernels] = Kernels  # Those of the other layers.
    layers: type[Layer] = Layer  # The other layers themselves.
    batches: tuple[int, ...] = ()  # How many of the steps go into each step of the dump, unless it is one.
    declared: dict[str, Any] = field(
        default_factory=dict
    )  # More for the manifest's `precision`; None removes.
    # Makes two folders out of the model's: the one that the engine loads, and the one that it is judged by.
    repack: Callable[[Path], tuple[Path, Path]] | None = None

    def __str__(self) -> str:
        model = (
            self.model.name if isinstance(self.model, Path) else f"{self.model.family} {self.model.layers}"
        )
        distinct = len({token for step in self.steps for token in step})
        pieces = "+".join(str(len(step)) for step in self.steps)
        kinds = " ".join(self.kinds) or "plain"
        return f"{model}, {self.dtype}, {kinds}; taps: {self.taps}; {pieces} tokens, {distinct} distinct"

    def is_tapped(self, name: str) -> bool:
        stage = name.rpartition(".")[2]
        if self.taps == "logits":
            return stage == "logits"
        if stage in STATES:
            return self.taps in ("all", "outputs-and-states")
        return stage in OUTPUTS or self.taps.startswith("all")

    def write_model(self, folder: Path) -> tuple[Path, Path]:
        """The folder that the engine loads, and the one that it is judged by. A random one is written."""
        model = self.model if isinstance(self.model, Path) else folder / "model"
        if isinstance(self.model, RandomModel):
            self.model.write(model)
        return self.repack(model) if self.repack else (model, model)

    def engine(self, model: Path) -> Engine:
        kernels = self.kernels(self.dtype, self.kinds)
        if self.bug and issubclass(self.bug, Engine):
            return self.bug(model, kernels)
        engine = Engine(model, kernels)
        engine.layers = [self.layers(engine, i, kernels) for i in range(len(engine.layers))]
        if self.bug:
            for i in range(len(engine.layers)) if self.bug_layer is None else [self.bug_layer]:
                if issubclass(self.bug, Layer):
                    engine.layers[i] = self.bug(engine, i, kernels)
                else:
                    engine.layers[i].kernels = self.bug(self.dtype, self.kinds)
        return engine

    def steps_by_sequence(self) -> list[tuple[int, tuple[int, ...]]]:
        return list(zip(self.sequences or [0] * len(self.steps), self.steps, strict=True))

    def execute(self, engine: Engine) -> list[dict[str, Array]]:
        """Every tap of each step."""
        results: list[dict[str, Array]] = []
        for seq, tokens in self.steps_by_sequence():
            if not tokens:
                engine.reset(seq)
                results.append({})
                continue
            spare = -len(tokens) % self.pad_to if len(tokens) > 1 else 0
            pads = (spare, 0) if self.pad_side == "left" else (0, spare)
            # exp(-x) may overflow inside a sigmoid, which is then 0. A bug may make NaN.
            with np.errstate(over="ignore", invalid="ignore" if self.bug else "warn"):
                taps = engine.eval(tokens, self.last_row_only, seq, pads)
            results.append({name: tensor.copy() for name, tensor in taps.items()})
        return results

    def write_dump(self, dump: Path, engine: Engine, results: list[dict[str, Array]]) -> None:
        dump.mkdir(parents=True, exist_ok=True)
        steps, left = [], list(zip(self.steps_by_sequence(), results, strict=True))
        for i, count in enumerate(self.batches or [1] * len(results)):
            step, taps = as_one_step(left[:count])
            steps.append(step)
            del left[:count]
            kept = {name: tensor for name, tensor in taps.items() if self.is_tapped(name)}
            if i in self.steps_without_states:
                kept = {
                    name: tensor for name, tensor in kept.items() if name.rpartition(".")[2] not in STATES
                }
            if kept:
                write_safetensors(dump / f"{i}.safetensors", kept, "f64" if self.dtype == "f64" else "f32")
        precision = engine.kernels.declaration(self.declare_choices) | self.declared
        manifest = {
            "format": "firstdiff-dump/1",
            "engine": "second engine",
            "precision": {key: value for key, value in precision.items() if value is not None},
            "steps": steps,
        }
        if engine.config.get("mamba_n_groups", 1) > 1:
            manifest["conventions"] = ["mamba-norm-whole"]
        (dump / "manifest.json").write_text(json.dumps(manifest))

    def write(self, folder: Path) -> Path:
        """Writes `folder`/dump, and a random model as `folder`/model. Returns the model's folder."""
        loaded, model = self.write_model(folder)
        engine = self.engine(loaded)
        self.write_dump(folder / "dump", engine, self.execute(engine))
        return model

    def check(self, program: Path, folder: Path) -> dict[str, Any]:
        return check_dump(program, self.write(folder), folder / "dump")


def as_one_step(
    pieces: list[tuple[tuple[int, tuple[int, ...]], dict[str, Array]]],
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The manifest's entry and the tensors. Each piece is a sequence and its tokens, and then its taps."""
    if len(pieces) == 1:
        (seq, tokens), taps = pieces[0]
        return {"op": "eval", "seq": seq, "tokens": tokens} if tokens else {"op": "reset", "seq": seq}, taps
    batch = [{"seq": seq, "tokens": tokens} for (seq, tokens), _ in pieces]
    tensors = {f"seq.{seq}.{name}": tensor for (seq, _), taps in pieces for name, tensor in taps.items()}
    return {"op": "eval", "batch": batch}, tensors


def check_dump(program: Path, model: Path, dump: Path) -> dict[str, Any]:
    """The JSON report. Without one, the verdict is `error` and the reason is the program's message."""
    command = [str(program), "check", "--json", "--model", str(model), str(dump)]
    done = subprocess.run(command, capture_output=True, text=True, env={"OMP_NUM_THREADS": "1", **os.environ})
    if done.returncode not in (0, 1, 3):
        return {"verdict": "error", "reason": f"exit status {done.returncode}: {done.stderr.strip()}"}
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def highest_score(report: dict[str, Any]) -> float:
    """Of any tensor. A report spells an infinite score as null."""
    found = [*report.get("divergences", []), *filter(None, [report.get("worst_passing")])]
    return max((float("inf") if each["score"] is None else each["score"] for each in found), default=0.0)


def summary(report: dict[str, Any]) -> str:
    verdict = f"{report['verdict']} (highest score {highest_score(report):.3g})"
    if first := report.get("first"):
        place = f"step {first['step']}, layer {first['layer']}, {first['stage']}"
        return f"{verdict} at {place}: {first['cause']}: {first['message']}"
    return f"{verdict}: {report['reason']}" if report.get("reason") else verdict


def make_steps(prompt: str, pieces: tuple[int, ...], seed: int = 0, vocab: int = 64) -> Steps:
    """A prompt of one of the PROMPTS, cut into pieces of these lengths. A piece of 1 is a decode step."""
    draw, length = random.Random(seed), sum(pieces)
    tokens = [draw.randrange(vocab) for _ in range(length)]
    if prompt == "repeated":
        tokens = tokens[:1] * length
    elif prompt == "two-in-turn":
        tokens = (draw.sample(range(vocab), 2) * length)[:length]
    elif prompt == "run-of-40":
        start = draw.randrange(max(1, length - 40))
        tokens[start : start + 40] = [tokens[start]] * 40
    ends = np.cumsum(pieces)
    return tuple(tuple(tokens[end - count : end]) for count, end in zip(pieces, ends, strict=True))


def random_model(draw: random.Random, seed: int) -> RandomModel:
    family = draw.choice([*FAMILIES, "qwen3_5"])
    heads, kv_heads = draw.choice([(1, 1), (2, 1), (2, 2), (4, 2), (4, 1)])
    scan_heads, scan_groups, scan_size = draw.choice(
        [(2, 1, 64), (2, 2, 32), (4, 2, 32), (4, 1, 16), (16, 2, 8)]
    )
    # A few are wide or have very many heads, and one layer of those is all that the time allows.
    hidden = draw.choice([32, 64, 64, 96, 128, 512])
    if family.startswith("qwen3_5") and draw.random() < 0.15:
        scan_heads, scan_groups, scan_size = draw.choice([(48, 4, 8), (1, 1, 128)])
    if family == "granitemoehybrid":
        hidden = min(hidden, 128)
    is_hybrid = family not in ("llama", "qwen3")
    layers = draw.choice(["sa", "as", "s", "ss"] if is_hybrid else ["a", "aa"])
    return RandomModel(
        family,
        seed,
        layers=layers[:1] if hidden > 128 else layers,
        hidden=hidden,
        mlp=draw.choice([40, 64, 96, 160]),
        heads=heads,
        kv_heads=kv_heads,
        head_size=draw.choice([16, 32, 64] if heads > 1 else [64, 128]),
        theta=draw.choice([100.0, 1e4, 1e6]),
        bias=family == "llama" and draw.random() < 0.3,
        scan_heads=scan_heads,
        scan_groups=scan_groups,
        scan_size=scan_size,
        memory=draw.choice([(0.2, 20), (2, 300), (2, 300), (1000, 30000)]),
        gate_spread=draw.choice([1, 1, 2, 4]),
        outlier=draw.choice([1, 1, 1, 30]),
        stored=draw.choice(["bf16", "bf16", "f32"]),
    )


def random_run(seed: int) -> Run:
    """A correct engine: everything about it follows from the seed."""
    draw = random.Random(seed)
    model, dtype = random_model(draw, seed), draw.choice(ANY)
    if dtype == "f16" and model.family == "granitemoehybrid":
        # Mamba-2's scan grows as the cube of this, and at 4 its true value may be too large for f16.
        model = replace(model, gate_spread=min(model.gate_spread, 2))
    kinds: list[str] = []
    for part, options in KINDS.items():
        suitable = [kind for kind, types in options.items() if dtype in types]
        unused = {
            "gpu": not {"tensor-cores", "tf32", "3xtf32", "f16-inputs"}.intersection(kinds),
            "attention": "a" not in model.layers,
            "rope": "a" not in model.layers,
            "scan": "s" not in model.layers or model.family == "granitemoehybrid",
        }
        if draw.random() < (0.7 if part in ("products", "attention", "scan") else 0.35) and suitable:
            kinds += [] if unused.get(part) else [draw.choice(suitable)]
    prompt = draw.choice(["random", *PROMPTS])
    length = draw.choice([2, 7, 17, 33, 48, 63, 64, 65, 70, 129])
    if prompt == "run-of-40":
        length = max(length, 48)
    if model.hidden > 128:
        length = min(length, 65)
    cut = draw.randrange(1, length) if draw.random() < 0.35 else 0
    prefill = (cut, length - cut) if cut else (length,)
    steps = make_steps(prompt, prefill + (1,) * draw.randint(1, 3), seed)
    return Run(model, dtype, tuple(kinds), steps, draw.choice(["all", *TAPS]), draw.random() < 0.3)
