"""Measures `weights` on a trained llama: python tests/python/quantised_sweep.py MODEL TEXT [NAME...]

It calibrates on the file TEXT, and takes 128 rows and 512 columns of some matrices. Each quantiser's own
result is compared first. Then one block, row or column is damaged before the matrix is quantised.
"""

import collections
import sys
import tempfile
from pathlib import Path

import numpy as np
import quantisers

import firstdiff

NAMES = [
    *(kind for kind in quantisers.GGML_TYPES if kind not in quantisers.LATTICES),
    *("q4_0+", "q4_1+", "q5_0+", "q4_k+", "q3_k+", "q2_k+", "iq3_xxs+", "iq2_xxs+", "iq1_s+"),
    *("round-4-128", "clip-8-0", "clip-4-128", "clip-2-64"),
    *("gptq-8-128-sym", "gptq-4-128-sym", "gptq-4-32-act", "gptq-3-128-act", "gptq-2-64-act"),
    *(
        "mlx-affine-8-64",
        "mlx-affine-4-64",
        "mlx-affine-2-64",
        "mlx-mxfp4-4-32",
        "mlx-nvfp4-4-16",
        "mlx-mxfp8-8-32",
    ),
]
MATRICES = ["5.self_attn.q_proj", "14.self_attn.o_proj", "20.mlp.up_proj", "25.mlp.down_proj"]


def hessians(folder, text, wanted):
    """For each module whose name is `wanted`, from 2,048 tokens."""
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoModel

    model, found = AutoModel.from_pretrained(folder, dtype=torch.float32), {}
    for name, module in model.named_modules():

        def note(_, inputs, name=name):
            x = inputs[0].flatten(0, 1)
            found[name] = (x.T @ x / len(x)).numpy()

        if isinstance(module, torch.nn.Linear) and wanted(name):
            module.register_forward_pre_hook(note)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:2048]
    with torch.no_grad():
        model(torch.tensor(tokens).reshape(4, 512))
    return found


def samples(folder, text):
    found = hessians(folder, text, lambda name: name.removeprefix("layers.") in MATRICES)
    _, tensors = quantisers.read_folder(folder)
    return [(tensors[f"model.{name}.weight"][:128, :512], own[:512, :512]) for name, own in found.items()]


def sweep(name, matrices, folder):
    random, honest, damaged, passed = (
        np.random.default_rng(0),
        collections.Counter(),
        collections.Counter(),
        [],
    )
    trials = [(part, damage) for part in quantisers.PARTS for damage in quantisers.DAMAGE]
    for index, (matrix, hessian) in enumerate(matrices):
        quantiser = quantisers.Quantiser(name, matrix, hessian, folder)
        clean, intact = firstdiff.weights(quantiser.source, quantiser.write(matrix)), quantiser.content()
        honest[clean.verdict] += 1
        for part, damage in trials[index % 2 :: 2]:
            ruined = quantisers.ruined(matrix, part, damage, random)
            verdict = firstdiff.weights(quantiser.source, quantiser.write(ruined)).verdict
            if quantiser.content() == intact:  # a ternary block that was all zeros anyway, say
                continue
            damaged[verdict] += 1
            passed += [f"{damage} {part}"] * (verdict == "pass")
    counts = [
        [each[verdict] for verdict in ("pass", "inconclusive", "diverged")] for each in (honest, damaged)
    ]
    print(
        f"{name:16} {clean.data['quantised'][0]['rounding']:9} {counts[0]} {counts[1]}",
        *passed,
        sep="  ",
        flush=True,
    )


if __name__ == "__main__":
    taken = samples(Path(sys.argv[1]), Path(sys.argv[2]).read_text())
    print("quantiser, rounding, [pass, inconclusive, diverged] if whole and if damaged, damage that passed")
    with tempfile.TemporaryDirectory() as scratch:
        for each_name in sys.argv[3:] or NAMES:
            sweep(each_name, taken, Path(scratch))
