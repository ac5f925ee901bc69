"""llama-cpp-python's `Llama` class as an engine: its evaluation, saved states, generation and prefix caches.

The class decides what to keep, drop and run again. This engine only watches: it sees each call of
llama_decode with its position, and each state that is saved or loaded. docs/llama-cpp-python.md describes it.
"""

import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any
from unittest import mock

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from ._engine import EngineConfig, EngineInfo, Generation, Tap
from ._errors import AdapterError, InputError
from ._llama_cpp_reader import BUILT_IN, Reader, Tensors

_OLDEST = (0, 3, 16)
# These two are as in the plugin. A tap parts nodes that a GPU would fuse, which changes their roundings.
_MOST_DEFAULT_THREADS = 8
_NO_FUSION = (
    "GGML_CUDA_DISABLE_FUSION",
    "GGML_METAL_FUSION_DISABLE",
    "GGML_VK_DISABLE_FUSION",
    "GGML_OPENCL_DISABLE_FUSION",
)


@dataclass(frozen=True)
class _Options:
    ram_cache: bool = True
    logits_all: bool = True
    flash_attn: bool = False
    swa_full: bool = True
    batch_size: int = 512
    prompt_lookup: int = 0
    gpu_layers: int = 0
    threads: int = 1
    read_graph: bool = True
    read_state: bool = True
    plugin: str = ""


def _read_options(given: Mapping[str, str]) -> _Options:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    cores = int(asked) if asked.isdecimal() and int(asked) > 0 else len(os.sched_getaffinity(0))
    options = _Options(
        threads=min(cores, _MOST_DEFAULT_THREADS), plugin=os.environ.get("FIRSTDIFF_LLAMA_PLUGIN", "")
    )
    types = {field.name.replace("_", "-"): field.type for field in fields(options)}
    for key, text in given.items():
        if key not in types:
            raise InputError(f"llama-cpp-python has no option '{key}'; it takes {', '.join(types)}")
        value: Any = text
        if types[key] is bool:
            if text not in ("on", "off"):
                raise InputError(f"llama-cpp-python's option {key} is '{text}', not on or off")
            value = text == "on"
        elif types[key] is int:
            least, most = (
                (0 if key in ("prompt-lookup", "gpu-layers") else 1),
                512 if key == "threads" else 9999,
            )
            if not text.isdecimal() or not least <= int(text) <= most:
                raise InputError(
                    f"llama-cpp-python's option {key} is '{text}', not a number from {least} to {most}"
                )
            value = int(text)
        options = replace(options, **{key.replace("-", "_"): value})
    return options


def _gguf_file(model: Path) -> Path:
    files = [model] if model.is_file() else sorted(model.glob("*.gguf"))
    if not files or (model / "config.json").exists():
        raise InputError(
            "llama-cpp-python takes a GGUF file, not a Hugging Face folder or a preset of one; "
            "llama.cpp's convert_hf_to_gguf.py makes one"
        )
    return files[0]  # of a split model, the first part


def _find_reader(options: _Options) -> Reader | None:
    libllama = Path(llama_cpp.llama_cpp._lib._name)
    if options.plugin == "off":
        return None
    if options.plugin:
        return Reader(Path(options.plugin), libllama)
    try:
        return Reader(BUILT_IN, libllama) if BUILT_IN.exists() else None
    except InputError as error:
        warnings.warn(f"only the logits are checked: {error}", stacklevel=1)
        return None


def _widest_on_cpu(description: str, options: _Options) -> dict[str, Any]:
    """Without the plugin, the engine sees only the file's main type. So it declares the coarsest arithmetic
    that any release's CPU kernels have for such a file."""
    words = description.split()
    inputs = {"F32": "activations", "F16": "f16", "BF16": "bf16"}
    attention = {
        "activations": "f16",
        "matmul_input": "f16",
        "accumulate": "f16" if options.flash_attn else "f32",
    }
    return {
        "activations": "f32",
        "kv_cache": "f16",
        "rope": "stepped",
        "matmul_input": next((inputs[word] for word in words if word in inputs), "int8:256"),
        # GELU comes from a table in f16.
        "stages": {"attn": attention, "mlp_act": "f16", "experts_out": "f16", "ple_act": "f16"},
    }


