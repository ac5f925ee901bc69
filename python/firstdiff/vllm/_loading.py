"""Starts vLLM in this process and off the network, and keeps it for the next scenario."""

import contextlib
import gc
import importlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._engine import EngineConfig
from .._errors import InputError, describe

WHO = "the vllm engine"
_OLDEST = (0, 32)
_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
# Room for every short built-in scenario, so that the model is loaded once for all of them.
_LEAST_CONTEXT, _LEAST_SEQUENCES = 512, 8

# Left to itself, vLLM reports its usage, and opens a socket towards a public address to learn its own.
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
# The user may choose these otherwise.
_DEFAULTS = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,17}", text):
        raise ValueError("a whole number above 0")
    return int(text)


def _fraction(text: str) -> float:
    if not re.fullmatch(r"0?\.[0-9]*[1-9][0-9]*|1", text):
        raise ValueError("a number above 0 and up to 1")
    return float(text)


def _switch(text: str) -> bool:
    if text not in ("yes", "no"):
        raise ValueError("yes or no")
    return text == "yes"


# Each is vLLM's own argument of that name.
_OPTIONS: dict[str, Callable[[str], Any]] = {
    "attention_backend": str,
    "block_size": _count,
    "custom_ops": lambda text: text.split(","),
    "enable_prefix_caching": _switch,
    "gpu_memory_utilization": _fraction,
    "kv_cache_memory_bytes": _count,
    "mamba_cache_dtype": str,
    "mamba_ssm_cache_dtype": str,
    "max_model_len": _count,
    "max_num_batched_tokens": _count,
    "model_impl": str,
    "prefix_match_unit": _count,
    "trust_remote_code": _switch,
}
_REFUSED = {
    "tensor_parallel_size": "tensor parallelism",
    "pipeline_parallel_size": "pipeline parallelism",
    "data_parallel_size": "data parallelism",
    "kv_cache_dtype": "a quantised cache",
    "quantization": "quantised weights",
    "speculative_config": "speculative decoding",
}


@dataclass
class _Loaded:
    engine: Any
    key: object  # what it was loaded from


_loaded: _Loaded | None = None


def release() -> str:
    import vllm

    return str(vllm.__version__)


def _arguments(options: Mapping[str, str]) -> dict[str, Any]:
    arguments = {}
    for given, value in options.items():
        key = given.replace("-", "_")  # as on vLLM's command line
        if key in _REFUSED:
            raise InputError(f"engine option {given}: {WHO} does not support {_REFUSED[key]}")
        if key not in _OPTIONS:
            raise InputError(f"{WHO} has no option {given}; it has {', '.join(_OPTIONS)}")
        try:
            arguments[key] = _OPTIONS[key](value)
        except ValueError as error:
            raise InputError(f"engine option {given}={value}: expected {error}") from error
    return arguments


def _settings(folder: Path) -> dict[str, Any]:
    """Those of the text model."""
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder}: {WHO} takes a Hugging Face folder, with a config.json")
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        settings = {**settings, **(settings.get("text_config") or {})}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{folder / 'config.json'}: {describe(error)}") from error
    is_quantised = any(
        settings.get(key) for key in ("quantization_config", "compression_config", "quantization")
    )
    if is_quantised or (folder / "hf_quant_config.json").exists():
        raise InputError(f"{folder}: {WHO} does not support quantised weights")
    return dict(settings)


def import_vllm() -> None:
    """vLLM reads some of its variables when it is imported, and others at any time, so they stay set."""
    os.environ.update(_DEFAULTS | {key: os.environ[key] for key in _DEFAULTS if key in os.environ})
    os.environ.update(_ENVIRONMENT)
    try:
        importlib.import_module("vllm")
    except Exception as error:
        raise InputError(
            f"{WHO} cannot run here: {describe(error)}; install vLLM beside firstdiff"
        ) from error
    numbers = re.match(r"(\d+)\.(\d+)", release())
    # A build from a checkout without tags calls itself 0.1.dev.
    if numbers and (0, 1) < (int(numbers[1]), int(numbers[2])) < _OLDEST:
        raise InputError(f"{WHO} needs vLLM {_OLDEST[0]}.{_OLDEST[1]} or later, and {release()} is installed")


