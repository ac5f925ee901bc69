"""The ways to catch a tensor while a layer runs: at a module, at a function, or at one operation of torch."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any, Protocol

import torch

from .._adapter import call_engine

Observe = Callable[..., None]
Arrange = Callable[..., torch.Tensor]


class Send(Protocol):
    def __call__(self, name: str, *tensors: torch.Tensor, arrange: Arrange | None = None) -> None:
        """Without `arrange`, there is one tensor. That function only moves the values that it takes."""


def tensors_in(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]


def observed(
    function: Callable[..., Any], before: Observe | None, after: Observe | None
) -> Callable[..., Any]:
    """`before` takes the tensors among the arguments, and `after` the result and then those."""

    def call(*args: Any, **kwargs: Any) -> Any:
        given = tensors_in(args, kwargs)
        if before:
            before(*given)
        result = call_engine(function, *args, **kwargs)
        if after:
            after(result, *given)
        return result

    return call


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Wraps whatever is in place on entry, a user's patches included, and puts it back on exit."""
    original, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


class Followed:
    """Some tensors, and what is made of them by casts and views; if `scaled`, also by a constant factor."""

    _SAME = frozenset({"to", "float", "type", "squeeze", "view", "reshape"})

    def __init__(self, *tensors: Any, scaled: bool = False) -> None:
        self.tensors, self._scaled = list(tensors), scaled

    def __contains__(self, x: object) -> bool:
        return any(x is each for each in self.tensors)

    def follow(self, operation: str, args: Any, result: Any) -> None:
        is_factor = self._scaled and operation == "mul" and any(isinstance(x, int | float) for x in args)
        if (is_factor or operation in self._SAME) and any(x in self for x in args[: 1 + is_factor]):
            self.tensors.append(result)


class _Anything:
    def __contains__(self, x: object) -> bool:
        return isinstance(x, torch.Tensor)


ANY = _Anything()


class _FirstOperation(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """See Watch.operation."""

    def __init__(
        self, name: str, operands: tuple[Container[Any], ...], before: Observe | None, after: Observe | None
    ) -> None:
        super().__init__()
        self._name, self._operands, self._before, self._after = name, operands, before, after
        self._seen = False

    def _match(self, args: Any) -> tuple[Any, ...]:
        args = args[0] if self._name == "cat" else args
        for given in (args[: len(self._operands)], args[1::-1]):
            if len(given) == len(self._operands) and all(
                x in wanted for x, wanted in zip(given, self._operands, strict=True)
            ):
                return tuple(given)
        return ()

    def __torch_function__(
        self, function: Callable[..., Any], _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        operation = getattr(function, "__name__", "").strip("_")
        found = self._match(args) if operation == self._name and not self._seen else ()
        if found and self._before:
            self._before(*found)
        result = call_engine(function, *args, **(kwargs or {}))
        if found and self._after:
            self._after(result)
        self._seen |= bool(found)
        for each in self._operands:
            if isinstance(each, Followed):
                each.follow(operation, args, result)
        return result


class Watch:
    """Puts hooks on one layer, which `undo` takes off. `source` is the Python module with the model's code.

    Wherever a method takes a module, None does nothing, since few models have every stage.
    """

    def __init__(self, layer: Any, source: Any, send: Send, undo: contextlib.ExitStack) -> None:
        self.layer, self.source, self._send, self._undo = layer, source, send, undo
        self.tokens = 0  # in the pass that is running
        self._sent: set[str] = set()
        self.before(layer, self._begin)

    def _begin(self, stream: Any, *_: Any) -> None:
        self.tokens = stream.shape[1]
        self._sent.clear()

    def send(self, stage: str, *tensors: Any, arrange: Arrange | None = None) -> None:
        """The tokens must be the first axis, or follow the batch's or be joined with it."""
        self._sent.add(stage)
        self._send(stage, *tensors, arrange=arrange)

    def has_sent(self, stage: str) -> bool:
        return stage in self._sent

    def send_once(self, stage: str, tensor: Any) -> None:
        """For a stage that is caught at the first of several places that it may pass."""
        if not self.has_sent(stage):
            self.send(stage, tensor)

    def sender(self, stage: str) -> Observe:
        """Sends the first of the tensors that it observes."""
        return lambda x, *_: self.send(stage, x[0] if isinstance(x, tuple) else x)

    def before(self, module: Any, observe: Observe) -> None:
        """`observe` takes the tensors among the module's arguments."""
        if module is not None:
            self._undo.enter_context(
                module.register_forward_pre_hook(
                    lambda _module, args, kwargs: observe(*tensors_in(args, kwargs)), with_kwargs=True
                )
            )

    def after(self, module: Any, observe: Observe) -> None:
        """`observe` takes the module's result, and then the tensors among its arguments."""
        if module is not None:
            self._undo.enter_context(
                module.register_forward_hook(
                    lambda _module, args, kwargs, result: observe(result, *tensors_in(args, kwargs)),
                    with_kwargs=True,
                )
            )

    def input(self, module: Any, stage: str) -> None:
        self.before(module, self.sender(stage))

    def output(self, module: Any, stage: str) -> None:
        self.after(module, self.sender(stage))

    def outputs(self, module: Any, **stages: str) -> None:
        """By the names of the module's children."""
        for name, stage in stages.items():
            self.output(getattr(module, name, None), stage)

    def given(self, module: Any) -> Followed:
        """The module's first argument, from when it is called."""
        followed = Followed()
        self.before(module, lambda x, *_: followed.tensors.append(x))
        return followed

    def result(self, module: Any, *, scaled: bool = False) -> Followed:
        """The module's result, from when there is one."""
        followed = Followed(scaled=scaled)
        self.after(module, lambda x, *_: followed.tensors.append(x[0] if isinstance(x, tuple) else x))
        return followed

    def during(self, module: Any, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        """Each call of the module runs within a new context."""
        running = self._undo.enter_context(contextlib.ExitStack())

        def begin(*_: object) -> None:
            running.enter_context(context())

        self.before(module, begin)
        self._undo.enter_context(
            module.register_forward_hook(lambda *_: running.close(), prepend=True, always_call=True)
        )

    def call(
        self, module: Any, owner: Any, name: str, before: Observe | None = None, after: Observe | None = None
    ) -> None:
        """While the module runs, observes a function that hooks miss. The observers are as for a module."""
        wrap = functools.partial(observed, before=before, after=after)
        self.during(module, lambda: replaced(owner, name, wrap))

    def operation(
        self,
        module: Any,
        name: str,
        *operands: Container[Any],
        before: Observe | None = None,
        after: Observe | None = None,
    ) -> None:
        """Observes the first operation of torch, in each call of the module, that has this name and operands.

        It is for a tensor that never leaves a forward method. `before` takes the operands, in the order in
        which they are described here, and `after` the result. If there is no such operation, nothing is sent.
        """
        self.during(module, lambda: _FirstOperation(name, operands, before, after))
