"""Tensors that hold addresses in place of values, and the graph that the addresses point into.

An address is a node's number and a place within that node's value. It is kept as a float64, so that PyTorch
can move it just as it would the value, also in pairs as a complex number.
"""

import collections
import contextlib
import copy
import linecache
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

import torch

from .._native import OFFSET_BITS, Graph, Held, Op, Place, TensorView
from .anatomy import Layout
from .quantised import Rows

Addresses: TypeAlias = torch.Tensor
Data = tuple[str, tuple[int, ...], Any] | TensorView  # a type's name, a shape and bytes, unless quantised

# An operation is blamed on the innermost line that is in none of these.
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_HELPERS = tuple(os.path.join("transformers", name) for name in ("activations.py", "pytorch_utils.py"))
_ORDINALS = ("", "second ", "third ", "fourth ", "fifth ", "sixth ")
# Their results are rounded as activations, whatever the source holds them in.
_ROUNDING = {
    Op.norm,
    Op.activate,
    Op.linear,
    Op.experts,
    Op.product,
    Op.solve,
    Op.copy,
    Op.lookup,
    Op.constant,
}


class Unsupported(Exception):
    """The source does something that a graph cannot hold."""


class NeedsValues(Unsupported):
    """It needs real numbers where they depend on the activations. Those of a choice can be given."""


@dataclass(frozen=True)
class Known:
    """The real values of a weight or a buffer, or of a view of one."""

    values: torch.Tensor
    name: str
    is_weight: bool
    is_sinusoid: bool = False
    is_copy: bool = False  # so the source may write to it


class Value(torch.Tensor):  # type: ignore[misc]
    """What the source takes for a tensor. It has `addresses`, or is `known`, or `picked` from that."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    addresses: Addresses | None = None
    recorder: "Recorder | None" = None  # whose graph the addresses are in
    known: Known | None = None
    picked: "Value | None" = None  # the numbers of the matrices of `known` that it stacks
    fact: Any = None  # see patterns.py

    @staticmethod
    def shaped(like: torch.Tensor, dtype: torch.dtype) -> "Value":
        value: Value = torch.Tensor._make_wrapper_subclass(Value, like.shape, like.stride(), dtype=dtype)
        return value

    @staticmethod
    def of(known: Known, dtype: torch.dtype) -> "Value":
        value = Value.shaped(known.values, dtype)
        value.known = known
        return value

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise Unsupported("a tensor is used outside the forward pass, or on another thread")

    def __deepcopy__(self, _memo: object) -> "Value":
        """A cache is copied between passes, and its addresses mean nothing in the next one."""
        return Value.shaped(torch.empty(self.shape, device="meta"), self.dtype)

    def __repr__(self) -> str:
        return f"Value({self.dtype}, {list(self.shape)})"

    def data_ptr(self) -> Any:
        raise Unsupported("a tensor's memory is handed to code outside PyTorch, such as a custom kernel")

    def numpy(self, *, force: bool = False) -> Any:
        raise NeedsValues("values that depend on the activations are read outside PyTorch")

    tolist = numpy


class Site(NamedTuple):
    place: Place
    key: int  # the same for the same operation in every pass; -1 if the probe did not have it


@dataclass
class Sites:
    """What holds for all of a model's graphs. The first pass, the probe, fills it in."""

    forks: bool = False  # whether a graph is for one choice of experts, as Graph::with_choices says
    keys: dict[tuple[Any, ...], int] = field(default_factory=dict)
    layouts: dict[int, Layout] = field(default_factory=dict)  # of the results that have a row for each token
    rotations: dict[int, Any] = field(default_factory=dict)
    exports: dict[int, str] = field(default_factory=dict)  # the names of results that a later layer reads
    places: dict[tuple[Any, ...], Place] = field(default_factory=dict)
    on_line: collections.Counter[tuple[Any, ...]] = field(default_factory=collections.Counter)
    data: dict[tuple[Any, ...], tuple[torch.Tensor, Data]] = field(default_factory=dict)


def line_of(code: CodeType, number: int) -> str:
    text = linecache.getline(code.co_filename, number).strip()
    return f"{os.path.basename(code.co_filename)}:{number}" + (f": {text}" if text else "")


def is_model_code(code: CodeType) -> bool:
    file = code.co_filename
    return not (
        file.startswith(_LIBRARIES) or file.endswith(_HELPERS) or file in (contextlib.__file__, copy.__file__)
    )


def as_data(values: torch.Tensor) -> Data:
    dense = values.exact() if isinstance(values, Rows) else values.detach().cpu().contiguous()
    if dense.dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise Unsupported(f"a weight is stored as {dense.dtype}")
    name = str(dense.dtype).removeprefix("torch.")
    return (
        name,
        tuple(dense.shape),
        dense.reshape(-1).as_strided([dense.numel()], [1]).view(torch.uint8).numpy(),
    )


