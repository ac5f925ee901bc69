"""PyTorch's sums, choices and products as nodes. Each method has ATen's name and arguments."""

import itertools
import math
from typing import Any

import torch

from .._native import Held, Op
from . import patterns
from .elementwise import Elementwise, result_type
from .patterns import note, weight_of
from .recorder import Addresses, Unsupported, Value, as_data


class Arithmetic(Elementwise):
    # Along an axis

    def _along(self, op: Op, noun: str, x: Any, axes: Any, keepdim: bool, dtype: torch.dtype) -> Any:
        """Reduces the axes."""
        recorder = self._recorder
        given = recorder.addresses(x)
        axes = (
            sorted(axis % given.dim() for axis in axes) if axes and given.dim() else list(range(given.dim()))
        )
        rest = [axis for axis in range(given.dim()) if axis not in axes]
        shape = [given.shape[axis] for axis in rest]
        rows = given.permute([*rest, *axes]).reshape(*shape, math.prod(given.shape[axis] for axis in axes))
        made = rows[..., 0].clone() if rows.shape[-1] == 1 else torch.zeros(shape, dtype=torch.float64)
        if rows.shape[-1] > 1:
            made = recorder.add(op, recorder.site(noun), [rows], (*shape, 1), recorder.held(dtype))
        kept = [1 if axis in axes else size for axis, size in enumerate(given.shape)]
        return self.value(made.reshape(kept if keepdim else shape), dtype)

    def _through(self, op: Op, x: Any, axis: int, dtype: torch.dtype) -> Any:
        """Keeps the shape, and works along one axis."""
        recorder = self._recorder
        rows = recorder.addresses(x).movedim(axis, -1)
        made = recorder.add(op, recorder.site(op.name), [rows], rows.shape, recorder.held(dtype))
        return self.value(made.movedim(-1, axis).contiguous(), dtype)

    def _is_last(self, x: Any, axes: Any, keepdim: bool) -> bool:
        return keepdim and axes is not None and [axis % x.dim() for axis in axes] == [x.dim() - 1]

    def sum(
        self, x: Any, axes: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> Any:
        dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
        result = self._along(Op.sum, "total", x, axes, keepdim, dtype)
        return (
            note(result, patterns.summed(x, mean=False))
            if self._is_last(x, axes, keepdim) and x.is_floating_point()
            else result
        )

    def mean(
        self, x: Any, axes: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> Any:
        total = self._along(Op.sum, "total", x, axes, keepdim, torch.float32)
        result = self._each(
            Op.divide, [total, x.numel() / max(1, total.numel())], dtype or x.dtype, [False], "mean"
        )
        return note(result, patterns.summed(x, mean=True)) if self._is_last(x, axes, keepdim) else result

    def var_mean(
        self, x: Any, axes: Any = None, *, correction: float | None = None, keepdim: bool = False
    ) -> Any:
        mean = self.mean(x, axes, keepdim=True, dtype=torch.float32)
        squares = self.sum(self.pow(self.sub(x, mean), 2), axes, keepdim)
        count = x.numel() / squares.numel() - (1 if correction is None else correction)
        return self.cast(self.div(squares, count), x.dtype), self.mean(x, axes, keepdim)

    def var(self, *args: Any, **kwargs: Any) -> Any:
        return self.var_mean(*args, **kwargs)[0]

    def std(self, *args: Any, **kwargs: Any) -> Any:
        return self.sqrt(self.var(*args, **kwargs))

    def searchsorted(self, ordered: Any, x: Any, *, right: bool = False, out_int32: bool = False) -> Any:
        recorder = self._recorder
        bounds = recorder.wrap(recorder.addresses(ordered).unsqueeze(-2), ordered.dtype)
        values = recorder.wrap(recorder.addresses(x).unsqueeze(-1), x.dtype)
        return self.sum(
            (self.le if right else self.lt)(bounds, values),
            [-1],
            dtype=torch.int32 if out_int32 else torch.int64,
        )

    def linalg_vector_norm(
        self,
        x: Any,
        order: float = 2,
        axes: Any = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> Any:
        if order == math.inf:
            return self.amax(self.abs(x), axes, keepdim)
        powers = self._each(Op.power, [self.abs(x), order], torch.float32, [False])
        return self._each(
            Op.power, [self.sum(powers, axes, keepdim), 1 / order], dtype or x.dtype, [False], "length"
        )

    def amax(self, x: Any, axes: Any = None, keepdim: bool = False) -> Any:
        return self._along(Op.largest, "maximum", x, axes, keepdim, x.dtype)

    def amin(self, x: Any, axes: Any = None, keepdim: bool = False) -> Any:
        return self.neg(self.amax(self.neg(x), axes, keepdim))

    def any(self, x: Any, axes: Any = None, keepdim: bool = False) -> Any:
        return self.amax(self.ne(x, 0), [axes] if isinstance(axes, int) else axes, keepdim)

    def all(self, x: Any, axes: Any = None, keepdim: bool = False) -> Any:
        return self.logical_not(self.any(self.logical_not(x), axes, keepdim))

    def cumsum(self, x: Any, axis: int, *, dtype: torch.dtype | None = None) -> Any:
        return self._through(Op.cumsum, x, axis, dtype or (x.dtype if x.is_floating_point() else torch.int64))

    def _scanned(self, combine: Any, x: Any, axis: int) -> Value:
        recorder = self._recorder
        slices = (recorder.wrap(each, x.dtype) for each in recorder.addresses(x).unbind(axis))
        return recorder.wrap(
            torch.stack([recorder.addresses(each) for each in itertools.accumulate(slices, combine)], axis),
            x.dtype,
        )

    def cumprod(self, x: Any, axis: int, *, dtype: torch.dtype | None = None) -> Value:
        return self._scanned(self.mul, self.cast(x, dtype or x.dtype), axis)

    def logcumsumexp(self, x: Any, axis: int) -> Value:
        def combine(a: Any, b: Any) -> Any:
            return self.add(self.maximum(a, b), self.softplus(self.neg(self.abs(self.sub(a, b)))))

        return self._scanned(combine, x, axis)

    def _softmax(self, x: Any, axis: int, to_float: Any = None) -> Any:
        return self._through(Op.softmax, x, axis, torch.float32 if to_float else x.dtype)

    _safe_softmax = _softmax

    def native_layer_norm(self, x: Any, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
        recorder = self._recorder
        given = [weight_of(each) for each in (weight, bias) if each is not None]
        weights = tuple(each for each in given if each is not None and each.dim() == 1)
        fused = weight is not None and len(weights) == len(given)
        rows = recorder.addresses(x).flatten(-len(shape)).clone()
        result = patterns.norm(
            recorder, patterns.Norm(rows, eps, centred=True, weights=weights if fused else ()), x.dtype
        )
        if len(shape) > 1:
            result = recorder.wrap(recorder.addresses(result).reshape(x.shape), x.dtype)
        if not fused:
            result = result if weight is None else self.mul(result, weight)
            result = result if bias is None else self.add(result, bias)
        unknown = Value.shaped(torch.empty(*x.shape[: -len(shape)], 1, device="meta"), x.dtype)
        return result, unknown, unknown

    # Choices

    def topk(self, x: Any, count: int, axis: int = -1, largest: bool = True, _sorted: bool = True) -> Any:
        recorder, tokens = self._recorder, len(self._recorder.tokens)
        scores = recorder.addresses(x if largest else self.neg(x)).movedim(axis, -1)
        leading = scores.shape[:-1]
        at = next((i for i, size in enumerate(leading) if size == tokens), None)
        each = math.prod(leading[at + 1 :]) if at is not None and tokens > 1 else math.prod(leading) // tokens
        # An engine may choose among scores that it has rounded.
        held = Held.narrow if x.is_floating_point() else Held.exact
        earlier = recorder.chosen[recorder.block]
        numbers = [each if math.prod(leading) % tokens == 0 else 0, earlier]
        site, shape = recorder.site("choice"), (*leading, count)
        recorder.chosen[recorder.block] += 1
        if recorder.sites.forks and not recorder.is_static(scores):
            given = recorder.choices.get(recorder.block, [])[earlier : earlier + 1]
            # Until the judge says otherwise, the tokens take the columns in turn.
            numbered = torch.tensor(given[0]) if given else torch.arange(math.prod(shape)) % scores.shape[-1]
            numbered = numbered.long().view(shape)
            recorder.forks.append(
                recorder.add(Op.choose, site, [scores], shape, held, numbers, [as_data(numbered.double())])
            )
            picks = numbered.movedim(-1, axis).contiguous()
            picks.chosen_in = recorder.block
            return recorder.wrap(recorder.addresses(x).gather(axis, picks), x.dtype), picks
        made = recorder.add(Op.choose, site, [scores], shape, held, numbers)
        picks = self.value(made.movedim(-1, axis).contiguous(), torch.int64)
        return self.gathered(x, axis, picks), picks

    def sort(self, x: Any, *args: Any, stable: bool = False, dim: int = -1, descending: bool = False) -> Any:
        axis = args[0] if args else dim
        descending = args[1] if len(args) > 1 else descending
        return self.topk(x, x.shape[axis], axis, descending)

    def _extreme(self, largest: bool, x: Any, axis: Any = None, keepdim: bool = False) -> Any:
        if axis is None:
            return self.amax(x) if largest else self.amin(x)
        picks = self._recorder.addresses(self.topk(x, 1, axis, largest)[1])
        values = self.amax(x, [axis], keepdim) if largest else self.amin(x, [axis], keepdim)
        return values, self.value(picks if keepdim else picks.squeeze(axis), torch.int64)

    def max(self, *args: Any, **kwargs: Any) -> Any:
        return self._extreme(True, *args, **kwargs)

    def min(self, *args: Any, **kwargs: Any) -> Any:
        return self._extreme(False, *args, **kwargs)

    def argmax(self, x: Any, axis: int | None = None, keepdim: bool = False) -> Any:
        if axis is None:
            x, axis = self._recorder.wrap(self._recorder.addresses(x).flatten(), x.dtype), 0
        return self._extreme(True, x, axis, keepdim)[1]

    def gathered(self, x: Any, axis: int, index: Any) -> Any:
        """As torch.gather."""
        recorder = self._recorder
        rows, columns = (recorder.addresses(each).movedim(axis, -1) for each in (x, index))
        is_choice = (
            x.is_floating_point()
            and recorder.nodes[recorder.graph.nodes_in(columns.numpy())[0]][0] == Op.choose
            and columns.stride(0) > 0
        )
        rows = rows[tuple(slice(size) for size in columns.shape[:-1])]
        made = recorder.add(
            Op.take,
            recorder.site("selection"),
            [rows, columns],
            columns.shape,
            recorder.held(x.dtype),
            [is_choice],
        )
        return self.value(made.movedim(-1, axis).contiguous(), x.dtype)

    def scattered(self, x: Any, axis: int, index: Any, source: Any, adds: bool) -> Any:
        """As torch.scatter."""
        recorder = self._recorder
        rows, columns, values = recorder.addresses(x), recorder.addresses(index), recorder.addresses(source)
        values = (
            values.expand(columns.shape) if values.dim() == 0 else values[tuple(map(slice, columns.shape))]
        )
        operands = [each.movedim(axis, -1) for each in (rows, columns, values)]
        if operands[0].shape[:-1] != operands[1].shape[:-1]:
            raise Unsupported("a scatter into a part of a tensor is not modelled")
        made = operands[0]
        if columns.numel() > 0:
            made = recorder.add(
                Op.put, recorder.site("scatter"), operands, made.shape, recorder.held(x.dtype), [adds]
            )
        return self.value(made.movedim(-1, axis).contiguous(), x.dtype)

    # Products

    def _linear(self, x: Addresses, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Addresses:
        recorder = self._recorder
        site, shape = recorder.site("projection"), (*x.shape[:-1], weight.shape[0])
        data = [recorder.data(each) for each in (weight, bias) if each is not None]
        layout = recorder.layout(site, shape, shape[-1])
        return recorder.add(Op.linear, site, [x], shape, Held.narrow, (), data, layout)

    def _experts(self, x: Addresses, stack: Any, transposed: bool) -> Addresses:
        """x is [matrix, row, input], for a stack of weights."""
        recorder = self._recorder
        weights = stack.known.values.mT if transposed else stack.known.values
        picked = recorder.addresses(torch.arange(len(x)) if stack.picked is None else stack.picked)
        operands = [x, picked[:, None].expand(x.shape[:2])]
        site, shape = recorder.site("experts' projection"), (*x.shape[:2], weights.shape[1])
        return recorder.add(Op.experts, site, operands, shape, Held.narrow, (), [recorder.data(weights)])

    def _matrix_of(self, x: Any) -> torch.Tensor | None:
        """A weight that is the same for the whole batch."""
        weight = weight_of(x)
        if weight is not None and weight.dim() == 3:
            return weight[0] if weight.shape[0] == 1 or weight.stride(0) == 0 else None
        return weight

    def mm(self, a: Any, b: Any, _out_dtype: torch.dtype | None = None) -> Any:
        recorder, dtype = self._recorder, _out_dtype or result_type(a, b)
        if dtype.is_complex:
            raise Unsupported("a product of complex matrices is not modelled")
        shape = (*a.shape[:-1], b.shape[-1])
        if a.shape[-1] == 0:
            made = torch.zeros(shape, dtype=torch.float64)
        elif (weight := self._matrix_of(b)) is not None:
            made = self._linear(recorder.addresses(a), weight.T)
        elif (weight := self._matrix_of(a)) is not None:
            made = self._linear(recorder.addresses(b).mT, weight).mT
        elif getattr(b, "known", None) and b.known.is_weight:
            made = self._experts(recorder.addresses(a), b, transposed=True)
        elif getattr(a, "known", None) and a.known.is_weight:
            made = self._experts(recorder.addresses(b).mT, a, transposed=False).mT
        else:
            held, is_wide = recorder.held(dtype), False
            if held != Held.exact and not (self._is_static(a) and self._is_static(b)):
                # Tensor cores take factors of the activations' type, whatever the source holds them in.
                a, b = (each if self._is_static(each) else self._rounded(each, True) for each in (a, b))
                held, is_wide = Held.narrow, held == Held.wide
            operands, count = [recorder.addresses(a), recorder.addresses(b)], math.prod(a.shape[:-2])
            made = recorder.add(
                Op.product, recorder.site("matrix product"), operands, shape, held, [count, is_wide]
            )
        return self.value(made.contiguous(), dtype)

    bmm = mm

    def addmm(self, bias: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> Any:
        weight, added = self._matrix_of(b), weight_of(bias)
        if (
            weight is not None
            and added is not None
            and added.shape == weight.shape[1:]
            and beta == alpha == 1
        ):
            return self._recorder.wrap(
                self._linear(self._recorder.addresses(a), weight.T, added), result_type(a, b)
            )
        product = self.mm(a, b) if alpha == 1 else self.mul(self.mm(a, b), alpha)
        return product if beta == 0 else self.add(product, bias, alpha=beta)

    baddbmm = addmm

    def convolution(
        self,
        x: Any,
        weight: Any,
        bias: Any,
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        transposed: bool,
        _output_padding: list[int],
        groups: int,
    ) -> Any:
        recorder = self._recorder
        if x.dim() != 3 or transposed:
            raise Unsupported("only plain convolutions along one axis are modelled")
        outputs, inputs, taps = weight.shape
        padded = torch.nn.functional.pad(recorder.addresses(x), (padding[0], padding[0]))
        # [batch, channel, token, tap]
        windows = padded.unfold(2, dilation[0] * (taps - 1) + 1, stride[0])[..., :: dilation[0]]
        if inputs == 1 and outputs == groups:
            # Tap by tap and with the channels last, each operand is a few long runs of addresses.
            kernel, total = recorder.addresses(weight)[:, 0], None
            for tap in range(taps):
                factors = [
                    recorder.wrap(each, torch.float32) for each in (windows[..., tap].mT, kernel[:, tap])
                ]
                term = self._each(Op.multiply, factors, torch.float32, [False], f"convolution's tap {tap}")
                dtype = x.dtype if tap == taps - 1 else torch.float32
                total = self._each(Op.add, [total, term], dtype, noun=f"sum with tap {tap}") if tap else term
            result = recorder.wrap(recorder.addresses(total).mT.contiguous(), x.dtype)
        else:
            batch, length = windows.shape[0], windows.shape[2]
            columns = windows.transpose(2, 3).reshape(batch * groups, inputs * taps, length)
            kernels = recorder.addresses(weight).reshape(groups, -1, inputs * taps).repeat(batch, 1, 1)
            product = self.mm(recorder.wrap(kernels, x.dtype), recorder.wrap(columns, x.dtype))
            result = recorder.wrap(recorder.addresses(product).reshape(batch, outputs, length), x.dtype)
        if bias is None:
            return result
        return self._each(
            Op.add,
            [result, recorder.wrap(recorder.addresses(bias)[:, None], x.dtype)],
            x.dtype,
            noun="sum with the bias",
        )

    def linalg_solve_triangular(
        self, a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False
    ) -> Any:
        recorder = self._recorder
        if not left or a.shape[:-2] != b.shape[:-2]:
            raise Unsupported("only systems A X = B with as many of each are modelled")
        matrices, sides = (recorder.addresses(self._rounded(each, True)) for each in (a, b))
        if upper:
            matrices, sides = matrices.flip(-2, -1), sides.flip(-2)
        matrices = matrices.tril()
        if unitriangular:
            matrices.diagonal(dim1=-2, dim2=-1).copy_(recorder.scalar(1.0))
        made = recorder.add(
            Op.solve, recorder.site("triangular solve"), [matrices, sides], b.shape, Held.narrow
        )
        return recorder.wrap(made.flip(-2) if upper else made, b.dtype)
