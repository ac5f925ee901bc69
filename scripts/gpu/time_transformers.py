#!/usr/bin/env python3
"""Times transformers as engine_bench times the engine, and prints one JSON object of tokens per second."""

import argparse
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def prefer_able_transformers() -> None:
    """A bundle's copy is for machines whose own is absent, or too old to know Qwen3.5."""
    bundled = str(Path(__file__).with_name("python"))
    own = importlib.util.find_spec("transformers")
    if own is None or own.origin is None or not (Path(own.origin).parent / "models/qwen3_5").is_dir():
        sys.path.insert(0, bundled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--prompt", type=int, default=2048)
    arguments = parser.parse_args()
    prefer_able_transformers()
    import torch
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    model.to(arguments.device).eval()
    prompt = (7 + 97 * torch.arange(arguments.prompt, device=arguments.device))[
        None
    ] % model.config.vocab_size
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
        prefill = arguments.prompt / seconds(lambda: forward(prompt, None), 2, 5)
        decode = 1 / seconds(lambda: forward(prompt[:, :1], cache), 5, 20)
    print(json.dumps({"version": transformers.__version__, "prefill": prefill, "decode": decode}))


if __name__ == "__main__":
    main()
