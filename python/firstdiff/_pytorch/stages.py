"""Gives a graph's nodes their names as tensors, and writes the schema of those."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .._native import Graph, Held, Op, Place, common_stages
from .anatomy import Layout
from .recorder import Addresses, Recorder, Site, Unsupported, Value

_COMMON = frozenset(common_stages())
_ENDS = ("embed", "output", "final_norm", "logits")  # Each is the last of its block.
_COPY_KEY = 1 << 30  # Stages are matched by name, so any key will do.
_ROLES = {
    **dict.fromkeys(["embed", "input", "mixer_residual", "mlp_residual", "output"], "residual"),
    **dict.fromkeys(["mixer_norm", "mlp_norm"], "norm"),
    **dict.fromkeys(["q_rope", "k_rope", "rope_key"], "rotation"),
}


def _stage(name: str) -> str:
    return re.sub(r"^layers\.\d+\.", "", name)


@dataclass(frozen=True)
class StateFacts:
    kind: str
    rows: int  # for a cache, its reach
    source: str | None  # the tensor whose rows it copies


class Stages:
    """Hears the tensors of one pass. `layers` is None in the probe, which names nothing.

    `chains` has, for each name, all those of the same value. It is None until the schema is written.
    """

    def __init__(
        self, recorder: Recorder, layers: int | None, chains: Mapping[str, list[str]] | None
    ) -> None:
        self.recorder, self.layers, self._chains = recorder, layers, chains
        self.rows: dict[str, tuple[int, ...]] = {}  # the shape of each tensor's rows
        self.states: dict[str, StateFacts] = {}
        self._addresses: dict[str, Addresses] = {}  # of each activation, by token
        self.copied: dict[int, int | None] = {}  # by Op.copy: the node that it is all of

    def tap(self, name: str, tensor: torch.Tensor, layout: Layout | None = None) -> None:
        """Without a layout, the tokens are the first axis that is longer than 1."""
        recorder, tokens = self.recorder, len(self.recorder.tokens)
        if self.layers is None or (recorder.in_head and tokens > 1):
            return
        with _disable_current_modes():
            layout = (
                layout
                or (tokens > 1 and Layout.of(tuple(tensor.shape), tokens))
                or Layout(1, (tensor.numel() // tokens,))
            )
            if name in self.rows or tensor.numel() != tokens * layout.width:
                raise Unsupported(f"{name} is not made once in each pass, with a row for each token")
            self.rows[name] = layout.row
            self._name(name, tensor, layout)
            self._addresses[name] = layout.by_token(recorder.addresses(tensor)).clone()
        if _stage(name) in _ENDS:
            recorder.block += 1
            recorder.in_head = recorder.block > self.layers

    def tap_arranged(
        self, name: str, tensors: Sequence[torch.Tensor], arrange: Callable[..., torch.Tensor]
    ) -> None:
        """For a stage that has all the values of these tensors, in another order."""
        with _disable_current_modes():
            parts = [self.recorder.addresses(x) for x in tensors]
            sizes = [part.numel() for part in parts]
            numbers = torch.arange(sum(sizes)).split(sizes)
            places = arrange(*(each.view(part.shape) for each, part in zip(numbers, parts, strict=True)))
            flat = torch.cat([part.flatten() for part in parts])
            arranged = flat[places]
            self.tap(name, self.recorder.wrap(arranged, tensors[0].dtype))
            flat[places] = arranged  # What follows must read the stage.
            for part, each in zip(parts, flat.split(sizes), strict=True):
                part.copy_(each.view(part.shape))

    def _name(self, name: str, tensor: torch.Tensor, layout: Layout) -> None:
        recorder, graph = self.recorder, self.recorder.graph
        addresses = recorder.addresses(tensor)
        rows = layout.by_token(addresses)
        node = graph.whole_node(rows.numpy())
        if node is not None and graph.is_by_token(node) and recorder.nodes[node][2] == recorder.block:
            names = recorder.names.get(node)
            if (
                names
                and names[0] not in self.states
                and (self._chains is None or names[0] in self._chains.get(name, ()))
            ):
                names.append(name)
                return
            if not names:
                recorder.names[node] = [name]
                return
        site = Site(Place("the logits", "") if name == "logits" else recorder.site("result").place, _COPY_KEY)
        made = recorder.add(Op.copy, site, [rows], rows.shape, Held.narrow, layout=Layout(1, layout.row))
        recorder.names[len(recorder.nodes) - 1], self.copied[len(recorder.nodes) - 1] = [name], node
        # What follows must read the stage, where the engine's value may replace ours. Constants stay
        # so, since RoPE is recognised by them.
        is_expanded = any(
            stride == 0 and size > 1 for size, stride in zip(addresses.shape, addresses.stride(), strict=True)
        )
        if (
            isinstance(tensor, Value)
            and tensor.known is None
            and not is_expanded
            and not recorder.is_static(addresses)
        ):
            addresses.copy_(made.transpose(0, 1).reshape(addresses.shape))

    def mark(self, stage: str, tensor: torch.Tensor) -> None:
        """For firstdiff.torch.mark."""
        recorder = self.recorder
        if self.layers is None:
            return
        if not 0 < recorder.block <= self.layers or stage in ("input", *_ENDS):
            raise Unsupported(f"{stage} cannot be marked: only a layer's own tensors can")
        name = f"layers.{recorder.block - 1}.{stage}"
        if not stage.endswith(("_cache", "_state")):
            return self.tap(name, tensor, Layout(1, tuple(tensor.shape[2:])))
        with _disable_current_modes():
            addresses = recorder.addresses(tensor)
            if stage.endswith("_cache"):
                addresses[0].copy_(self.extend(name, addresses[0], 0))
            else:
                self.store(
                    name,
                    "window" if stage.endswith(("conv_state", "shift_state")) else "accumulated",
                    torch.atleast_2d(addresses[0]),
                )

    def _source_of(self, row: Addresses) -> str | None:
        """The stage of this block whose last row this is."""
        recorder = self.recorder
        nodes = recorder.graph.nodes_in(row.numpy())
        name = self._ordered(recorder.names.get(nodes[0], [""]))[0]
        is_row = (
            len(nodes) == 1
            and name in self.rows
            and name not in self.states
            and math.prod(self.rows[name]) == row.numel()
        )
        return name if is_row and bool((row.flatten().diff() == 1).all()) else None

    def _add_state(self, op: Op, name: str, operands: list[Addresses], shape: tuple[int, ...]) -> Addresses:
        recorder = self.recorder
        site = Site(recorder.site("state").place, _COPY_KEY)
        with contextlib.ExitStack() as undo:
            undo.callback(vars(recorder).update, block=recorder.block, in_head=recorder.in_head)
            recorder.block, recorder.in_head = (
                (0 if self.layers is None else int(name.split(".")[1]) + 1),
                False,
            )
            made = recorder.add(
                op, site, operands, (shape[0], math.prod(shape[1:])), Held.wide, is_cache=op == Op.extend
            )
        recorder.names[len(recorder.nodes) - 1] = [name]
        return made.view(shape)

    def extend(self, name: str, rows: Addresses, reach: int) -> Addresses:
        """Appends the pass's rows to a cache, and returns a row for each position."""
        if name in self.states or len(rows) != len(self.recorder.tokens):
            raise Unsupported(f"{name} is not written once in each pass, with a row for each token")
        self.rows[name], self.states[name] = (
            tuple(rows.shape[1:]),
            StateFacts("cache", reach, self._source_of(rows[-1])),
        )
        return self._add_state(Op.extend, name, [rows], (self.recorder.position + len(rows), *rows.shape[1:]))

    def cache_of(self, name: str, source: str, heads: int, reach: int) -> None:
        """Adds a cache of an activation, which the model itself neither keeps nor reads."""
        with _disable_current_modes():
            rows = self._addresses[source]
            self.extend(name, rows.reshape(len(rows), heads, -1), reach)

    def load(self, name: str, shape: tuple[int, ...]) -> Addresses:
        return self._add_state(Op.load, name, [], shape)

    def store(self, name: str, kind: str, rows: Addresses) -> None:
        source = self._source_of(rows[-1]) if kind == "window" else None
        self.rows[name], self.states[name] = tuple(rows.shape[1:]), StateFacts(kind, len(rows), source)
        self._add_state(Op.store, name, [rows.flatten(1)], tuple(rows.shape))

    def _ordered(self, names: list[str]) -> list[str]:
        """The others are copies of the first, which is a common one if it can be."""
        if self._chains and set(names) == set(self._chains.get(names[0], ())):
            return self._chains[names[0]]
        return sorted(
            names, key=lambda name: 2 if _stage(name) in _ENDS else int(_stage(name) not in _COMMON)
        )

    def named(self) -> Iterator[tuple[int, list[str]]]:
        return ((node, self._ordered(names)) for node, names in self.recorder.names.items())

    def own_names(self) -> Iterator[list[str]]:
        """A graph of one token stands only for the head, and a longer one only for the rest."""
        is_head = len(self.recorder.tokens) == 1
        assert self.layers is not None
        return (
            names for node, names in self.named() if (self.recorder.nodes[node][2] > self.layers) == is_head
        )

    def finish(self) -> Graph:
        for node, names in self.named():
            self.recorder.graph.name(node, [_stage(name) for name in names])
        self.recorder.graph.finish()
        return self.recorder.graph

    def read_by(self, node: int) -> Iterator[int]:
        """The named nodes that one is computed from, and the unnamed ones of earlier layers."""
        recorder = self.recorder
        block, seen, waiting = recorder.nodes[node][2], set(), recorder.graph.sources(node)
        while waiting:
            if (source := waiting.pop()) in seen:
                continue
            seen.add(source)
            op, _, home, _ = recorder.nodes[source]
            is_foreign = 0 < home < block
            is_passed = (
                is_foreign
                and op in (Op.extend, Op.round)
                and recorder.names.get(source, [""])[0] not in self.rows.keys() - self.states.keys()
            )
            if not is_passed and (is_foreign or source in recorder.names):
                yield source
            else:
                waiting += recorder.graph.sources(source)


