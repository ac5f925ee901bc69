"""PyTorch's casts and elementwise operations as nodes. Each method has ATen's name and arguments."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._native import Held, Op
from . import patterns
from .patterns import note, weight_of
from .recorder import Addresses, NeedsValues, Recorder, Unsupported, Value

_NOUNS = {
    Op.add: "sum",
    Op.subtract: "difference",
    Op.multiply: "product",
    Op.divide: "quotient",
    Op.round: "cast",
    Op.maximum: "limit",
}
# In the order of C++'s Activation.
_ACTIVATIONS = ("identity", "sigmoid", "SiLU", "softplus", "tanh", "exp", "GELU", "GELU's tanh form", "ReLU")


def result_type(*operands: Any) -> torch.dtype:
    """As PyTorch promotes: a tensor with axes counts before one without, and that before a number."""
    kinds = []
    for x in operands:
        is_tensor = isinstance(x, torch.Tensor)
        dtype = x.dtype if is_tensor else {bool: torch.bool, int: torch.int64}.get(type(x), torch.float32)
        category = 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)
        kinds.append(((category, is_tensor + (is_tensor and x.dim() > 0)), dtype))
    best, result = max(kinds, key=lambda kind: kind[0])
    for rank, dtype in kinds:
        result = torch.promote_types(result, dtype) if rank == best else result
    return result


def real_type(*operands: Any) -> torch.dtype:
    dtype = result_type(*operands)
    return dtype if dtype.is_floating_point else torch.float32


class Elementwise:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def value(self, addresses: Addresses, dtype: torch.dtype) -> Any:
        """Whole numbers that depend on no activation become real, so that the source can branch on them."""
        recorder = self._recorder
        if recorder.held(dtype) == Held.exact and recorder.is_static(addresses):
            return recorder.evaluate(addresses).to(dtype)
        return recorder.wrap(addresses, dtype)

    def _is_static(self, x: Any) -> bool:
        if not isinstance(x, Value) or x.known is not None:
            return True
        return self._recorder.is_static(self._recorder.addresses(x))

    def _each(
        self,
        op: Op,
        operands: Sequence[Any],
        dtype: torch.dtype,
        numbers: Sequence[float] = (),
        noun: str = "",
    ) -> Any:
        recorder = self._recorder
        given = [recorder.addresses(x) for x in operands]
        if any(x.is_complex() for x in given):
            raise Unsupported(f"{op.name} of complex numbers is not modelled")
        given = list(torch.broadcast_tensors(*given))
        site, shape = recorder.site(noun or _NOUNS.get(op, op.name)), given[0].shape
        made = recorder.add(
            op, site, given, shape, recorder.held(dtype), numbers, (), recorder.layout(site, shape)
        )
        return self.value(made, dtype)

    # Types

    def _rounded(self, x: Any, is_factor: bool = False) -> Any:
        """As an activation."""
        recorder = self._recorder
        addresses = recorder.addresses(x)
        return (
            recorder.wrap(addresses, x.dtype)
            if recorder.is_rounded(addresses)
            else self._each(Op.round, [x], recorder.activations, [is_factor])
        )

    def cast(self, x: Any, dtype: torch.dtype) -> Any:
        recorder = self._recorder
        before, after = recorder.held(x.dtype), recorder.held(dtype)
        if x.dtype.is_complex != dtype.is_complex:
            raise Unsupported("a cast between real and complex numbers is not modelled")
        if dtype == torch.bool != x.dtype:
            return self.ne(x, 0)
        y = x
        if after == Held.exact != before:
            y = self.trunc(x)
        elif after == Held.narrow and before == Held.wide and not dtype.is_complex:
            y = self._rounded(x)
        addresses = recorder.addresses(y).clone()
        result = self.value(addresses, dtype)
        return note(result, patterns.fact_of(x, object)) if after != Held.exact else result

    # Element by element

    def add(self, a: Any, b: Any, *, alpha: float = 1) -> Any:
        recorder, dtype = self._recorder, result_type(a, b)
        if alpha != 1:
            b = self.mul(b, alpha)
        if dtype == torch.bool:
            return self.maximum(a, b)
        made = patterns.rotation(recorder, a, b, recorder.held(dtype))
        is_mask = (
            isinstance(b, torch.Tensor) and patterns.could_be_mask(recorder, a, b) and weight_of(b) is None
        )
        if made is None and is_mask and self._is_static(b) and not self._is_static(a):
            made = patterns.masked(recorder, a, recorder.evaluate(recorder.addresses(b)))
        if made is not None:
            return recorder.wrap(made, dtype)
        result = self._each(Op.add, [a, b], dtype)
        return note(result, patterns.of_sum(a, b)) if isinstance(result, Value) else result

    def sub(self, a: Any, b: Any, *, alpha: float = 1) -> Any:
        return self._each(Op.subtract, [a, b if alpha == 1 else self.mul(b, alpha)], result_type(a, b))

    def rsub(self, a: Any, b: Any, alpha: float = 1) -> Any:
        return self.sub(b, a, alpha=alpha)

    def mul(self, a: Any, b: Any) -> Any:
        recorder, dtype = self._recorder, result_type(a, b)
        if dtype.is_complex:
            return self._complex_product(a, b)
        if found := patterns.norm_in_product(a, b) or patterns.norm_in_product(b, a):
            return patterns.norm(recorder, found, dtype)
        result = self._each(Op.multiply, [a, b], dtype, [not self._is_static(a) and not self._is_static(b)])
        return note(result, patterns.of_product(recorder, a, b)) if dtype.is_floating_point else result

    def _parts(self, x: Any) -> tuple[Any, Any]:
        if not isinstance(x, torch.Tensor) or not x.is_complex():
            return x, 0.0
        pairs = torch.view_as_real(self._recorder.addresses(x))
        return self._recorder.wrap(pairs[..., 0], torch.float32), self._recorder.wrap(
            pairs[..., 1], torch.float32
        )

    def complex(self, real: Any, imaginary: Any) -> Value:
        parts = torch.broadcast_tensors(self._recorder.addresses(real), self._recorder.addresses(imaginary))
        return self._recorder.wrap(torch.complex(*parts), torch.complex64)

    def polar(self, length: Any, angle: Any) -> Value:
        return self.complex(self.mul(length, self.cos(angle)), self.mul(length, self.sin(angle)))

    def _complex_product(self, x: Any, y: Any) -> Value:
        (a, b), (c, d) = self._parts(x), self._parts(y)
        return self.complex(
            self.sub(self.mul(a, c), self.mul(b, d)), self.add(self.mul(a, d), self.mul(b, c))
        )

    def div(self, a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
        if found := patterns.norm_in_product(a, b, power=0.5):
            return patterns.norm(self._recorder, found, real_type(a, b))
        if rounding_mode is None:
            return self._each(Op.divide, [a, b], real_type(a, b), [not self._is_static(b)])
        if result_type(a, b).is_floating_point:
            return self._stepped(
                getattr(torch, rounding_mode), self._each(Op.divide, [a, b], result_type(a, b), [False])
            )
        if rounding_mode != "floor":
            raise NeedsValues("a division of whole numbers that rounds towards zero is not modelled")
        return self._each(Op.floor, [self._each(Op.divide, [a, b], torch.int64, [False])], result_type(a, b))

    def floor_divide(self, a: Any, b: Any) -> Any:
        return self.div(a, b, rounding_mode="floor")

    def remainder(self, a: Any, b: Any) -> Any:
        return self.sub(a, self.mul(self.floor_divide(a, b), b))

    def reciprocal(self, x: Any) -> Any:
        return note(self._each(Op.divide, [1.0, x], real_type(x), [False]), patterns.raised(x, -1))

    def pow(self, x: Any, power: Any) -> Any:
        result = self._each(Op.power, [x, power], result_type(x, power), [not self._is_static(x)])
        return (
            note(result, patterns.raised(x, power))
            if isinstance(power, int | float) and isinstance(result, Value)
            else result
        )

    def sqrt(self, x: Any) -> Any:
        return note(self._each(Op.sqrt, [x], real_type(x), noun="root"), patterns.raised(x, 0.5))

    def rsqrt(self, x: Any) -> Any:
        return note(self._each(Op.power, [x, -0.5], real_type(x), [False], "root"), patterns.raised(x, -0.5))

    def neg(self, x: Any) -> Any:
        return self._each(Op.negate, [x], x.dtype)

    def abs(self, x: Any) -> Any:
        return self._each(Op.abs, [x], x.dtype)

    def _stepped(self, function: Any, x: Any) -> Any:
        """The least noise may move such a result by a whole step, so only constants are taken."""
        recorder = self._recorder
        if not self._is_static(x):
            raise Unsupported("activations are rounded to whole numbers, whose noise is not modelled")
        return self.value(
            recorder.constant(function(recorder.evaluate(recorder.addresses(x)))).contiguous(), x.dtype
        )

    def floor(self, x: Any) -> Any:
        return self._stepped(torch.floor, x)

    def ceil(self, x: Any) -> Any:
        return self._stepped(torch.ceil, x)

    def trunc(self, x: Any) -> Any:
        return self._stepped(torch.trunc, x)

    def round(self, x: Any) -> Any:
        return self._stepped(torch.round, x)

    def sign(self, x: Any) -> Any:
        return self._each(Op.where, [self.lt(x, 0), -1.0, self.gt(x, 0)], x.dtype)

    def log(self, x: Any) -> Any:
        return self._each(Op.log, [x], real_type(x))

    def log1p(self, x: Any) -> Any:
        return self._each(Op.log1p, [x], real_type(x))

    def exp(self, x: Any) -> Any:
        return self._each(Op.exp, [x], real_type(x))

    def expm1(self, x: Any) -> Any:
        return self._each(Op.expm1, [x], real_type(x))

    def erf(self, x: Any) -> Any:
        return self._each(Op.erf, [x], real_type(x))

    def sin(self, x: Any) -> Any:
        return self._each(Op.sin, [x], real_type(x))

    def cos(self, x: Any) -> Any:
        return self._each(Op.cos, [x], real_type(x))

    def _activate(self, name: str, x: Any) -> Any:
        return self._each(Op.activate, [x], real_type(x), [_ACTIVATIONS.index(name)], name)

    def sigmoid(self, x: Any) -> Any:
        return self._activate("sigmoid", x)

    def silu(self, x: Any) -> Any:
        return self._activate("SiLU", x)

    def tanh(self, x: Any) -> Any:
        return self._activate("tanh", x)

    def relu(self, x: Any) -> Any:
        return self._activate("ReLU", x)

    def gelu(self, x: Any, *, approximate: str = "none") -> Any:
        return self._activate("GELU" if approximate == "none" else "GELU's tanh form", x)

    def softplus(self, x: Any, beta: float = 1, threshold: float = 20) -> Any:
        scaled = x if beta == 1 else self.mul(x, beta)
        result = self._activate("softplus", scaled)
        result = result if beta == 1 else self.div(result, beta)
        # From 20 on, the function is its argument to within 2e-9.
        return result if threshold >= 20 else self.choice(self.gt(scaled, threshold), x, result)

    def maximum(self, a: Any, b: Any) -> Any:
        return self._each(Op.maximum, [a, b], result_type(a, b))

    def minimum(self, a: Any, b: Any) -> Any:
        return self.choice(self.lt(b, a), b, a)

    def clamp(self, x: Any, min: Any = None, max: Any = None) -> Any:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def clamp_min(self, x: Any, least: Any) -> Any:
        return self.maximum(x, least)

    def clamp_max(self, x: Any, most: Any) -> Any:
        return self.minimum(x, most)

    def choice(self, condition: Any, a: Any, b: Any) -> Any:
        return self._each(Op.where, [condition, a, b], result_type(a, b))

    def lt(self, a: Any, b: Any) -> Any:
        return self._each(Op.less, [a, b], torch.bool)

    def gt(self, a: Any, b: Any) -> Any:
        return self.lt(b, a)

    def eq(self, a: Any, b: Any) -> Any:
        return self._each(Op.equal, [a, b], torch.bool)

    def le(self, a: Any, b: Any) -> Any:
        return self.logical_not(self.lt(b, a))

    def ge(self, a: Any, b: Any) -> Any:
        return self.logical_not(self.lt(a, b))

    def ne(self, a: Any, b: Any) -> Any:
        return self.logical_not(self.eq(a, b))

    def logical_not(self, x: Any) -> Any:
        return self.eq(x, 0)

    def logical_and(self, a: Any, b: Any) -> Any:
        return self._each(Op.where, [a, self.ne(b, 0), 0], torch.bool)

    def logical_or(self, a: Any, b: Any) -> Any:
        return self._each(Op.where, [a, 1, self.ne(b, 0)], torch.bool)

    def isnan(self, x: Any) -> Any:
        return self.ne(x, x)

    def isinf(self, x: Any) -> Any:
        return self.eq(self.abs(x), math.inf)
