"""A record of the calls that a forward pass makes. MLX's modules have no hooks, so they are wrapped."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn

from .._adapter import call_engine

_METHODS = ("__add__", "__mul__", "__matmul__", "astype", "reshape", "sum", "swapaxes", "transpose")
_FUNCTIONS = ((nn, "silu"), (mx, "sigmoid"), (mx.fast, "rms_norm"), (mx.fast, "scaled_dot_product_attention"))
# A model's source file imports these by name.
_IMPORTED = ("gated_delta_update", "scaled_dot_product_attention", "ssm_update", "swiglu")


@dataclass(frozen=True, eq=False)
class Seen:
    """An argument or a result. `x *= 2` gives the same Python object a new value, so that is kept apart."""

    original: Any
    value: Any

    @staticmethod
    def of(x: Any) -> "Seen":
        return Seen(x, mx.array(x) if isinstance(x, mx.array) else x)


@dataclass(eq=False)
class Call:
    """One call. A module goes by its attribute's name, and a function or a method by its own with "()"."""

    name: str
    module: Any  # None for a function
    given: list[Seen]  # the positional arguments, then the named ones
    named: dict[str, Any]
    made: Seen = field(default_factory=lambda: Seen(None, None))  # the first, if there are several results
    inner: list["Call"] = field(default_factory=list)

    @property
    def input(self) -> Any:
        return self.given[0].value

    @property
    def output(self) -> Any:
        return self.made.value

    def all(self, *names: str) -> list["Call"]:
        return [call for call in self.inner if call.name in names]

    def first(self, *names: str) -> "Call | None":
        return next(iter(self.all(*names)), None)

    def takes(self, x: Any) -> bool:
        return x is not None and any(each.original is x for each in self.given)

    def maker(self, call: "Call") -> "Call | None":
        """The inner call whose result was the first argument of `call`, which is another."""
        earlier = self.inner[: self.inner.index(call)]
        return next(
            (each for each in reversed(earlier) if each.made.original is call.given[0].original), None
        )

    def taker(self, call: "Call | None", *names: str) -> "Call | None":
        """The inner call of one of these names that was given the result of `call`."""
        return next((each for each in self.all(*names) if call and each.takes(call.made.original)), None)


class Recorder:
    """Runs a model's passes, and keeps the tree of the calls in each. It evaluates and changes nothing."""

    def __init__(self, model: Any, detailed: bool) -> None:
        """Unless it is `detailed`, a pass is a call with no inner ones."""
        self._model = model
        modules = model.named_modules() if detailed else [("", model)]
        self._names = {id(module): path.rpartition(".")[2] for path, module in modules}
        self._classes = {type(module) for _, module in modules if callable(module)}
        self._functions: list[tuple[Any, str]] = []
        if detailed:
            sources = {sys.modules[base.__module__] for kind in self._classes for base in kind.__mro__}
            self._functions += [
                (source, name) for source in sources for name in _IMPORTED if name in vars(source)
            ]
            self._functions += [*_FUNCTIONS, *((mx.array, name) for name in _METHODS)]
        self._open: list[Call] = []

    @contextlib.contextmanager
    def recording(self, on_pass: Callable[[Call], None]) -> Iterator[None]:
        """Within the block, `on_pass` gets each pass as it returns. All wrappers are gone afterwards."""
        wrappers = [(kind, "__call__", self._for_modules(kind.__call__, on_pass)) for kind in self._classes]
        for owner, name in self._functions:
            wrappers.append((owner, name, self._for_function(getattr(owner, name), f"{name.strip('_')}()")))
        with contextlib.ExitStack() as undo:
            for owner, name, wrapper in wrappers:
                undo.enter_context(mock.patch.object(owner, name, wrapper))
            yield

    def _is_in_module(self) -> bool:
        """A function's own steps are left out: a scan has thousands."""
        return bool(self._open) and self._open[-1].module is not None

    def _for_modules(self, function: Any, on_pass: Callable[[Call], None]) -> Callable[..., Any]:
        def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_pass = module is self._model and not self._open
            # A subclass may call its base class, which is wrapped too.
            is_part = (
                id(module) in self._names and self._is_in_module() and self._open[-1].module is not module
            )
            if not is_pass and not is_part:
                return call_engine(function, module, *args, **kwargs)
            with self._calling(self._names[id(module)], module, args, kwargs) as call:
                result = call_engine(function, module, *args, **kwargs)
            call.made = Seen.of(result[0] if isinstance(result, tuple) else result)
            if is_pass:
                on_pass(call)
            return result

        return wrapper

    def _for_function(self, function: Any, name: str) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self._is_in_module():
                return call_engine(function, *args, **kwargs)
            with self._calling(name, None, args, kwargs) as call:
                result = call_engine(function, *args, **kwargs)
            call.made = Seen.of(result[0] if isinstance(result, tuple) else result)
            return result

        return wrapper

    @contextlib.contextmanager
    def _calling(
        self, name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Iterator[Call]:
        call = Call(name, module, [Seen.of(x) for x in (*args, *kwargs.values())], kwargs)
        if self._open:
            self._open[-1].inner.append(call)
        self._open.append(call)
        try:
            yield call
        finally:
            self._open.pop()
