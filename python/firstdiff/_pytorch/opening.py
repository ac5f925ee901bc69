"""From what --reference names to a Source."""

import inspect
import sys
from pathlib import Path
from typing import Any

import torch

from .._errors import InputError, describe
from .source import Caller, Source


def _make(factory: Any, path: str, name: str) -> Any:
    """A factory is given the model's path if there is one and it has a parameter for it."""
    try:
        takes_path = bool(path and inspect.signature(factory).parameters)
        return factory(Path(path)) if takes_path else factory()
    except (Exception, SystemExit) as error:
        raise InputError(f"reference {name} cannot be made: {describe(error)}") from error


def open_source(given: Any, path: str, name: str, trusted: bool) -> Source:
    """`given` is a module, what makes one, or None for the checkpoint at `path` in transformers."""
    if given is None:
        from . import pretrained

        model = pretrained.load(Path(path), trusted)
        return Source(model, pretrained.Pretrained(), model.config.model_type, path)
    model = given if isinstance(given, torch.nn.Module) else _make(given, path, name)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"reference {name} gives a {type(model).__name__}, not a torch.nn.Module")
    if "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel):
        from . import pretrained

        return Source(model, pretrained.Pretrained(), model.config.model_type, f"reference {name}")
    return Source(model, Caller(), type(model).__name__, f"reference {name}")
