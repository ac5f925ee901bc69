"""Tries the PyTorch reference on a tiny model of each causal type of transformers.

    sweep.py --jobs 2 --table docs/types.md    every type; writes the table
    sweep.py gpt2 jamba                        these alone

transformers is the engine. It runs in f32 and bf16, with every module tapped and with layer outputs alone,
and then once with a bug. The exit status is 1 if a type that runs raises a false alarm or hides its bug.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Each type has a process of its own.

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import firstdiff
from firstdiff._transformers_model import quietly
from firstdiff.transformers import TransformersEngine

TYPES = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# What a real config.json gives, and transformers' defaults for the type do not.
MISSING = json.loads(Path(__file__).with_name("missing.json").read_text())
PRECISIONS: tuple[Literal["f32", "bf16"], ...] = ("f32", "bf16")
# A prompt in two pieces that passes the tiny models' sliding windows, and two decode steps.
PIECES = (13, 6, 1, 1)
BUG_STEP = 2
LEAST_CHANGE = 0.1  # of the first tensor that a bug changes; bf16 can hide a smaller one
OPTIONS = {"names": "modules", "attention": "eager"}


@dataclass
class Outcome:
    kind: str
    refusal: str = ""
    worst: dict[str, float] = field(default_factory=dict)  # score, by precision
    problems: list[str] = field(default_factory=list)
    finding: str = ""  # a bug in transformers' own cache
    bug: str = ""
    seconds: float = 0


def scenario() -> firstdiff.Scenario:
    draw = random.Random(0)
    steps = [{"op": "eval", "seq": 0, "tokens": [draw.randrange(3, 60) for _ in range(n)]} for n in PIECES]
    return firstdiff.Scenario("pieces", steps=steps)


class Bug(TorchDispatchMode):  # type: ignore[misc]
    """Spoils the nth sum or product of activations that a layer makes. It counts them all."""

    def __init__(self, nth: int = -1, how: str = "") -> None:
        super().__init__()
        self.nth, self.how, self.count = nth, how, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if (
            func.overloadpacket.__name__ not in ("add", "mul")
            or not out.is_floating_point()
            or out.numel() < 32
        ):
            return out
        self.count += 1
        if self.count != self.nth:
            return out
        if self.how == "dropped":
            return args[0].expand_as(out).to(out.dtype).clone()
        return out * 1.5 if self.how == "scaled" else out.roll(1, -1)


def with_bug(bug: Bug, model: Any) -> Any:
    class Buggy(TransformersEngine):
        steps = 0

        def eval(self, seq: int, tokens: list[int], tap: firstdiff.Tap) -> None:
            with bug if self.steps == BUG_STEP else contextlib.nullcontext():
                super().eval(seq, tokens, tap)
            self.steps += 1

    return lambda config: Buggy(config, model)


def place_of(first: firstdiff.Finding | None) -> str:
    return (
        f"step {first.step}, layer {first.layer}, {first.stage}: {first.cause}" if first else "no divergence"
    )


def plant(model: Path, folder: Path, outcome: Outcome) -> None:
    """The first tensor that differs from a clean run, bit for bit, is where the bug must be found."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.bfloat16, attn_implementation="eager"
    )
    shared: dict[str, Any] = {"scenario": scenario(), "engine_options": OPTIONS, "reference": "transformers"}
    counter, draw = Bug(), random.Random(outcome.kind)
    firstdiff.record(model, with_bug(counter, loaded), out=folder / "clean.h5", **shared)
    for attempt in range(8):
        bug = Bug(draw.randint(1, counter.count), draw.choice(["dropped", "scaled", "rolled"]))
        trace = folder / f"bug{attempt}.h5"
        firstdiff.record(model, with_bug(bug, loaded), out=trace, **shared)
        difference = firstdiff.diff(folder / "clean.h5", trace)
        changed = next((each for each in difference.tensors if each.status == "diverged"), None)
        if changed and (changed.relative_l2 or 0) >= LEAST_CHANGE:
            break
    else:
        outcome.problems.append("no bug could be planted")
        return
    first = firstdiff.check(model, trace, reference="transformers").first
    if first and (first.step, first.layer, first.stage) == (changed.step, changed.layer, changed.stage):
        outcome.bug = f"{bug.how}, {first.cause}"
    else:
        outcome.problems.append(f"a bug in layer {changed.layer}, {changed.stage} gives {place_of(first)}")