def exports_of(stages: Stages) -> dict[int, str]:
    """Names, by key, for the results that a later layer reads and that have none."""
    recorder = stages.recorder
    exports: dict[int, str] = {}
    for source in sorted({source for node in recorder.names for source in stages.read_by(node)}):
        _, held, block, key = recorder.nodes[source]
        if source not in recorder.names and recorder.graph.is_by_token(source) and held != Held.exact:
            exports[key] = f"layers.{block - 1}.kept_{len(exports)}"
    return exports


def _axes(first: str, row: tuple[int, ...]) -> list[str]:
    if first == "head":
        return [first, *(["key", "value"] if len(row) == 2 else ["channel"])]
    if len(row) == 2 and row[1] >= 8:
        return [first, "head", "channel"]
    return [first, *(f"axis{axis}" for axis in range(1, len(row))), "channel"]


def _tensors_of(stages: Stages, paths: Mapping[str, str]) -> list[dict[str, Any]]:
    recorder, named = stages.recorder, dict(stages.named())
    own = {names[0] for names in stages.own_names()}

    def called(source: int, reader: int) -> str:
        is_stream = (
            recorder.nodes[source][2] < recorder.nodes[reader][2] and _stage(named[source][-1]) in _ENDS
        )
        return named[source][-1 if is_stream else 0]

    def place(node: int) -> tuple[int, bool, float]:
        """A state is stored after the pass, but belongs after the first stage that follows its making."""
        op, _, block, _ = recorder.nodes[node]
        if op != Op.store:
            return block, _stage(named[node][-1]) in _ENDS, node
        made = max(recorder.graph.sources(node), default=0)
        return (
            block,
            False,
            min((n for n in named if n > made and recorder.nodes[n][0] != Op.store), default=node) + 0.5,
        )

    tensors: dict[str, dict[str, Any]] = {}
    for node in sorted((node for node, names in named.items() if names[0] in own), key=place):
        inputs = sorted({called(source, node) for source in stages.read_by(node) if source in named})
        first, *copies = named[node]
        row = stages.rows.get(first) or (recorder.graph.columns(node),)
        tensor: dict[str, Any] = {"name": first, "row": row, "axes": _axes("token", row), "inputs": inputs}
        if state := stages.states.get(first):
            tensor |= {"kind": state.kind, "reach" if state.kind == "cache" else "rows": state.rows}
            tensor |= {"axes": _axes({"cache": "position", "window": "slot"}.get(state.kind, "head"), row)}
            tensor |= {"source": state.source} if state.source in inputs else {}
        elif _stage(first) == "input" and stages.copied.get(node) in named and len(inputs) == 1:
            tensor["source"] = inputs[0]
        tensors[first] = tensor
        for name in copies:
            row = stages.rows[name]
            tensors[name] = {
                "name": name,
                "row": row,
                "axes": _axes("token", row),
                "inputs": [first],
                "source": first,
            }

    for name, tensor in tensors.items():
        tensor |= {"path": paths[name]} if name in paths else {}
        tensor |= {"role": _ROLES[_stage(name)]} if _stage(name) in _ROLES else {}
        # Where a sum adds one tensor to the residual stream, the diagnosis can say which is missing.
        terms = [each for each in tensor["inputs"] if _ROLES.get(_stage(each)) != "residual"]
        if (
            tensor.get("role") == "residual"
            and len(terms) == 1
            and len(tensor["inputs"]) == 2
            and terms[0] in tensors
        ):
            tensors[terms[0]] |= {"role": "term", "label": f"term {_stage(terms[0])}"}
    return list(tensors.values())


def schema_of(layers: Stages, head: Stages, paths: Mapping[str, str]) -> list[dict[str, Any]]:
    return _tensors_of(layers, paths) + _tensors_of(head, paths)
