"""What a loaded vLLM must be for the engine to read it, and the arithmetic that it then declares."""

import platform
import sys
from typing import Any

import torch

from .._engine import EngineConfig, EngineInfo
from .._errors import InputError
from .._families import BUILTIN_TYPES
from ._caches import Caches
from ._loading import WHO, release
from ._sessions import model_of
from ._stages import Mixer, decoder_of, kind_of

_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


def _unsupported_setting(engine: Any) -> str | None:
    config = engine.vllm_config
    is_f32, on_cpu = config.model_config.dtype == torch.float32, config.device_config.device_type == "cpu"
    is_here = hasattr(engine.engine_core, "engine_core")
    cache = config.cache_config
    types = {cache.cache_dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype}
    found = {
        "a vLLM in another process; set VLLM_ENABLE_V1_MULTIPROCESSING=0": not is_here,
        "tensor, pipeline or data parallelism": config.parallel_config.world_size_across_dp > 1,
        "compiled or captured graphs; pass enforce_eager=True": not config.model_config.enforce_eager,
        "async scheduling; pass async_scheduling=False": config.scheduler_config.async_scheduling,
        "speculative decoding": config.speculative_config,
        "LoRA": config.lora_config,
        "quantised weights": config.quant_config,
        "a quantised cache": not types <= {"auto", "bfloat16", "float16", "float32"},
        "recurrent states that are replayed": getattr(cache, "use_replayssm", False),
        "f32 on a GPU, where Triton's kernels may multiply in TF32": is_f32 and not on_cpu,
    }
    return next((what for what, is_so in found.items() if is_so), None)


def _cpu_limit(module: Any, dtype: torch.dtype) -> str | None:
    """vLLM would meet these only in the first pass, where they would count as a divergence."""
    if hasattr(module, "attn_backend") and hasattr(module, "head_size"):
        sizes = module.attn_backend.get_supported_head_sizes()
        if sizes and module.head_size not in sizes:
            return f"attention heads of size {', '.join(map(str, sizes))}, not {module.head_size}"
    if kind_of(module) == Mixer.DELTA_NET:
        if dtype != torch.bfloat16:
            return "the delta net only in bf16"
        if module.head_k_dim != module.head_v_dim or module.head_k_dim not in (64, 128):
            found = f"{module.head_k_dim} and {module.head_v_dim}"
            return f"a delta net whose key and value heads are both of size 64 or 128, not {found}"
    return None


def require_supported(engine: Any, config: EngineConfig) -> None:
    if what := _unsupported_setting(engine):
        raise InputError(f"{WHO} does not support {what}")
    model, settings = model_of(engine), engine.model_config
    if decoder_of(model) is None or not hasattr(model, "compute_logits"):
        raise InputError(f"{config.model}: {WHO} finds no layers or no head in {type(model).__name__}")
    if engine.vllm_config.device_config.device_type == "cpu":
        for module in decoder_of(model).modules():
            if limit := _cpu_limit(module, settings.dtype):
                raise InputError(f"{config.model}: on a CPU, vLLM takes {limit}")
    if config.context >= settings.max_model_len:
        raise InputError(
            f"the scenario needs a max_model_len of {config.context + 1}, not {settings.max_model_len}"
        )
    if config.sequences > (most := engine.vllm_config.scheduler_config.max_num_seqs):
        raise InputError(f"the scenario has {config.sequences} sequences, and vLLM has room for {most}")


def _truncated_stages(modules: list[Any]) -> list[str]:
    """Without AVX512-BF16, vLLM's x86 kernels make bf16 by dropping the low bits (cpu_types_x86.hpp).

    Mamba-2's state suffers the same. That is not declared, since its error grows with every token.
    """
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    if platform.machine() != "x86_64" or torch.cpu._is_avx512_bf16_supported():
        return []
    attention = [module for module in modules if kind_of(module) == Mixer.ATTENTION]
    methods = [getattr(getattr(x, "rotary_emb", None), "_forward_method", None) for x in attention]
    has_kernel = any(getattr(x, "__func__", None) is RotaryEmbedding.forward_cpu for x in methods)
    return ["attn"] * bool(attention) + ["q_rope", "k_rope"] * has_kernel


def declaration(engine: Any, caches: Caches) -> EngineInfo:
    settings, modules = engine.model_config, list(decoder_of(model_of(engine)).modules())
    dtype = _NAMES[settings.dtype]
    precision: dict[str, Any] = {"activations": dtype, "weights": dtype, "accumulate": "f32"}
    precision |= {key: _NAMES[each] for key, each in caches.types.items()}
    if any(kind_of(module) == Mixer.MAMBA2 for module in modules):
        precision["chunk"] = settings.get_mamba_chunk_size()
    device = next(model_of(engine).parameters()).device
    if device.type == "cpu" and dtype == "bf16" and settings.hf_text_config.model_type in BUILTIN_TYPES:
        precision["stages"] = {stage: {"rounding": "truncating"} for stage in _truncated_stages(modules)}
    # vLLM picks LongRoPE's factors once, by max_model_len.
    is_long = {module.use_long_rope for module in modules if hasattr(module, "use_long_rope")}
    if caches.unread:
        print(
            f"firstdiff: {WHO} cannot read the states of {', '.join(sorted(caches.unread))}", file=sys.stderr
        )
    return EngineInfo(
        name=", ".join([f"vLLM {release()}", *sorted(caches.back_ends)]),
        gpu=None if device.type == "cpu" else torch.get_device_module(device).get_device_name(device),
        precision=precision,
        conventions=["rope-long-factors" if each else "rope-short-factors" for each in is_long],
        adapter=True,
    )
