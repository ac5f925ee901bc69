"""mlx-lm's caches: making them, and reading them as states. A sequence has one for each layer."""

import importlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx

from .._adapter import call_engine
from ._mixers import mixer_reader


def offered(name: str, *modules: str) -> Any:
    """What this release of mlx-lm has by that name, in the first of these modules that has it; else None."""
    for module in modules or ("models.cache", "models.base"):
        try:
            source = importlib.import_module(f"mlx_lm.{module}")
        except ModuleNotFoundError as error:
            if error.name != f"mlx_lm.{module}":
                raise
        else:
            if hasattr(source, name):
                return getattr(source, name)
    return None


def make_caches(model: Any) -> list[Any]:
    if make := offered("make_prompt_cache"):
        return list(call_engine(make, model))
    if hasattr(model, "make_cache"):
        return list(call_engine(model.make_cache))
    heads = model.n_kv_heads if isinstance(model.n_kv_heads, list) else [model.n_kv_heads] * len(model.layers)
    return [offered("KVCache")(model.head_dim, count) for count in heads]


def leaves(caches: Any) -> Iterator[Any]:
    """The caches, with each CacheList replaced by those that it holds."""
    for cache in caches:
        yield from leaves(cache.caches) if hasattr(cache, "caches") else [cache]


def mixers_with_caches(layers: list[Any], caches: list[Any]) -> Iterator[tuple[int, list[Any], Any]]:
    """A layer's number, its mixers and its cache. The last layers have none if they borrow another's."""
    mixers = ([module for module in layer.values() if mixer_reader(module)] for layer in layers)
    users = [(index, found) for index, found in enumerate(mixers) if found]
    for (index, found), cache in zip(users, caches, strict=False):
        yield index, found, cache


def _rows(cache: Any, stored: Any) -> Any:
    """The filled part of a buffer, as [position, head, size]. A ring stays in the order that it has."""
    filled = max(cache.offset - getattr(cache, "start_position", 0), 0)
    if not isinstance(stored, mx.array):
        stored = mx.dequantize(*stored, group_size=cache.group_size, bits=cache.bits)
    return stored[0, :, :filled].swapaxes(0, 1)


def _states_in(cache: Any, is_latent: bool) -> dict[str, Any]:
    if hasattr(cache, "keys"):
        stages = ("latent_cache", "rope_cache") if is_latent else ("k_cache", "v_cache")
        pairs = zip(stages, (cache.keys, cache.values), strict=True)
        return {stage: _rows(cache, stored) for stage, stored in pairs if stored is not None}
    arrays = list(cache.cache)  # the windows of the convolutions, and then any state of a scan
    if any(array is None for array in arrays):
        return {}
    states = {"conv_state": mx.concatenate(arrays[:-1] or arrays, -1)[0]}
    if len(arrays) > 1:
        state = arrays[-1][0]  # [head, value, key], or Mamba-1's [channel, key]
        states["recurrent_state"] = state.swapaxes(1, 2) if state.ndim == 3 else state[..., None]
    return states


def states_of(layers: list[Any], caches: list[Any]) -> dict[str, Any]:
    return {
        f"layers.{index}.{stage}": state
        for index, mixers, cache in mixers_with_caches(layers, caches)
        for leaf in leaves([cache])
        for stage, state in _states_in(leaf, any("embed_q" in mixer for mixer in mixers)).items()
    }


def can_save() -> bool:
    return offered("save_prompt_cache") is not None


def as_file(caches: list[Any]) -> bytes:
    """What mlx-lm writes to keep a prompt's caches."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "cache.safetensors")
        call_engine(offered("save_prompt_cache"), str(file), caches)
        return file.read_bytes()


def from_file(content: bytes) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "cache.safetensors")
        file.write_bytes(content)
        caches = list(call_engine(offered("load_prompt_cache"), str(file)))
        call_engine(mx.eval, [vars(cache) for cache in leaves(caches)])  # MLX reads a file only when it must.
        return caches


def can_trim(caches: list[Any], context: int) -> bool:
    """A recurrent or conv state cannot be trimmed, and nor can a rotating cache once it is full."""
    return offered("trim_prompt_cache") is not None and all(
        cache.is_trimmable() and context < getattr(cache, "max_size", context + 1) for cache in leaves(caches)
    )
