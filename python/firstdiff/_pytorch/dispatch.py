"""Takes each ATen operation that the source makes. One that only moves values is run on their addresses."""

import dataclasses
import functools
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from .._native import Held, Op
from . import patterns
from .arithmetic import Arithmetic
from .elementwise import result_type
from .recorder import Addresses, Known, NeedsValues, Recorder, Unsupported, Value, as_data, is_sinusoid

# By name, the places of the arguments whose values are moved. The others are sizes, axes and indices.
_MOVES = {
    **dict.fromkeys(
        ["cat", "stack", "clone", "repeat", "roll", "flip", "tril", "triu", "diag_embed", "zero"], (0,)
    ),
    **dict.fromkeys(["_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "narrow_copy"], (0,)),
    **dict.fromkeys(["gather", "masked_select", "reflection_pad1d", "replication_pad1d"], (0,)),
    **dict.fromkeys(["copy", "fill", "slice_scatter", "select_scatter"], (0, 1)),
    **dict.fromkeys(["masked_fill", "masked_scatter", "index_put", "constant_pad_nd"], (0, 2)),
    **dict.fromkeys(["scatter", "index_copy", "index_fill"], (0, 3)),
    "where": (1, 2),
}
_LIKE = {
    "zeros_like",
    "ones_like",
    "empty_like",
    "full_like",
    "new_zeros",
    "new_ones",
    "new_empty",
    "new_full",
    "new_empty_strided",
}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias"}
_ALIASES = {
    "bitwise_not": "logical_not",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
}  # of truth values


def _tensors_in(args: Any) -> list[torch.Tensor]:
    found = []
    for arg in args:
        if isinstance(arg, torch.Tensor):
            found.append(arg)
        elif isinstance(arg, list | tuple):
            found += [each for each in arg if isinstance(each, torch.Tensor)]
    return found


def _is_real(x: torch.Tensor) -> bool:
    return bool(x.dtype.is_floating_point or x.dtype.is_complex)


@functools.cache
def _is_composite(func: Any) -> bool:
    """Whether PyTorch defines it by other operations."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(func.namespace == "aten" and has_kernel(func.name(), "CompositeImplicitAutograd"))


def _current(arg: Any) -> Any:
    """A tensor of whole numbers is real, until something that depends on the activations is written to it."""
    if isinstance(arg, list | tuple):
        return [_current(each) for each in arg]
    return getattr(arg, "replaced_by", arg) if type(arg) is torch.Tensor else arg


class Tracing(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._arithmetic = Arithmetic(recorder)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            torch.is_inference_mode_enabled()
        ):  # Its tensors could be neither views of others nor written to later.
            with torch.inference_mode(False):
                return self.__torch_dispatch__(func, types, args, kwargs)
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        target, args = args[0] if args else None, _current(args)
        if func.namespace not in ("aten", "prims", "prim", "profiler"):
            raise Unsupported(f"{func.namespace}::{name} is a custom kernel, which cannot be run in float64")
        tensors = _tensors_in([*args, *kwargs.values()])
        choosers = {x.chosen_in for x in tensors if hasattr(x, "chosen_in")}
        if choosers - {self._recorder.block}:
            raise Unsupported("Python reads a choice, and a later layer uses it too")
        if not any(isinstance(x, Value) or _is_real(x) for x in tensors):
            result = self._of_whole_numbers(func, name, args, kwargs)
            for each in _tensors_in([result]) if choosers else ():
                each.chosen_in = self._recorder.block
            return result
        if _is_composite(func):  # PyTorch breaks these up by itself, except in inference mode.
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or name in _RESHAPES:
            return self._view(func, name, args, kwargs)
        if "out" in kwargs:
            raise Unsupported(f"{name} with the argument out is not modelled")
        if not func._schema.is_mutable:
            return self._compute(func, name, args, kwargs)
        # The same without the last underscore, and then a write.
        plain = getattr(getattr(torch.ops.aten, name[:-1], None), func._overloadname, None)
        if name in ("transpose_", "t_", "squeeze_", "unsqueeze_") and isinstance(target, Value):
            target.addresses = getattr(torch.ops.aten, name[:-1])(self._writable(target), *args[1:])
            with torch._C._DisableTorchDispatch():
                return func(target, *args[1:])
        if torch.Tag.inplace_view in func.tags or not name.endswith("_"):
            raise Unsupported(f"{name} is not modelled")
        return self._write(target, self._compute(plain, name[:-1], args, kwargs))

    def _of_whole_numbers(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """These are run as they are, unless the result is real."""
        recorder = self._recorder
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or not _is_real(result):
            return result
        if torch.Tag.nondeterministic_seeded in func.tags and result.numel() > 1:
            raise Unsupported("it draws random numbers")
        if hasattr(Arithmetic, name):
            return getattr(self._arithmetic, name)(*args, **kwargs)
        if "empty" in name:
            exact = torch.zeros_like(result)
        elif any(argument.name == "dtype" for argument in func._schema.arguments):
            exact = func(*args, **{**kwargs, "dtype": torch.float64})
        else:
            exact = result
        made = (
            self._positions(exact)
            if name in ("_to_copy", "arange") and not recorder.sites.rotations
            else None
        )
        return recorder.wrap(recorder.constant(exact).contiguous() if made is None else made, result.dtype)

    def _positions(self, numbers: torch.Tensor) -> Addresses | None:
        """The numbers as a node that a rival can change, if they count up as the tokens' positions do."""
        recorder = self._recorder
        if numbers.numel() != len(recorder.tokens) or recorder.in_head:
            return None
        offsets = (numbers.flatten() - torch.arange(numbers.numel()) - recorder.position).unique()
        if len(offsets) > 1 or not 0 <= offsets[0] <= 2:  # Some models start at 2.
            return None
        site, data = (
            recorder.site("the position code", whole=True),
            as_data(numbers.to(torch.float64, copy=True)),
        )
        return recorder.add(Op.positions, site, [], numbers.shape, data=[data])

    def _view(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, x = self._recorder, args[0]
        if func == torch.ops.aten.view.dtype:
            raise Unsupported("a tensor's bits are read as another type")
        if not isinstance(x, Value):
            x = self._known(x, is_copy=name == "lift_fresh")
        dtype = {"view_as_real": torch.float32, "view_as_complex": torch.complex64}.get(name, x.dtype)

        def viewed(tensor: torch.Tensor) -> Any:
            # Addresses may lie in memory otherwise than the values would have.
            return tensor.reshape(args[1]) if name in _RESHAPES else func(tensor, *args[1:], **kwargs)

        if x.picked is not None:
            return self._view_of_picked(x, viewed(torch.empty_strided(x.shape, x.stride(), device="meta")))
        known = None if x.known is None or x.known.is_copy else x.known

        def wrap(view: torch.Tensor) -> Value:
            return (
                Value.of(dataclasses.replace(known, values=view), dtype)
                if known
                else recorder.wrap(view, dtype)
            )

        result = viewed(known.values if known else self._writable(x))
        return wrap(result) if isinstance(result, torch.Tensor) else [wrap(each) for each in result]

    def _view_of_picked(self, x: Value, view: torch.Tensor) -> Value:
        assert x.known is not None
        is_same = view.shape == x.shape and view.stride() == x.stride()
        if not is_same and (view.shape, view.stride()) != (
            x.shape[:1] + x.shape[:0:-1],
            x.stride()[:1] + x.stride()[:0:-1],
        ):
            raise NeedsValues("an expert's weights are used other than in a matrix product")
        result = Value.shaped(view, x.dtype)
        result.known, result.picked = (
            x.known if is_same else dataclasses.replace(x.known, values=x.known.values.mT),
            x.picked,
        )
        return result

    def _known(self, x: torch.Tensor, is_copy: bool = False) -> Value:
        return Value.of(
            Known(x, "a constant", is_weight=False, is_sinusoid=is_sinusoid(x), is_copy=is_copy), x.dtype
        )

    def _writable(self, x: Value) -> Addresses:
        """The addresses of a tensor that is not a weight or a buffer, which views of it share."""
        if x.known is not None:
            if not x.known.is_copy:
                raise Unsupported(
                    f"it writes to {x.known.name} as it runs; if that is a cache, give the model without it"
                )
            x.addresses = self._recorder.addresses(x).contiguous()
            x.known, x.recorder = None, self._recorder
        return self._recorder.addresses(x)

    def _write(self, target: Any, result: Any) -> Any:
        recorder = self._recorder
        if not isinstance(target, Value):
            if not isinstance(result, Value):
                vars(target).pop("replaced_by", None)
                return target.copy_(result)
            if _is_real(target) or target._is_view():
                raise NeedsValues("it writes to a tensor that is not its own, or to a view of whole numbers")
            target.replaced_by = recorder.wrap(recorder.addresses(result).clone(), target.dtype)
            return target
        if result.dtype != target.dtype:
            result = self._arithmetic.cast(result, target.dtype)
        if not (recorder.in_head and len(recorder.tokens) > 1):
            self._writable(target).copy_(recorder.addresses(result))
        return patterns.note(target, patterns.fact_of(result, object))

    def _compute(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        x = args[0]
        if name in _ALIASES and x.dtype == torch.bool:
            name = _ALIASES[name]
        if special := getattr(self, "_aten_" + name.lstrip("_"), None):
            result = special(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if name in _LIKE:
            dtype = kwargs.get("dtype") or x.dtype
            exact = dtype.is_floating_point
            made = func(
                torch.zeros(()).expand(x.shape),
                *args[1:],
                **{**kwargs, "dtype": torch.float64 if exact else dtype},
            )
            made = (made.zero_() if "empty" in name else made).contiguous()
            return self._recorder.wrap(self._recorder.constant(made).contiguous(), dtype) if exact else made
        if name in _MOVES and func is not None:
            return self._move(func, name, list(args), kwargs)
        if hasattr(Arithmetic, name):
            return getattr(self._arithmetic, name)(*args, **kwargs)
        if func not in decomposition_table:
            is_whole = not any(map(_is_real, _tensors_in(args)))
            raise (NeedsValues if is_whole else Unsupported)(f"the operation {name} is not modelled")
        with self:
            return decomposition_table[func](*args, **kwargs)

    def _move(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        places = [place for place in _MOVES[name] if place < len(args)]
        if any(isinstance(x, Value) for x in _tensors_in(a for i, a in enumerate(args) if i not in places)):
            raise NeedsValues(
                f"{name} with a mask or an index that depends on the activations is not modelled"
            )
        if kwargs.get("reduce"):
            raise Unsupported(f"{name} with the argument reduce is not modelled")
        moved = args[0] if name in ("cat", "stack") else [args[place] for place in places]
        dtype = result_type(*moved) if name in ("cat", "stack", "where") else args[0].dtype

        def addresses(x: Any) -> Any:
            if isinstance(x, list):
                return [addresses(each) for each in x]
            if isinstance(x, torch.Tensor) and _is_real(x) and x.dtype != dtype and x.numel() > 0:
                x = self._arithmetic.cast(x, dtype)
            return recorder.addresses(x) if isinstance(x, torch.Tensor) else recorder.addresses(x).item()

        for place in places:
            args[place] = addresses(args[place])
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            return self._arithmetic.value(result, dtype)
        return [recorder.wrap(each, dtype) for each in result]

    # These need more than a move or a node. Each may leave an operation to the general code.

    def _aten_to_copy(self, x: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
        dtype = dtype or x.dtype
        if isinstance(x, Value) and x.known and x.known.is_weight and dtype.is_floating_point:
            result = Value.shaped(x, dtype)
            result.known, result.picked = x.known, x.picked
            return result
        result = self._arithmetic.cast(x, dtype)
        if options.get("memory_format") == torch.contiguous_format and isinstance(result, Value):
            return self._recorder.wrap(self._recorder.addresses(result).contiguous(), dtype)
        return result

    def _aten_clone(self, x: Any, **options: Any) -> Any:
        if (weight := patterns.weight_of(x)) is not None and weight.dim() > 1:
            return (
                Value.of(dataclasses.replace(x.known, is_copy=True), x.dtype)
                if weight.is_contiguous()
                else NotImplemented
            )
        shared = (
            patterns.shared_heads(self._recorder, self._recorder.addresses(x))
            if x.is_floating_point()
            else None
        )
        return NotImplemented if shared is None else self._recorder.wrap(shared, x.dtype)

    def _aten_local_scalar_dense(self, x: Any) -> Any:
        addresses = self._recorder.addresses(x)
        if not self._recorder.is_static(addresses):
            raise NeedsValues("Python branches on a value that depends on the activations")
        value = self._recorder.evaluate(addresses).item()
        return value if x.is_floating_point() else bool(value) if x.dtype == torch.bool else int(value)

    def _aten_nonzero(self, x: Any) -> Any:
        mask = self._arithmetic.ne(x, 0)
        if isinstance(mask, Value):
            raise NeedsValues("the shape of a tensor depends on the activations")
        return mask.nonzero()

    def _aten_embedding(self, table: Any, index: Any, *_: Any, **__: Any) -> Any:
        recorder, weight = self._recorder, patterns.weight_of(table)
        if weight is None or weight.dim() != 2:
            return self._aten_index(table, [index])
        if isinstance(index, Value):
            rows = recorder.addresses(index)
        elif index.numel() > 0 and not 0 <= index.min() <= index.max() < len(weight):
            raise Unsupported(
                f"row {int(index.max())} of {table.known.name} is read, which has {len(weight)}"
            )
        else:
            positions = None if index.flatten().tolist() == recorder.tokens else self._positions(index)
            rows = recorder.constant(index) if positions is None else positions
        site, shape = recorder.site("lookup"), (*index.shape, weight.shape[1])
        layout = recorder.layout(site, shape, shape[-1])
        made = recorder.add(
            Op.lookup, site, [rows[..., None]], shape, Held.narrow, (), [recorder.data(weight)], layout
        )
        return recorder.wrap(made, table.dtype)

    def _aten_index(self, x: Any, indices: list[Any]) -> Any:
        recorder, axis, index = self._recorder, len(indices) - 1, indices[-1]
        is_simple = all(each is None for each in indices[:-1]) and index.dtype not in (
            torch.bool,
            torch.uint8,
        )
        weight = patterns.weight_of(x)
        if weight is not None and is_simple and axis == 0 and weight.dim() == 2:
            return self._aten_embedding(x, index if isinstance(index, Value) else index % len(weight))
        if not any(isinstance(each, Value) for each in indices):
            if isinstance(x, Value) and x.known and x.picked is None:
                return Value.of(
                    dataclasses.replace(
                        x.known, values=torch.ops.aten.index(x.known.values, indices), is_copy=True
                    ),
                    x.dtype,
                )
            return self._arithmetic.value(torch.ops.aten.index(recorder.addresses(x), indices), x.dtype)
        if not is_simple:
            raise NeedsValues(
                "indexing by a mask or by several indices that depend on the activations is not modelled"
            )
        if weight is not None and axis == 0 and weight.dim() == 3 and index.dim() == 1:
            stack = Value.shaped(torch.empty(len(index), *weight.shape[1:], device="meta"), x.dtype)
            stack.known, stack.picked = x.known, index
            return stack
        rows = recorder.wrap(recorder.addresses(x), x.dtype)
        taken = self._arithmetic.gathered(rows, axis, self._along_axis(index, axis, x.shape))
        return recorder.wrap(
            recorder.addresses(taken).reshape(*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]), x.dtype
        )

    def _along_axis(self, index: Any, axis: int, shape: Any) -> Value:
        """The index of torch.gather that does what this one does for a single axis."""
        axis %= len(shape)
        numbers = self._recorder.addresses(index).reshape([-1 if i == axis else 1 for i in range(len(shape))])
        return self._recorder.wrap(
            numbers.expand([-1 if i == axis else size for i, size in enumerate(shape)]), torch.int64
        )

    def _aten_index_select(self, x: Any, axis: int, index: Any) -> Any:
        return self._aten_index(
            x, [*[None] * (axis % x.dim()), index if isinstance(index, Value) else index.reshape(-1)]
        )

    def _aten_gather(self, x: Any, axis: int, index: Any, **_: Any) -> Any:
        return self._arithmetic.gathered(x, axis, index) if isinstance(index, Value) else NotImplemented

    def _aten_scatter(self, x: Any, axis: int, index: Any, source: Any, **options: Any) -> Any:
        return (
            self._arithmetic.scattered(x, axis, index, source, adds=False)
            if isinstance(index, Value) and not options
            else NotImplemented
        )

    def _aten_scatter_add(self, x: Any, axis: int, index: Any, source: Any) -> Any:
        return self._arithmetic.scattered(x, axis, index, source, adds=True)

    def _aten_scatter_reduce(
        self, x: Any, axis: int, index: Any, source: Any, reduce: str, *, include_self: bool = True
    ) -> Any:
        return (
            self._aten_scatter_add(x, axis, index, source)
            if reduce == "sum" and include_self
            else NotImplemented
        )

    def _aten_index_add(self, x: Any, axis: int, index: Any, source: Any, *, alpha: float = 1) -> Any:
        source = source if alpha == 1 else self._arithmetic.mul(source, alpha)
        return self._arithmetic.scattered(x, axis, self._along_axis(index, axis, x.shape), source, adds=True)

    def _aten_index_put(self, x: Any, indices: list[Any], source: Any, accumulate: bool = False) -> Any:
        if not accumulate and not any(isinstance(each, Value) for each in indices):
            return NotImplemented
        index = indices[0]
        if (
            len(indices) == 1
            and index.dtype == torch.bool
            and source.numel() == 1
            and index.shape == x.shape
            and not accumulate
        ):
            return self._arithmetic.cast(self._arithmetic.choice(index, source, x), x.dtype)
        if len(indices) > 1 or index.dim() != 1 or index.dtype == torch.bool:
            raise NeedsValues(
                "a write by a mask or by several indices that depend on the activations is not modelled"
            )
        values = self._recorder.wrap(
            self._recorder.addresses(source).expand(len(index), *x.shape[1:]), x.dtype
        )
        return self._arithmetic.scattered(x, 0, self._along_axis(index, 0, x.shape), values, accumulate)

    def _aten_where(self, condition: Any, a: Any, b: Any) -> Any:
        if isinstance(condition, Value):
            return self._arithmetic.choice(condition, a, b)
        if b.numel() == 1 and not isinstance(self._arithmetic.lt(b, 0), Value):
            return self._mask(a, ~condition, self._aten_local_scalar_dense(b))
        return NotImplemented

    def _aten_masked_fill(self, x: Any, mask: Any, value: Any) -> Any:
        if isinstance(mask, Value):
            return self._arithmetic.cast(self._arithmetic.choice(mask, value, x), x.dtype)
        return NotImplemented if isinstance(value, torch.Tensor) else self._mask(x, mask, value)

    def _mask(self, x: Any, hidden: torch.Tensor, value: float) -> Any:
        recorder = self._recorder
        if (
            value >= 0
            or not patterns.could_be_mask(recorder, x, hidden)
            or recorder.is_static(recorder.addresses(x))
        ):
            return NotImplemented
        made = patterns.masked(
            recorder, x, torch.zeros(hidden.shape, dtype=torch.float64).masked_fill(hidden, value)
        )
        return NotImplemented if made is None else recorder.wrap(made, x.dtype)

    def _aten_convert_element_type(self, x: Any, dtype: torch.dtype) -> Any:
        return self._arithmetic.cast(x, dtype)