@contextlib.contextmanager
def _keeping_preload() -> Iterator[None]:
    """vLLM sets LD_PRELOAD for workers that it does not start here. firstdiff's own would inherit it."""
    before = os.environ.get("LD_PRELOAD")
    try:
        yield
    finally:
        os.environ.pop("LD_PRELOAD", None)
        os.environ.update({} if before is None else {"LD_PRELOAD": before})


def _start(config: EngineConfig, longest: int, arguments: dict[str, Any]) -> Any:
    from vllm import EngineArgs, LLMEngine, envs
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.platforms import current_platform
    from vllm.usage import usage_lib

    # A vLLM that ran earlier in this process has left its own settings in these two caches.
    envs.disable_envs_cache()
    usage_lib._USAGE_STATS_ENABLED = None
    if usage_lib.is_usage_stats_enabled():
        raise InputError(f"{WHO} cannot switch off the usage reports of vLLM {release()}")

    usual: dict[str, Any] = {
        # A request needs room for the token that it samples.
        "max_model_len": min(longest, max(_LEAST_CONTEXT, config.context + 2)),
        "max_num_seqs": max(_LEAST_SEQUENCES, config.sequences),
    }
    if current_platform.is_cpu():  # Its blocks would be longer than most scenarios, and fill the memory.
        usual |= {"block_size": 32, "kv_cache_memory_bytes": 1 << 30}
    if "max_num_batched_tokens" in arguments:
        usual["max_num_seqs"] = min(usual["max_num_seqs"], arguments["max_num_batched_tokens"])
    if "custom_ops" in arguments:
        arguments = dict(arguments)
        usual["compilation_config"] = {"custom_ops": list(arguments.pop("custom_ops"))}
    fixed = {
        "model": str(config.model.resolve()),
        "dtype": _DTYPES[config.precision],
        "enforce_eager": True,  # Hooks see nothing of a compiled or captured graph.
        "async_scheduling": False,  # The next pass would overwrite the states before they were read.
        "language_model_only": True,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # A checkpoint's own settings may penalise repeats.
        "load_format": "safetensors",  # Nothing is unpickled.
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    try:
        with _keeping_preload():
            return LLMEngine.from_engine_args(EngineArgs(**usual | arguments | fixed))
    except Exception as error:
        cleanup_dist_env_and_memory()
        if isinstance(error, ValueError | NotImplementedError):  # This is how vLLM refuses a setting.
            raise InputError(f"{config.model}: vLLM refuses it: {' '.join(str(error).split())}") from error
        raise


def loaded(config: EngineConfig) -> Any:
    """A vllm.LLMEngine. The last one is used again if it has the same files and settings, and enough room."""
    global _loaded
    arguments, settings = _arguments(config.options), _settings(config.model)
    import_vllm()
    stats = {path: path.stat() for path in config.model.resolve().iterdir() if path.is_file()}
    files = {path: (stat.st_ino, stat.st_size, stat.st_ctime_ns) for path, stat in stats.items()}
    room = max(_LEAST_CONTEXT, config.context + 2), max(_LEAST_SEQUENCES, config.sequences)
    key = files, config.precision, arguments, room
    if _loaded is None or _loaded.key != key:
        unload()
        longest = settings.get("max_position_embeddings")
        _loaded = _Loaded(_start(config, longest if isinstance(longest, int) else room[0], arguments), key)
    return _loaded.engine


def unload() -> None:
    """Shuts down the vLLM that the last scenario used, and frees its memory.

    Call it after changing anything that vLLM reads only while it loads a model, such as its environment
    variables. A process can hold only one vLLM, so call it also before starting one of your own.
    """
    global _loaded
    if _loaded is not None:
        engine, _loaded = _loaded.engine, None
        engine.engine_core.shutdown()
        del engine
        gc.collect()