def judge(model: Path, outcome: Outcome) -> None:
    for precision in PRECISIONS:
        for stages in (None, "output,logits"):
            report = firstdiff.run(
                model,
                "transformers",
                reference="transformers",
                scenario=scenario(),
                precision=precision,
                engine_options=OPTIONS,
                stages=stages,
            )
            remark, first = report.data["scenarios"][0]["remark"], report.first
            if first and remark and first.step > 0:
                outcome.finding = remark.partition(", so ")[0].partition("by up to ")[2]
                return
            if report.verdict != "pass":
                outcome.problems.append(
                    f"{precision}, {stages or 'every module'}: {report.reason or place_of(first)}"
                )
            else:
                outcome.worst[precision] = max(
                    outcome.worst.get(precision, 0), report.data["worst_passing"]["score"]
                )


def make_tiny(kind: str, folder: Path) -> Path:
    like: str | Path = kind
    if kind in MISSING:
        like = folder / "real.json"
        like.write_text(transformers.CONFIG_MAPPING[kind](**MISSING[kind]).to_json_string(use_diff=False))
    return firstdiff.make_model_like(like, folder / "tiny")


def try_type(kind: str) -> Outcome:
    outcome, start = Outcome(kind), time.process_time()
    with quietly(), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            model = make_tiny(kind, folder)
            judge(model, outcome)
            if not outcome.problems and not outcome.finding:
                plant(model, folder, outcome)
        except (firstdiff.InputError, firstdiff.EngineError) as error:
            outcome.refusal = re.sub(rf"({re.escape(name)}/[\w./]+|^{kind}): | \(/[^()]*\)", "", str(error))
    outcome.seconds = round(time.process_time() - start, 1)
    return outcome


def table_of(outcomes: list[Outcome]) -> str:
    def cell(text: str) -> str:
        return "`" + " ".join(text.replace("`", "'").replace("|", "/").split())[:230] + "`"

    clean = [each for each in outcomes if not (each.refusal or each.problems or each.finding)]
    lines = [
        "# Model types",
        "",
        f"`scripts/model_types/sweep.py` wrote this page for transformers {transformers.__version__}. "
        "[Its method](pytorch.md#measurements) is described with the PyTorch reference.",
        "",
        f"Of {len(outcomes)} causal types, **{len(clean)}** pass all clean runs and have their bug placed.",
    ]

    def section(title: str, columns: list[str], rows: list[list[str]]) -> None:
        if rows:
            lines.extend(
                [
                    "",
                    f"## {title} ({len(rows)})",
                    "",
                    *(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows]),
                ]
            )

    section(
        "transformers' cache disagrees with its own prefill",
        ["Type", "Largest relative difference, in float64"],
        [[each.kind, each.finding] for each in outcomes if each.finding and not each.refusal],
    )
    section(
        "Not clean",
        ["Type", "What happens"],
        [
            [each.kind, cell(each.problems[0])]
            for each in outcomes
            if each.problems and not each.refusal and not each.finding
        ],
    )
    section(
        "Do not run",
        ["Type", "Reason"],
        [[each.kind, cell(each.refusal)] for each in outcomes if each.refusal],
    )
    section(
        "Pass",
        ["Type", "Worst score in f32", "In bf16", "The result that was spoilt, and the cause given"],
        [
            [each.kind, *(f"{each.worst[precision]:.2f}" for precision in PRECISIONS), each.bug]
            for each in clean
        ],
    )
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", default=TYPES)
    parser.add_argument("--jobs", type=int, default=1, help="types at once")
    parser.add_argument("--table", type=Path, help="the Markdown file to write")
    args = parser.parse_args()
    outcomes = []
    with multiprocessing.get_context("fork").Pool(args.jobs, maxtasksperchild=8) as pool:
        for outcome in pool.imap(try_type, args.types):
            outcomes.append(outcome)
            print(json.dumps({key: value for key, value in asdict(outcome).items() if value}), flush=True)
    if args.table:
        args.table.write_text(table_of(outcomes))
    return int(any(each.problems for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