class Recorder:
    """Fills in the graph of one pass, which evaluates `tokens` from `position` on."""

    def __init__(self, sites: Sites, position: int, tokens: list[int], activations: torch.dtype) -> None:
        self.sites, self.position, self.tokens, self.activations = sites, position, tokens, activations
        self.graph = Graph(position, len(tokens))
        self.graph.data = []
        self.is_probe = not sites.keys
        self.block = 0
        self.in_head = False  # where only the graph of a single token has nodes
        self.modules: list[str] = [""]  # the running ones, by their paths within a layer
        self.nodes = [(Op.constant, Held.exact, 0, -1)]  # each one's operation, type, block and key
        self.names: dict[int, list[str]] = {}  # by node
        self.choices: dict[int, list[list[float]]] = {}  # by block, where the graph forks
        self.chosen: collections.Counter[int] = collections.Counter()  # how many choices each block has made
        self.forks: list[Addresses] = []  # of those choices
        self.stages: Any = None
        self._call: tuple[Any, ...] = ()
        self._in_call: collections.Counter[str] = collections.Counter()
        self._counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self._scalars = {0.0: 0.0}  # the address of each

    def wrap(self, addresses: Addresses, dtype: torch.dtype) -> Value:
        value = Value.shaped(addresses, dtype)
        value.addresses, value.recorder = addresses, self
        return value

    def held(self, dtype: torch.dtype) -> Held:
        if not dtype.is_floating_point and not dtype.is_complex:
            return Held.exact
        return Held.narrow if dtype.itemsize <= self.activations.itemsize else Held.wide

    def site(self, noun: str, *, whole: bool = False) -> Site:
        """Of the operation that the source is at. With `whole`, the noun says all, and names no line."""
        frame = sys._getframe(1)
        while frame.f_back and not is_model_code(frame.f_code):
            frame = frame.f_back
        code, module, sites = frame.f_code, self.modules[-1], self.sites
        # One call, such as that of fused attention, may make several operations of a kind.
        if self._call != (code, frame.f_lasti, module):
            self._call, self._in_call = (code, frame.f_lasti, module), collections.Counter()
        self._in_call[noun] += 1
        spot = (*self._call, noun, min(self._in_call[noun], len(_ORDINALS)))
        if spot not in sites.places:
            line = (code, frame.f_lineno, noun, module)
            earlier = sites.on_line[line]
            sites.on_line[line] += 1
            ordinal = _ORDINALS[earlier] if earlier < len(_ORDINALS) else f"{earlier + 1}th "
            where = f"{os.path.basename(code.co_filename)}:{frame.f_lineno}"
            part = noun if whole else f"the {ordinal}{noun} at {where}" + (f", of {module}" if module else "")
            sites.places[spot] = Place(part, line_of(code, frame.f_lineno))
        # A layer's path is not in `module`, so the operations of later layers count on.
        self._counts[spot] += 1
        use = (spot, self._counts[spot])
        if self.is_probe or (self.in_head and len(self.tokens) == 1):
            sites.keys.setdefault(use, len(sites.keys))
        return Site(sites.places[spot], sites.keys.get(use, -1))

    def add(
        self,
        op: Op,
        site: Site,
        operands: Sequence[Addresses],
        shape: Sequence[int],
        held: Held = Held.exact,
        numbers: Sequence[float] = (),
        data: Sequence[Data] = (),
        layout: Layout | None = None,
        is_cache: bool = False,  # whose value has a row for each position
    ) -> Addresses:
        """Returns the addresses of a new node's value. With a layout, that has a row for each token."""
        size, tokens = math.prod(shape), len(self.tokens)
        if size == 0 or (self.in_head and tokens > 1):
            return self.scalar(0.0).expand(tuple(shape))
        if size >> OFFSET_BITS:
            raise Unsupported(f"a tensor of shape {list(shape)} is over the limit of 2^{OFFSET_BITS} values")
        outer = layout.outer if layout and tokens > 1 else 1
        if outer > 1:
            operands = [x.reshape(outer, tokens, -1).transpose(0, 1) for x in operands]
        # Source that is told of f32 shows no casts, but RoPE's angles are in f32 in any engine.
        if (
            self.activations == torch.float32
            and held == Held.narrow
            and operands
            and all(map(self.is_static, operands))
        ):
            held = Held.wide
        rows = tokens if layout else size // (shape[-1] if shape else 1)
        key = site.key if layout or is_cache else -1
        arrays = [x.numpy() for x in operands]
        node = self.graph.add(
            op, held, rows, size // rows, self.block, key, site.place, arrays, numbers, data
        )
        self.graph.data += data
        self.nodes.append((op, held, self.block, key))
        if key in self.sites.exports:
            self.names[node] = [self.sites.exports[key]]
        addresses = torch.arange(node << OFFSET_BITS, (node << OFFSET_BITS) + size, dtype=torch.float64)
        if outer > 1:
            addresses = addresses.view(tokens, outer, -1).transpose(0, 1)
        return addresses.reshape(tuple(shape))

    def layout(self, site: Site, shape: Sequence[int], kept: int = 1) -> Layout | None:
        """For an operation that treats each token alone, and each run of `kept` values together."""
        size, tokens = math.prod(shape), len(self.tokens)
        if self.in_head and tokens == 1:
            return Layout(1, (size,))
        if self.is_probe and (found := Layout.of(tuple(shape), tokens)):
            self.sites.layouts[site.key] = found
        layout = self.sites.layouts.get(site.key)
        fits = layout and size == tokens * layout.width and layout.width // layout.outer % kept == 0
        return layout if fits else None

    def constant(self, values: torch.Tensor) -> Addresses:
        """Of exact values."""
        values = values.to(torch.float64)
        if values.numel() == 0 or bool((values == values.flatten()[0]).all()):
            return self.scalar(values.flatten()[0].item() if values.numel() else 0.0).expand(values.shape)
        return self.add(Op.constant, self.site("constant"), [], values.shape, data=[as_data(values.clone())])

    def scalar(self, value: float) -> Addresses:
        if value not in self._scalars:
            data = [as_data(torch.tensor([value], dtype=torch.float64))]
            self._scalars[value] = self.add(
                Op.constant, Site(Place("a constant", ""), -1), [], (), data=data
            ).item()
        return torch.scalar_tensor(self._scalars[value], dtype=torch.float64)

    def data(self, values: torch.Tensor) -> Data:
        """Of a weight. Any copy that it takes is made once for all graphs."""
        held = values.numbers if isinstance(values, Rows) else values
        key = (held.data_ptr(), values.shape, held.shape, held.stride(), held.dtype)
        if key not in self.sites.data:
            view = values.for_graph() if isinstance(values, Rows) else None
            self.sites.data[key] = values, view or as_data(values)
        return self.sites.data[key][1]

    def addresses(self, x: Any) -> Addresses:
        """Of a Value, a real tensor or a number."""
        if not isinstance(x, torch.Tensor):
            return self.scalar(float(x))
        if not isinstance(x, Value):
            if not x.is_floating_point() and not x.is_complex():
                return self.constant(x)
            return self._of_known(Known(x, "a constant", is_weight=False, is_sinusoid=is_sinusoid(x)))
        if x.picked is not None:
            raise NeedsValues("an expert's weights are used other than in a matrix product")
        if x.known is not None:
            return self._of_known(x.known)
        if x.addresses is None or x.recorder is not self:
            raise Unsupported("it reads a tensor of an earlier pass that is no state which firstdiff knows")
        return x.addresses

    def _of_known(self, known: Known) -> Addresses:
        values = known.values.exact() if isinstance(known.values, Rows) else known.values
        if values.is_complex():
            pairs = Known(
                torch.view_as_real(values.resolve_conj()), known.name, known.is_weight, known.is_sinusoid
            )
            return torch.view_as_complex(self._of_known(pairs).contiguous())
        unexpanded = [
            min(size, 1) if stride == 0 else size
            for size, stride in zip(values.shape, values.stride(), strict=True)
        ]
        distinct = values.as_strided(unexpanded, values.stride())
        site = self.site(known.name, whole=True)
        if known.is_weight:
            made = self.add(Op.weight, site, [], distinct.squeeze().shape, data=[as_data(distinct)])
        else:
            largest_angle = self.position + len(self.tokens) if known.is_sinusoid else 0
            data = [as_data(distinct.clone())]
            made = self.add(Op.table, site, [], distinct.shape, Held.wide, [largest_angle], data)
        return made.view(distinct.shape).expand(values.shape)

    def is_static(self, addresses: Addresses) -> bool:
        """Whether the values depend on no activation."""
        return self.graph.is_static(addresses.numpy())

    def evaluate(self, addresses: Addresses) -> torch.Tensor:
        """Of static values."""
        if addresses.numel() == 0:
            return addresses
        return torch.from_numpy(self.graph.evaluate(addresses.numpy())).view(addresses.shape)

    def is_rounded(self, addresses: Addresses) -> bool:
        """Whether the values already have the noise of an activation's rounding."""
        nodes = (self.nodes[node] for node in self.graph.nodes_in(addresses.numpy()))
        return all(op in _ROUNDING or op == Op.extend or held == Held.narrow for op, held, _, _ in nodes)


def is_sinusoid(buffer: torch.Tensor) -> bool:
    """Whether it looks like a table of sines and cosines, by position."""
    if buffer.squeeze().dim() < 2 or buffer.numel() == 0:
        return False
    values = torch.view_as_real(buffer.resolve_conj()) if buffer.is_complex() else buffer
    return bool(values.abs().max() <= 2) and bool((values != values.round()).any())
