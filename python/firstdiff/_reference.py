"""A reference that is written in Python. The jobs take one in place of a model's name. It is not public."""

import abc
import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from ._native import Pass

Matrix = np.ndarray[Any, np.dtype[np.float64]]  # one row for each token, with the heads of a row side by side


class Reference(abc.ABC):
    """A model as its blocks: h = embed(tokens); h = layer(i, h) for each layer; logits = head(final_norm(h)).

    A block computes by calls on a Pass, which _native.pyi describes. Through them the judge sees each tensor,
    puts the engine's value in its place, adds the noise of the engine's precision, and tries rival formulas.
    Plain NumPy between the calls is exact and has no rivals, so it suits only slicing, joining and constants.

    - A block makes each tensor that the schema lists for it once, and returns the last as the Pass gave it.
    - It makes the same calls in the same order whatever the values, since their order seeds the noise.
    - It runs on several threads at once, so it keeps nothing, and it neither starts a job nor reads a trace.
    - Whatever it raises ends the job with no verdict, and reaches the caller as it is.
    """

    path: str | os.PathLike[str]  # what engines are told to load, and what reports call the model
    family: str
    schema: Mapping[str, Any]  # as a trace stores it: see docs/formats.md
    fingerprint: str = ""  # keeps another model's trace from being judged; an empty one fits any trace
    # The formulas that an engine may change on purpose. Each name has the text of a call of Pass.departs,
    # which is true where that convention is declared.
    conventions: Mapping[str, str] = MappingProxyType({})

    @abc.abstractmethod
    def embed(self, p: Pass, tokens: list[int], /) -> Matrix:
        """Returns `embed`."""

    @abc.abstractmethod
    def layer(self, p: Pass, index: int, h: Matrix, /) -> Matrix:
        """Returns the layer's `output`."""

    @abc.abstractmethod
    def final_norm(self, p: Pass, h: Matrix, /) -> Matrix:
        """Returns `final_norm`."""

    @abc.abstractmethod
    def head(self, p: Pass, x: Matrix, /) -> Matrix:
        """Returns `logits`. Nothing is computed from them, so the Pass may give an empty array for them."""
