"""Taps for an engine that is made of torch modules, and names for the tensors of a PyTorch reference."""

import contextlib
import difflib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ._engine import Tap

__all__ = ["mark", "tap_modules"]


def mark(stage: str, tensor: torch.Tensor) -> torch.Tensor:
    """In a layer of a reference model, makes a tensor one of that layer's stages. It returns the tensor.

    The name gives the axes that follow the batch of 1:

        ..._cache                       [position, ...]
        ...conv_state, ...shift_state   [slot, channel], oldest first, after the last token
        any other ..._state             [head, ...], after the last token
        anything else                   [token, ...]

    Whenever firstdiff is not tracing the model, it does nothing.
    """
    if recorder := getattr(tensor, "recorder", None):
        recorder.stages.mark(stage, tensor)
    return tensor


@contextlib.contextmanager
def tap_modules(root: torch.nn.Module, stages: Mapping[str, str], tap: Tap) -> Iterator[None]:
    """Within the block, sends the outputs of the named submodules to `tap`.

        stages = {"blocks.*.ffn": "layers.*.mlp_out", "blocks.*.ffn.down:input": "layers.*.mlp_act"}

    `*` stands for a layer's number. With `:input`, the module's first argument is sent. Of a module that
    returns a tuple, the first item is. A name that matches no module raises ValueError.
    """
    modules = dict(root.named_modules(remove_duplicate=False))
    with contextlib.ExitStack() as hooks:
        for key, stage in stages.items():
            pattern = key.removesuffix(":input")
            if pattern.count("*") != stage.count("*") or stage.count("*") > 1:
                raise ValueError(f"{key!r} and {stage!r} must have one * each, or none")
            expression = re.compile(re.escape(pattern).replace(r"\*", r"(\d+)"))
            matches = [match for name in modules if (match := expression.fullmatch(name))]
            if not matches:
                near = difflib.get_close_matches(pattern, {re.sub(r"\b\d+\b", "*", n) for n in modules}, 1)
                hint = f"; did you mean {near[0]!r}?" if near else ""
                raise ValueError(f"no module is named {pattern!r}{hint}")
            for match in matches:
                module, name = modules[match[0]], stage.replace("*", "".join(match.groups()))
                if key == pattern:
                    hook = module.register_forward_hook(functools.partial(_send_output, tap, name))
                else:
                    send = functools.partial(_send_input, tap, name)
                    hook = module.register_forward_pre_hook(send, with_kwargs=True)
                hooks.callback(hook.remove)
        yield


def _send_input(tap: Tap, name: str, _module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    tap(name, (*args, *kwargs.values())[0])


def _send_output(tap: Tap, name: str, _module: object, _args: object, output: Any) -> None:
    tap(name, output[0] if isinstance(output, tuple) else output)
