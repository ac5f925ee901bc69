"""Sequences as requests to vLLM's scheduler, and each forward pass cut into the rows of its requests."""

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._adapter import call_engine
from .._errors import AdapterError
from .._taps.watch import replaced
from ._caches import Caches
from ._stages import decoder_of, tapping

_MORE_MEMORY = "raise the engine option kv_cache_memory_bytes"


@dataclass
class Piece:
    """One sequence's part of one forward pass."""

    seq: int
    before: list[int]  # the tokens that it follows
    tokens: list[int]
    hit: dict[str, Any] | None = None  # the states that it started from, if the prefix cache gave them
    tensors: dict[str, Any] = field(default_factory=dict)
    sampled: list[int] = field(default_factory=list)


@dataclass
class _Session:
    seq: int
    length: int = 0  # the tokens that its states hold
    is_busy: bool = False


def core_of(engine: Any) -> Any:
    return engine.engine_core.engine_core


def model_of(engine: Any) -> Any:
    return core_of(engine).model_executor.driver_worker.get_model()


def _rows(name: str, tensor: Any, count: int) -> Any:
    if len(tensor) < count:  # There may be more, since vLLM pads a batch to the sizes that it likes.
        raise AdapterError(f"{name} has {len(tensor)} rows in a pass that should have {count}")
    return tensor


class Sessions:
    """A sequence is a resumable request, which is how vLLM takes streaming input.

    Such a request keeps its blocks when it stops. When more tokens come, the last sampled token is dropped
    and they are run in its place. Nothing here reads the model runner, of which vLLM has two.
    """

    def __init__(self, engine: Any, taps: bool) -> None:
        self._engine, self._taps = engine, taps
        self._scheduler, self._model = core_of(engine).scheduler, model_of(engine)
        self._type = engine.model_config.hf_text_config.model_type
        self._ids: dict[int, str] = {}  # by sequence
        self._sessions: dict[str, _Session] = {}
        # So that no scenario depends on those before it.
        engine.engine_core.abort_requests(list(self._scheduler.requests))
        engine.reset_prefix_cache()
        self.caches = Caches(engine.vllm_config, self._scheduler, self._model)
        self.caches.clear()

    def append(
        self,
        seq: int,
        tokens: list[int],
        *,
        max_tokens: int = 1,
        stop: Sequence[int] = (),
        shares: bool = False,
    ) -> None:
        """Queues tokens for `run`. A new sequence `shares` the prefix cache with others, or does not."""
        from vllm import SamplingParams

        name = self._ids.setdefault(seq, f"firstdiff-{seq}-{uuid.uuid4().hex}")
        self._sessions.setdefault(name, _Session(seq)).is_busy = True
        sampling = SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            stop_token_ids=list(stop),
            ignore_eos=True,
            detokenize=False,
        )
        prompt = {"type": "token", "prompt_token_ids": list(tokens)}
        if not shares:
            prompt["cache_salt"] = name
        request = self._engine.input_processor.process_inputs(
            name, prompt, sampling, ("generate",), resumable=True
        )
        request.external_req_id = name
        call_engine(self._engine.engine_core.add_request, request)

    def end(self, seq: int) -> None:
        """Frees its blocks. Whole ones stay in the prefix cache."""
        if name := self._ids.pop(seq, None):
            del self._sessions[name]
            call_engine(self._engine.engine_core.abort_requests, [name])

    def run(self, most_tokens: int | None = None) -> Iterator[Piece]:
        """Makes passes until every sequence has stopped. No pass is begun while a piece is being used."""
        while any(session.is_busy for session in self._sessions.values()):
            with contextlib.ExitStack() as undo:
                if most_tokens:
                    lower = functools.partial(min, most_tokens)
                    undo.enter_context(replaced(self._scheduler, "max_num_scheduled_tokens", lower))
                pieces = self._step()
            yield from pieces

    def states(self, seq: int) -> dict[str, Any]:
        name = self._ids.get(seq)
        return self._states(name, self._sessions[name].length) if name else {}

    def _states(self, name: str, length: int) -> dict[str, Any]:
        if not self._taps:
            return {}
        return self.caches.read(self._scheduler.kv_cache_manager.get_block_ids(name), length)

    def _note_schedule(self, counts: dict[str, int], pieces: dict[str, Piece]) -> None:
        for name, count in counts.items():
            request, session = self._scheduler.requests[name], self._sessions[name]
            end = request.num_computed_tokens
            tokens = list(request.all_token_ids[:end])
            pieces[name] = Piece(session.seq, tokens[: end - count], tokens[end - count :])
        if any(self._scheduler.requests[name].num_preemptions for name in self._sessions):
            raise MemoryError(f"vLLM's cache is too small to hold every sequence; {_MORE_MEMORY}")
        if not counts:
            raise MemoryError(f"vLLM's scheduler finds no room for the next tokens; {_MORE_MEMORY}")

    def _step(self) -> list[Piece]:
        pieces: dict[str, Piece] = {}
        order: list[str] = []  # of the requests in the packed batch, which is the runner's choice
        tensors: dict[str, Any] = {}

        def watch_schedule(schedule: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                plan = call_engine(schedule, *args, **kwargs)
                self._note_schedule(plan.num_scheduled_tokens, pieces)
                return plan

            return call

        def watch_update(update: Callable[..., Any]) -> Callable[..., Any]:
            def call(plan: Any, result: Any) -> Any:
                order.extend(result.req_ids)
                return call_engine(update, plan, result)

            return call

        def read_hits(*_: object) -> None:
            """Only now has the runner made the copies that the scheduler asked for."""
            for name, piece in pieces.items():
                if piece.before and not self._sessions[name].length:
                    piece.hit = self._states(name, len(piece.before))

        with contextlib.ExitStack() as undo:
            undo.enter_context(replaced(self._scheduler, "schedule", watch_schedule))
            undo.enter_context(replaced(self._scheduler, "update_from_output", watch_update))
            undo.enter_context(decoder_of(self._model).layers[0].register_forward_pre_hook(read_hits))
            undo.enter_context(tapping(self._model, self._type, tensors, activations=self._taps))
            outputs = call_engine(self._engine.engine_core.get_output).outputs
        for output in outputs:
            pieces[output.request_id].sampled = list(output.new_token_ids)
            self._sessions[output.request_id].is_busy = not output.finished

        if sorted(order) != sorted(pieces) or "logits" not in tensors:
            raise AdapterError("vLLM's model runner did not run the pass that its scheduler planned")
        logits, first = _rows("logits", tensors.pop("logits"), len(order)), 0
        for index, name in enumerate(order):
            piece = pieces[name]
            end = first + len(piece.tokens)
            piece.tensors = {stage: _rows(stage, x, end)[first:end] for stage, x in tensors.items()}
            piece.tensors["logits"] = logits[index : index + 1]
            self._sessions[name].length, first = len(piece.before) + len(piece.tokens), end
        return [pieces[name] for name in order]
