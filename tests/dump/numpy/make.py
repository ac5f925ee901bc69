"""Writes the two files beside this one, so that NumPy itself pins the readers."""

from pathlib import Path

import numpy as np

values = np.arange(24).reshape(2, 3, 4) / 4 - 1
arrays = {
    f"{code}_{name}_{order}": np.array(values, dtype=mark + code, order=order)
    for code in ("f2", "f4", "f8")
    for name, mark in (("little", "<"), ("big", ">"))
    for order in "CF"
}
np.savez(Path(__file__).with_name("stored.npz"), **arrays)
np.savez_compressed(Path(__file__).with_name("deflated.npz"), **arrays)
