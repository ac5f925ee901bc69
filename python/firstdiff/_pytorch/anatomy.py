"""Finds a model's layers and the modules that give a row for each token, by watching it run.

The transformers engine and the PyTorch reference both name their tensors by this, so the names agree.
"""

import collections
import contextlib
import functools
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import InputError

# These mean the same in every model, so a module that is called so needs another name.
RESERVED = frozenset(
    {"embed", "input", "output", "final_norm", "logits", "k_cache", "v_cache"}
    | {"conv_state", "recurrent_state", "shift_state", "mlp_shift_state"}
)
_WELL_FORMED = re.compile(r"[A-Za-z_][\w.-]{0,120}", re.ASCII)


@dataclass(frozen=True)
class Layout:
    """Where the tokens are among a tensor's axes."""

    outer: int  # the product of the axes before them
    row: tuple[int, ...]  # the other axes, without those of length 1

    @staticmethod
    def of(shape: tuple[int, ...], tokens: int) -> "Layout | None":
        """`tokens` must divide no size of the model's."""
        axes = [axis for axis, size in enumerate(shape) if size % tokens == 0]
        if len(axes) != 1 or 0 in shape:
            return None
        axis = axes[0]
        row = (*shape[:axis], shape[axis] // tokens, *shape[axis + 1 :])
        return Layout(math.prod(shape[:axis]), tuple(size for size in row if size > 1) or (1,))

    @functools.cached_property
    def width(self) -> int:
        return math.prod(self.row)

    def by_token(self, x: torch.Tensor) -> torch.Tensor:
        """As [token, outer, inner]."""
        return x.reshape(self.outer, -1, self.width // self.outer).transpose(0, 1)


@dataclass(frozen=True)
class Output:
    """A tensor that is one module's result, or with `is_input` its first argument."""

    name: str
    path: str
    layout: Layout
    is_input: bool = False


@dataclass
class Call:
    """One call of a module. The times count the beginnings and ends of all calls."""

    begun: int
    given: tuple[int, ...] | None
    ended: int = 0
    returned: tuple[int, ...] | None = None


Calls = Mapping[str, list[Call]]
Send = Callable[[str, torch.Tensor, Layout], None]


def _first_real(values: Any) -> torch.Tensor | None:
    return next((x for x in values if isinstance(x, torch.Tensor) and x.is_floating_point()), None)


def result_of(output: Any) -> torch.Tensor | None:
    """The tensor that stands for what a module returned."""
    if isinstance(output, Mapping):
        output = list(output.values())
    if not isinstance(output, tuple | list):
        return _first_real([output])
    first = _first_real(output[:1])
    # A router's weights beside their experts' numbers are in an order that no engine need share.
    numbers = [x for x in output if isinstance(x, torch.Tensor) and not x.is_floating_point()]
    return None if first is None or any(x.shape == first.shape for x in numbers) else first


def probe_lengths(model: torch.nn.Module) -> tuple[int, int]:
    """A number of tokens that no other axis is a multiple of, and a larger one."""
    sizes = {size for tensor in model.parameters() for size in tensor.shape}
    for module in model.modules():
        sizes |= {value for name, value in vars(module).items() if type(value) is int and "layer" not in name}
    primes = (n for n in range(7, 1000) if all(n % d for d in range(2, n)))
    length = next(n for n in primes if all(size % n for size in sizes if size))
    return length, 2 * length + 4


def probe_tokens(count: int) -> list[int]:
    return [1 + i % 2 for i in range(count)]


@contextlib.contextmanager
def watching(model: torch.nn.Module) -> Iterator[Calls]:
    calls: dict[str, list[Call]] = collections.defaultdict(list)
    running: list[Call] = []
    clock = iter(range(1 << 62))

    def begin(path: str, _module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = _first_real((*args, *kwargs.values()))
        running.append(Call(next(clock), None if given is None else tuple(given.shape)))
        calls[path].append(running[-1])

    def end(_module: object, _args: object, output: Any) -> None:
        call, result = running.pop(), result_of(output)
        call.ended, call.returned = next(clock), None if result is None else tuple(result.shape)

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(
                module.register_forward_pre_hook(functools.partial(begin, path), with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(end))
        yield calls


def _find_layers(model: torch.nn.Module, calls: Calls, tokens: int) -> list[str]:
    """The children of the list that has the most weights, which must run once each and in order."""

    def size(item: tuple[str, torch.nn.Module]) -> int:
        return sum(weight.numel() for weight in item[1].parameters())

    kinds = torch.nn.ModuleList | torch.nn.Sequential | torch.nn.ModuleDict
    lists = [each for each in model.named_modules() if each[0] and isinstance(each[1], kinds)]
    # An encoder of images or sound may be larger, but it is not given the tokens.
    owners = {
        path.rpartition(".")[0] for path, each in calls.items() if Layout.of(each[0].given or (), tokens)
    }
    lists = [each for each in lists if each[0] in owners]
    if not lists:
        raise InputError("its layers cannot be found; keep them in a torch.nn.ModuleList")
    path, found = max(lists, key=size)
    layers = [f"{path}.{name}" for name, _ in found.named_children() if calls.get(f"{path}.{name}")]
    times = [time for layer in layers for call in calls[layer] for time in (call.begun, call.ended)]
    if not layers or len(times) != 2 * len(layers) or times != sorted(times):
        raise InputError(f"the layers in {path} are not called once each and in order")
    return layers


class Anatomy:
    """`passes` has what was called, by the number of tokens, first for the first of `probe_lengths`.

    A module whose path within its layer is in `taken` is called "module.PATH".
    """

    def __init__(self, model: torch.nn.Module, passes: Mapping[int, Calls], taken: Container[str]) -> None:
        self._passes = passes
        self._tokens, prefill = next(iter(passes.items()))
        self.layers = _find_layers(model, prefill, self._tokens)
        first, last = prefill[self.layers[0]][0], prefill[self.layers[-1]][0]
        stream = self._stream()

        self.modules: list[Output] = []
        norms = []
        for path in sorted(prefill, key=lambda each: prefill[each][0].ended):
            call = prefill[path][0]
            layout = self._layout(path, is_head=call.begun > last.ended)
            index = next((i for i, layer in enumerate(self.layers) if path.startswith(layer + ".")), None)
            if index is None:
                stage = (
                    f"module.{path}"
                    if path in taken or path in RESERVED or path.startswith("layers.")
                    else path
                )
                is_placed = call.ended < first.begun or call.begun > last.ended
            else:
                stage = path[len(self.layers[index]) + 1 :]
                stage = (
                    f"module.{stage}" if stage in taken or stage in RESERVED or stage[0].isdigit() else stage
                )
                layer = prefill[self.layers[index]][0]
                is_placed = layer.begun < call.begun < layer.ended
            if layout and is_placed and _WELL_FORMED.fullmatch(stage):
                self.modules.append(
                    Output(stage if index is None else f"layers.{index}.{stage}", path, layout)
                )
                if call.begun > last.ended and "norm" in type(model.get_submodule(path)).__name__.lower():
                    norms.append(Output("final_norm", path, layout))

        # The tensors that every model has. Without a final norm, that is the last layer's output again.
        self.frame = [Output("embed", self.layers[0], stream, is_input=True)]
        for index, layer_path in enumerate(self.layers):
            self.frame.append(Output(f"layers.{index}.input", layer_path, stream, is_input=True))
            self.frame.append(Output(f"layers.{index}.output", layer_path, stream))
        self.frame.append(norms[-1] if norms else Output("final_norm", self.layers[-1], stream))

    def _stream(self) -> Layout:
        shapes = {
            shape
            for path in self.layers
            for call in self._passes[self._tokens][path]
            for shape in (call.given, call.returned)
        }
        layouts = {
            Layout.of(shape, self._tokens) if shape and self._tokens in shape else None for shape in shapes
        }
        if len(layouts) != 1 or not (layout := layouts.pop()):
            raise InputError(
                "its layers do not all take and return a tensor of one shape, with a row for each token"
            )
        return layout

    def _layout(self, path: str, is_head: bool) -> Layout | None:
        """Nothing for a module that does not give one row for each token, once in every pass."""
        # How often an expert runs, and on which rows, is up to the engine.
        if any(part.endswith("experts") for part in path.split(".")[:-1]):
            return None
        made = {tokens: calls.get(path, []) for tokens, calls in self._passes.items()}
        shapes = {
            tokens: calls[0].returned
            for tokens, calls in made.items()
            if len(calls) == 1 and calls[0].returned
        }
        if len(shapes) != len(made):
            return None
        first = shapes[self._tokens]
        if is_head and math.prod(first) == first[-1]:  # It is given the last token alone.
            return Layout(1, first[-1:])
        layout = Layout.of(first, self._tokens)
        fits = layout and all(math.prod(shape) == tokens * layout.width for tokens, shape in shapes.items())
        return layout if fits else None

    @contextlib.contextmanager
    def tapping(self, model: torch.nn.Module, outputs: list[Output], send: Send) -> Iterator[None]:
        def before(each: Output, _module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if (given := _first_real((*args, *kwargs.values()))) is not None:
                send(each.name, given, each.layout)

        def after(each: Output, _module: object, _args: object, output: Any) -> None:
            if (result := result_of(output)) is not None:
                send(each.name, result, each.layout)

        with contextlib.ExitStack() as hooks:
            for each in outputs:
                module = model.get_submodule(each.path)
                if each.is_input:
                    hook = module.register_forward_pre_hook(functools.partial(before, each), with_kwargs=True)
                else:
                    hook = module.register_forward_hook(functools.partial(after, each))
                hooks.enter_context(hook)
            yield
