"""Recognises norms, RoPE, causal masks and shared heads among the source's small operations.

Each then becomes one node, which has the built-in reference's noise and rivals. What is not recognised is
still evaluated, operation by operation, and has the rivals of those.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .._native import Held, Op
from .anatomy import Layout
from .recorder import Addresses, Data, Recorder, Value, as_data

_Fact = TypeVar("_Fact")
_HIDDEN = -1e9  # A mask's value is under this.


@dataclass(frozen=True)
class Statistic:
    """(Σx² + ε) to a power, for each run of the last axis. With `summed` false, it is only x²."""

    x: Addresses
    summed: bool = False
    mean: bool = False
    eps: float = 0
    power: float = 1


@dataclass(frozen=True)
class Norm:
    x: Addresses
    eps: float
    mean: bool = True
    centred: bool = False
    offset: float = 0
    weights: tuple[torch.Tensor, ...] = ()  # any weight, and any bias


@dataclass(frozen=True)
class Offset:
    weight: torch.Tensor
    offset: float


@dataclass(frozen=True)
class Scaled:
    x: Addresses
    factor: Addresses  # static


def note(value: Value, fact: object) -> Value:
    """A fact holds only while nothing is written to its tensor, so the addresses are kept to compare."""
    if fact is not None and value.addresses is not None:
        value.fact = fact, value.addresses.clone()
    return value


def fact_of(value: Any, kind: type[_Fact]) -> _Fact | None:
    if not isinstance(value, Value) or value.fact is None or value.addresses is None:
        return None
    fact, addresses = value.fact
    return fact if isinstance(fact, kind) and torch.equal(addresses, value.addresses) else None


def weight_of(value: Any) -> torch.Tensor | None:
    """The real values of a weight."""
    if isinstance(value, Value) and value.known and value.known.is_weight and value.picked is None:
        return value.known.values
    return None


def raised(value: Any, power: float) -> Statistic | None:
    """The fact of a power of the value."""
    if (known := fact_of(value, Statistic)) and known.summed:
        return dataclasses.replace(known, power=known.power * power)
    is_plain = isinstance(value, Value) and value.addresses is not None
    return Statistic(value.addresses.clone()) if power == 2 and is_plain else None


def summed(value: Any, mean: bool) -> Statistic | None:
    """The fact of a sum over the last axis."""
    known = fact_of(value, Statistic)
    return dataclasses.replace(known, summed=True, mean=mean) if known and not known.summed else None


def of_sum(a: Any, b: Any) -> Statistic | Offset | None:
    """The fact of a + b."""
    if not isinstance(b, int | float):
        return None
    if (known := fact_of(a, Statistic)) and known.summed and known.power == 1:
        return dataclasses.replace(known, eps=known.eps + b)
    weight = weight_of(a)
    return Offset(weight, b) if weight is not None and weight.dim() == 1 else None


def norm(recorder: Recorder, found: Norm, dtype: torch.dtype) -> Value:
    site, shape = recorder.site("norm"), found.x.shape
    numbers = [shape[-1], found.eps, found.mean, found.centred, found.offset]
    data = [recorder.data(each) for each in found.weights]
    layout = recorder.layout(site, shape, shape[-1])
    result = recorder.add(Op.norm, site, [found.x], shape, Held.narrow, numbers, data, layout)
    return note(recorder.wrap(result, dtype), None if found.weights else found)


def norm_in_product(a: Any, b: Any, power: float = -0.5) -> Norm | None:
    """The norm that a · b is, if it is one. With a power of 0.5, that of a / b."""
    if (known := fact_of(b, Statistic)) and known.power == power:
        is_same = isinstance(a, Value) and a.addresses is not None and torch.equal(a.addresses, known.x)
        return Norm(known.x, known.eps, known.mean) if is_same else None
    if power < 0 and (plain := fact_of(a, Norm)):
        scale = fact_of(b, Offset) or (None if (weight := weight_of(b)) is None else Offset(weight, 0))
        if scale and scale.weight.shape == plain.x.shape[-1:]:
            return dataclasses.replace(plain, offset=scale.offset, weights=(scale.weight,))
    return None


def of_product(recorder: Recorder, a: Any, b: Any) -> Statistic | Scaled | None:
    """The fact of a · b."""
    if not (isinstance(a, Value) and isinstance(b, Value)) or a.addresses is None:
        return None
    if b.addresses is not None and a.shape == b.shape and torch.equal(a.addresses, b.addresses):
        return Statistic(a.addresses.clone())
    if b.dim() < 2 or weight_of(b) is not None or recorder.is_static(a.addresses):
        return None
    factor = recorder.addresses(b)
    return Scaled(a.addresses.clone(), factor.clone()) if recorder.is_static(factor) else None


def _learn_rotation(recorder: Recorder, straight: Scaled, turned: Scaled) -> tuple[list[float], Data] | None:
    """The numbers and the frequencies of Op.rotate, from the angles of position 1."""
    x, size = straight.x, straight.x.shape[-1]
    layout = Layout.of(tuple(x.shape), len(recorder.tokens))
    if not layout or turned.x.shape != x.shape or size % 2 or layout.width // layout.outer % size:
        return None
    neighbours = torch.equal(turned.x[..., 1::2], x[..., ::2])
    if not neighbours and not torch.equal(turned.x[..., size // 2 :], x[..., : size // 2]):
        return None
    pairs = slice(0, size, 2) if neighbours else slice(size // 2)
    cos, sin = (
        recorder.evaluate(layout.by_token(each.factor.expand(x.shape))[1, 0, pairs])
        for each in (straight, turned)
    )
    frequencies = torch.atan2(sin, cos)
    ratio = float(frequencies[0] / frequencies[1]) if size > 2 else math.nan
    theta = float(f"{ratio ** (size // 2):.5g}") if 1 < ratio < 100 else 1e4
    return [size, neighbours, float(torch.hypot(sin, cos)[0]), theta], as_data(frequencies)


def rotation(recorder: Recorder, a: Any, b: Any, held: Held) -> Addresses | None:
    """a + b, if that is x·cos + turned(x)·sin."""
    straight, turned = fact_of(a, Scaled), fact_of(b, Scaled)
    if not straight or not turned or not a.shape == b.shape == straight.x.shape:
        return None
    site, rotations = recorder.site("RoPE", whole=True), recorder.sites.rotations
    if recorder.is_probe and (learnt := _learn_rotation(recorder, straight, turned)):
        rotations[site.key] = learnt
    if site.key not in rotations or rotations[site.key][0][0] != a.shape[-1]:
        return None
    numbers, frequencies = rotations[site.key]
    layout = recorder.layout(site, a.shape, a.shape[-1])
    operands = [a.addresses, b.addresses, straight.x]
    return recorder.add(Op.rotate, site, operands, a.shape, held, numbers, [frequencies], layout)


def could_be_mask(recorder: Recorder, scores: Any, mask: torch.Tensor) -> bool:
    tokens = len(recorder.tokens)
    return (
        isinstance(scores, Value)
        and scores.dim() >= 2
        and mask.dim() >= 2
        and scores.shape[-2:] == mask.shape[-2:]
        and mask.numel() == tokens * mask.shape[-1]
        and mask.shape[-2] == tokens <= mask.shape[-1] <= recorder.position + tokens
        and mask.dim() <= scores.dim()
    )


def masked(recorder: Recorder, scores: Value, added: torch.Tensor) -> Addresses | None:
    """scores + added, if that leaves each token the positions up to its own, or the last of those."""
    added = added.reshape(added.shape[-2:])
    seen, length = added == 0, recorder.position + len(recorder.tokens)
    count = int(seen[-1].sum())
    distance = torch.arange(recorder.position, length)[:, None] - torch.arange(
        length - added.shape[1], length
    )
    if not torch.equal(seen, (distance >= 0) & (distance < count)) or not bool(
        (seen | (added < _HIDDEN)).all()
    ):
        return None
    numbers = [count if count < length else 0, -math.inf if bool(seen.all()) else float(added.min())]
    site = recorder.site("the mask", whole=True)
    return recorder.add(Op.mask, site, [recorder.addresses(scores)], scores.shape, Held.narrow, numbers)


def shared_heads(recorder: Recorder, x: Addresses) -> Addresses | None:
    """A copy of x, if each of its heads has been expanded to several."""
    repeated = [axis for axis in range(x.dim()) if x.stride(axis) == 0 and x.shape[axis] > 1]
    if len(repeated) != 1 or not 2 <= (axis := repeated[0]) < x.dim() - 1 or x.shape[axis - 1] == 1:
        return None
    if x.is_complex() or x.numel() == 0 or recorder.is_static(x):
        return None
    heads = x.select(axis, 0).flatten(axis)
    numbers = [x.shape[axis - 1] * x.shape[axis], x.shape[axis - 1]]
    shape = (*x.shape[: axis + 1], heads.shape[-1])
    held = Held.narrow if recorder.is_rounded(heads) else Held.wide
    return recorder.add(
        Op.share, recorder.site("the repeat", whole=True), [heads], shape, held, numbers
    ).reshape(x.shape)
