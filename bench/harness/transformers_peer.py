"""The peer of `check`: transformers merely loads a model in float32 and runs a prompt, then decode steps.

usage: transformers_peer.py MODEL PROMPT_TOKENS DECODE_STEPS
"""

import sys

import torch
from transformers import AutoModelForCausalLM


def main(folder: str, prompt: int, steps: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.arange(1, 1 + prompt + steps)[None]
    cache = None
    with torch.inference_mode():
        for piece in tokens.split([prompt] + [1] * steps, dim=1):
            cache = model(piece, past_key_values=cache, use_cache=True, logits_to_keep=1).past_key_values


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