class _Numerals:
    """A tokenizer that spells each token as its number, so that a stop token can be a stop string."""

    def detokenize(self, tokens: list[int], *_: Any, **__: Any) -> bytes:
        return "".join(f"<{token}>" for token in tokens).encode()


class _Watched:
    """A `Llama`, with hooks on the instance. It refers to no engine, so that an engine's end can close it."""

    def __init__(self, config: EngineConfig, options: _Options) -> None:
        self.reader = _find_reader(options)
        if options.gpu_layers and not self.reader:
            raise InputError("gpu-layers needs the llama.cpp plugin, which declares a GPU's arithmetic")
        if options.gpu_layers and options.read_graph:
            for name in _NO_FUSION:
                os.environ.setdefault(name, "1")
        if options.gpu_layers and not llama_cpp.llama_supports_gpu_offload():
            raise InputError("gpu-layers is set, but this llama-cpp-python finds no GPU")
        self.llm = self._load(config, options)
        self.logits_all = options.logits_all or options.prompt_lookup > 0
        self.length = 0  # of the sequence, by what has been reported
        self.passes: list[Tensors] = []  # of an eval step
        self.request: Generation | None = None  # of a generate step
        self.made: list[int] = []
        self._saved = 0

        def hook(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
            if not hasattr(owner, name):
                raise AdapterError(f"this llama-cpp-python has no {name} where the engine looks for it")
            original = getattr(owner, name)
            setattr(owner, name, lambda *args, **named: wrapper(original, *args, **named))

        hook(getattr(self.llm, "_ctx", None), "decode", self._decode)
        hook(self.llm, "save_state", self._save_state)
        hook(self.llm, "load_state", self._load_state)
        hook(self.llm, "generate", self._generate)

    def close(self) -> None:
        self.llm.close()
        if self.reader:
            self.reader.close()

    def _load(self, config: EngineConfig, options: _Options) -> Any:
        file, make = _gguf_file(config.model), llama_cpp._internals.LlamaContext

        def make_context(*, model: Any, params: Any, **rest: Any) -> Any:
            if self.reader:
                self.reader.attach(
                    file, model.model, params, config.taps, options.read_graph, options.read_state
                )
            return make(model=model, params=params, **rest)

        drafts = options.prompt_lookup
        with mock.patch.object(llama_cpp._internals, "LlamaContext", make_context):
            llm = llama_cpp.Llama(
                os.fspath(file),
                n_ctx=config.context + drafts + 1,
                n_batch=options.batch_size,
                n_threads=options.threads,
                n_threads_batch=options.threads,
                n_gpu_layers=options.gpu_layers,
                op_offload=options.gpu_layers > 0,
                logits_all=options.logits_all,
                flash_attn=options.flash_attn,
                swa_full=options.swa_full,
                draft_model=LlamaPromptLookupDecoding(num_pred_tokens=drafts) if drafts else None,
                tokenizer=_Numerals(),
                verbose=False,
            )
        if self.reader and not self.reader.declared:
            raise AdapterError("this llama-cpp-python does not make its context through LlamaContext")
        if options.ram_cache:
            llm.set_cache(llama_cpp.LlamaRAMCache())
        return llm

    def _decode(self, decode: Callable[[Any], None], batch: Any) -> None:
        tokens, position = batch.batch.token[: batch.batch.n_tokens], batch.batch.pos[0]
        # The class takes the sequence to end here. Whether llama.cpp's memory does is for the judge to say.
        dropped, self.length = self.length - position, position
        if self.request and dropped > 0 and position == 0:
            self.request.did("reset")
        elif self.request and dropped > 0:
            self.request.did("rollback", count=dropped)
        decode(batch)
        self.length += len(tokens)

        tensors = self.reader.activations(tokens) if self.reader else {}
        shape = (len(tokens) if self.logits_all else 1, self.llm.n_vocab())
        tensors["logits"] = np.ctypeslib.as_array(self.llm._ctx.get_logits(), shape).copy()
        if self.request:
            for name, value in tensors.items():
                self.request.tap(name, value)
            self.request.did("eval", tokens=tokens)
        else:
            self.passes.append(tensors)

    def _save_state(self, save: Callable[[], Any]) -> Any:
        state = save()
        state.firstdiff = (self._saved, self.length)
        if self.request:
            self.request.did("save", snapshot=self._saved)
        self._saved += 1
        return state

    def _load_state(self, load: Callable[[Any], None], state: Any) -> None:
        load(state)
        snapshot, self.length = state.firstdiff
        if self.request:
            self.request.did("restore", snapshot=snapshot)

    def _generate(self, generate: Callable[..., Iterator[int]], *args: Any, **named: Any) -> Iterator[int]:
        for token in generate(*args, **named):
            self.made.append(token)
            yield token


class LlamaCppPythonEngine:
    def __init__(self, config: EngineConfig) -> None:
        version = llama_cpp.__version__
        if tuple(int(part) for part in version.split(".")[:3] if part.isdecimal()) < _OLDEST:
            raise InputError(f"the engine needs llama-cpp-python 0.3.16 or later, not {version}")
        options = _read_options(config.options)
        self._watched = _Watched(config, options)
        weakref.finalize(self, self._watched.close)
        self._snapshots: dict[int, Any] = {}
        self.llm = self._watched.llm

        reader = self._watched.reader
        declared: dict[str, Any] = (
            reader.declared if reader else {"precision": _widest_on_cpu(self.llm._model.desc(), options)}
        )
        self.info = EngineInfo(
            name=f"llama-cpp-python {version}",
            gpu=declared.get("gpu") or None,
            precision=declared["precision"],
            conventions=declared.get("conventions", ()),
            adapter=True,
        )

    def eval(self, seq: int, tokens: list[int], tap: Tap) -> None:
        passes = self._watched.passes = []
        start = self._watched.length
        self.llm.eval(tokens)  # in one pass for each `n_batch` tokens
        for name in passes[0]:
            if name != "logits" and all(name in each for each in passes):
                tap(name, np.concatenate([each[name] for each in passes]))
        # `scores` is where the class's users read the logits.
        tap(
            "logits",
            self.llm.scores[start : start + len(tokens)]
            if self._watched.logits_all
            else passes[-1]["logits"],
        )

    def states(self, seq: int, tap: Tap) -> None:
        # `reset` may only set a counter, and leave it to the next eval to empty llama.cpp's memory.
        if self._watched.reader and (self.llm.n_tokens > 0 or self._watched.request):
            for name, value in self._watched.reader.states(self.llm.ctx).items():
                tap(name, value)

    def reset(self, seq: int) -> None:
        self.llm.reset()
        self._watched.length = 0

    def save(self, seq: int, snapshot: int) -> None:
        self._snapshots[snapshot] = self.llm.save_state()

    def restore(self, seq: int, snapshot: int) -> None:
        self.llm.load_state(self._snapshots[snapshot])

    def generate(self, request: Generation) -> list[int]:
        watched = self._watched
        watched.request, made = request, watched.made
        made.clear()
        try:
            # A completion also ends at the model's own end of text. Another then goes on from there.
            while True:
                before = len(made)
                self.llm.create_completion(
                    request.prompt + made,
                    max_tokens=request.max_tokens - before,
                    stop=[f"<{token}>" for token in request.stop],
                    temperature=0.0,
                    repeat_penalty=1.0,
                )
                if not before < len(made) < request.max_tokens or made[-1] in request.stop:
                    return list(made)
                if not llama_cpp.llama_vocab_is_eog(self.llm._model.vocab, made[-1]):
                    return list(made)
        finally:
            watched.request = None
