#!/usr/bin/env python3
"""Runs transformers for prove.py: as an engine for the judge, or as a yardstick of speed.

The exit status is 77 if this Python has no PyTorch, or no transformers that is new enough.
"""

import argparse
import importlib
import importlib.metadata
import importlib.util
import json
import statistics
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from results import ABSENT

HERE = Path(__file__).resolve().parent
OLDEST_TRANSFORMERS = (5, 17)
# A prefill of more than one chunk of 64, a second one that starts from its states, and decode steps.
STEP_LENGTHS = (70, 5, 1, 1, 1, 1)


def has_transformers() -> bool:
    try:
        version = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        return False
    return tuple(map(int, version.split(".")[:2])) >= OLDEST_TRANSFORMERS


def import_adapter() -> Any:
    """The package's adapter, without its __init__, whose extension module is built for one Python only."""
    package = sys.modules["firstdiff"] = types.ModuleType("firstdiff")
    package.__path__ = [str(HERE / "adapter"), str(HERE.parent.parent / "python/firstdiff")]
    return importlib.import_module("firstdiff.transformers")


def record(model: Path, device: str, precision: str, dump: Path) -> None:
    """Writes a dump folder with every tensor that the adapter taps."""
    import numpy as np

    adapter = import_adapter()
    settings = {"sequences": 1, "context": sum(STEP_LENGTHS), "taps": True, "options": {"device": device}}
    engine = adapter.TransformersEngine(adapter.EngineConfig(model=model, precision=precision, **settings))
    random, vocabulary = np.random.default_rng(0), engine.model.config.vocab_size
    steps = [random.integers(vocabulary, size=length).tolist() for length in STEP_LENGTHS]
    tensors: dict[str, Any] = {}

    def tap(name: str, value: Any) -> None:
        tensors[name] = value.detach().float().cpu().numpy().copy()

    dump.mkdir()
    for step, tokens in enumerate(steps):
        tensors.clear()
        engine.eval(0, tokens, tap)
        engine.states(0, tap)
        np.savez(dump / f"{step}.npz", **tensors)
    manifest = {
        "format": "firstdiff-dump/1",
        "engine": engine.info.name,
        "device": engine.info.gpu or "the CPU",
        "precision": engine.info.precision,
        "conventions": list(engine.info.conventions),
        "steps": [{"op": "eval", "tokens": tokens} for tokens in steps],
    }
    (dump / "manifest.json").write_text(json.dumps(manifest))


def measure(folder: Path, device: str, length: int) -> dict[str, Any]:
    """Tokens a second, timed as engine_bench times the engine."""
    import torch
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.to(device).eval()
    prompt = (7 + 97 * torch.arange(length, device=device))[None] % model.config.vocab_size
    cache = None

    def forward(tokens: torch.Tensor, past: Any) -> None:
        nonlocal cache
        result = model(input_ids=tokens, past_key_values=past, use_cache=True, logits_to_keep=1)
        cache = result.past_key_values
        result.logits.argmax().item()  # waits for the device

    def seconds(run: Callable[[], None], warm_up: int, timed: int) -> float:
        times = []
        for _ in range(warm_up + timed):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return statistics.median(times[warm_up:])

    with torch.inference_mode():
        prefill = length / seconds(lambda: forward(prompt, None), 2, 5)
        decode = 1 / seconds(lambda: forward(prompt[:, :1], cache), 5, 20)
    return {"version": transformers.__version__, "prefill": prefill, "decode": decode}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dump", type=Path, help="write this new dump folder, and time nothing")
    parser.add_argument("--precision", default="bf16", help="of the dump")
    parser.add_argument("--prompt", type=int, default=2048, help="the tokens of the timed prefill")
    arguments = parser.parse_args()
    if not has_transformers():
        sys.path.insert(0, str(HERE / "python"))  # a bundle's own copy
    if not has_transformers() or not importlib.util.find_spec("torch"):
        oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
        print(f"{sys.executable} needs PyTorch, and transformers {oldest} or later", file=sys.stderr)
        return ABSENT
    if arguments.dump:
        record(arguments.model, arguments.device, arguments.precision, arguments.dump)
    else:
        print(json.dumps(measure(arguments.model, arguments.device, arguments.prompt)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
