"""vLLM as an engine, driven through its own scheduler and model runner."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .._adapter import adapting
from .._engine import EngineConfig, Generation, Tap
from .._errors import AdapterError
from ._declaration import declaration, require_supported
from ._loading import loaded, release, unload
from ._prefixes import Prefixes
from ._sessions import Piece, Sessions

__all__ = ["VllmEngine", "unload"]

# In generate, the scheduler takes at most this many tokens in a pass, so that a prompt of modest length is
# chunked. It is no multiple of a block or of a scan's chunk.
_PROMPT_CHUNK = 90


@contextlib.contextmanager
def _own_failures() -> Iterator[None]:
    try:
        with adapting(f"vLLM {release()}"):
            yield
    except BaseException:
        unload()  # vLLM may be in the middle of a pass, so the next scenario must not get it.
        raise


def _send(tensors: dict[str, Any], tap: Tap) -> None:
    for name, value in tensors.items():
        tap(name, value)


class VllmEngine:
    """The engine named "vllm". The model stays loaded for later scenarios, until `unload` is called.

    `llm` is a vllm.LLM that is loaded already, from the checkpoint that is being checked. It is run as it
    is, in place of `config`'s precision and options. Its requests are aborted and its prefix cache emptied.
    """

    def __init__(self, config: EngineConfig, llm: Any = None) -> None:
        engine = loaded(config) if llm is None else llm.llm_engine
        require_supported(engine, config)
        self._sessions = Sessions(engine, config.taps)
        self._prefixes = Prefixes()
        self._earlier: dict[int, dict[str, Any]] = {}  # a sequence's states before its last pass
        self.info = declaration(engine, self._sessions.caches)

    def eval(self, seq: int, tokens: list[int], tap: Tap) -> None:
        self.eval_batch({seq: tokens}, {seq: tap})

    @_own_failures()
    def eval_batch(self, tokens: dict[int, list[int]], taps: dict[int, Tap]) -> None:
        """The scheduler may cut a piece in two, as it does where a recurrent state is to be cached."""
        pieces: dict[int, list[Piece]] = {seq: [] for seq in tokens}
        for seq, more in tokens.items():
            self._sessions.append(seq, more)
        for piece in self._sessions.run():
            pieces[piece.seq].append(piece)
            self._prefixes.note(piece)
        for seq, parts in pieces.items():
            if (count := sum(len(part.tokens) for part in parts)) != len(tokens[seq]):
                raise AdapterError(f"vLLM ran {count} tokens of sequence {seq}, not {len(tokens[seq])}")
            for name, last in parts[-1].tensors.items():
                if name == "logits":
                    taps[seq](name, last)
                elif all(name in part.tensors for part in parts):
                    taps[seq](name, torch.cat([part.tensors[name] for part in parts]))

    @_own_failures()
    def states(self, seq: int, tap: Tap) -> None:
        _send(self._earlier[seq] if seq in self._earlier else self._sessions.states(seq), tap)

    @_own_failures()
    def reset(self, seq: int) -> None:
        self._sessions.end(seq)

    @_own_failures()
    def generate(self, request: Generation) -> list[int]:
        """Lets vLLM serve the prompt, and reports what its prefix cache gave and each pass that it made."""
        self._sessions.end(request.seq)
        request.did("reset")
        self._sessions.append(
            request.seq, request.prompt, max_tokens=request.max_tokens, stop=request.stop, shares=True
        )
        output: list[int] = []
        for piece in self._sessions.run(most_tokens=_PROMPT_CHUNK):
            if piece.hit is not None:
                self._report_hit(request, piece.before, piece.hit)
            _send(piece.tensors, request.tap)
            request.did("eval", tokens=piece.tokens)
            request.did("save", snapshot=self._prefixes.note(piece, is_saved=True))
            output += piece.sampled
        return output

    def _report_hit(self, request: Generation, prefix: list[int], states: dict[str, Any]) -> None:
        """Each report asks for the states. Only the last of these steps has any that vLLM really held."""
        steps = self._prefixes.steps_to(prefix)
        for count, (op, fields) in enumerate(steps, 1):
            self._earlier = {request.seq: states if count == len(steps) else {}}
            request.did(op, **fields)
        self._earlier = {}
