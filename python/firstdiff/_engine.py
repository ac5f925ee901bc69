"""What a Python engine is given, and what it declares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

Precision = Literal["bf16", "f16", "f32"]
Side = Literal["left", "right"]


class Tap(Protocol):
    def __call__(self, name: str, value: Any, /) -> None:
        """Sends a NumPy, torch or MLX tensor as `name`, such as "layers.0.output". It is copied at once."""


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The only argument of an engine's constructor. Every scenario gets a new engine."""

    model: Path  # a Hugging Face folder or a GGUF file
    precision: Precision  # of the activations
    sequences: int  # sequence numbers stay below this
    context: int  # no sequence grows longer than this
    taps: bool  # if false, every tensor but the logits is ignored
    options: Mapping[str, str]  # from --engine-option


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What an engine says about itself, in its attribute `info`."""

    name: str | None = None  # by default, that of the class
    gpu: str | None = None  # the name of the GPU that it runs on
    precision: Mapping[str, Any] | None = None  # by default, the types of the tensors that it gives
    conventions: Sequence[str] = ()
    multi_sequence: bool = False  # it heeds `seq`; having `fork` or a method for batches says so too
    max_rollback: int | None = None  # the most tokens that one rollback may remove
    adapter: bool = False  # it wraps another's engine, so an impossible tensor is an AdapterError
    pad_sides: Sequence[Side] = ("left", "right")  # those that its `eval_padded` takes


@dataclass(frozen=True)
class Padding:
    """Each piece is filled up to `width` tokens, on that side, with tokens that must change nothing."""

    side: Side
    width: int


class Did(Protocol):
    def __call__(self, op: str, /, **fields: Any) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The argument of `generate`: continue `prompt` greedily in sequence `seq`.

    To have its forward passes judged, the engine sends each one's tensors to `tap`, and calls `did` after
    every operation, spelt as in a scenario file: `did("restore", snapshot=0)`, `did("eval", tokens=[7])`.
    """

    seq: int
    prompt: list[int]
    max_tokens: int
    stop: list[int]  # the first of these that is produced ends the output, and is part of it
    tap: Tap
    did: Did


class Engine(Protocol):
    """All that an engine must have. Each of these further methods opens more scenarios:

    states(seq, tap)            sends the caches and recurrent states of a sequence
    eval_batch(tokens, taps)    one forward pass; both are dicts by sequence
    eval_padded(tokens, taps, padding)
                                the same, as a rectangle; the taps take the real tokens' rows only
    reset(seq)
    fork(seq, source)
    save(seq, snapshot), restore(seq, snapshot)
    rollback(seq, count)        if it runs tokens again, returns the position from which it did
    generate(request)           takes a Generation, and returns or yields the new tokens
    """

    def eval(self, seq: int, tokens: list[int], tap: Tap, /) -> object:
        """Appends tokens to a sequence, in one forward pass."""


EngineFactory = Callable[[EngineConfig], Engine]
