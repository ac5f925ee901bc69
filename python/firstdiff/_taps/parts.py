"""The parts that a layer of transformers is made of."""

import enum
from collections.abc import Iterator
from typing import Any

import torch


class Part(enum.Enum):
    """A module is of the first kind that has the name of one of its attributes."""

    LATENT_ATTENTION = ("kv_a_proj_with_mqa",)
    DELTA_NET = ("in_proj_b", "in_proj_ba", "b_proj")
    MAMBA1 = ("x_proj",)
    MAMBA2 = ("n_groups",)
    SHORT_CONV = ("conv",)
    ATTENTION = ("q_proj", "qkv_proj")
    EXPERTS = ("experts", "router")
    MLP = ("down_proj", "w2", "output_linear")


Parts = dict[Part, Any]

_FEED_FORWARD = {Part.EXPERTS, Part.MLP}


def child(module: Any, *names: str) -> Any:
    """The first of these attributes that is there and is not None; else None."""
    return next((found for name in names if (found := getattr(module, name, None)) is not None), None)


def is_empty(mlp: Any) -> bool:
    """A model without a shared expert may still hold one, of width 0."""
    return getattr(child(mlp, *Part.MLP.value), "in_features", None) == 0


def _parts_in(layer: Any) -> Iterator[tuple[Part, Any]]:
    for name, module in layer.named_children():
        if name == "experts":  # Gemma 4 has no module round its router and its experts.
            yield Part.EXPERTS, layer
        elif not is_empty(module):
            kinds = [part for part in Part if any(hasattr(module, mark) for mark in part.value)]
            yield from ((part, module) for part in kinds[:1])


def parts_of(layer: Any) -> Parts:
    return dict(_parts_in(layer))


def mixers_in(parts: Parts) -> Parts:
    return {part: module for part, module in parts.items() if part not in _FEED_FORWARD}


def is_known(layer: Any) -> bool:
    """Whether it has at most one mixer, or Mamba-2 beside attention, and at most one part of each kind."""
    found = list(_parts_in(layer))
    mixers = mixers_in(dict(found)).keys()
    return 0 < len(found) == len(dict(found)) and (len(mixers) < 2 or mixers == {Part.MAMBA2, Part.ATTENTION})


def decoder_of(model: Any) -> Any:
    """The module that holds a text model's layers."""
    decoder = model.get_decoder()
    return decoder if hasattr(decoder, "layers") else getattr(decoder, "model", decoder)


def all_parts(model: Any) -> Parts:
    """A module of each kind that the model has."""
    return {part: module for layer in decoder_of(model).layers for part, module in _parts_in(layer)}


def router_of(block: Any) -> Any:
    return child(block, "gate", "router")


def rope_frequencies(model: Any) -> list[Any]:
    return [buffer for name, buffer in decoder_of(model).named_buffers() if name.endswith("inv_freq")]


def pairs_together(size: int) -> torch.Tensor:
    """Latent attention moves its rotary pairs from (2m, 2m + 1) to (m, m + R/2). This index undoes it."""
    return torch.tensor([half * (size // 2) + pair for pair in range(size // 2) for half in range(2)])
