"""Reads a sequence's keys, values and recurrent states out of vLLM's blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ._stages import Mixer, decoder_of, kind_of, shows_stages

_NULL_BLOCK = 0  # stands in a table for a block that is not held

# A layout takes blocks as [block, head, slot, 2 × size], which is how vLLM declares them whatever they hold.
# It gives the keys and the values, each as [block, head, slot, size].
Layout = Callable[[torch.Tensor], Sequence[torch.Tensor]]


def side_by_side(blocks: torch.Tensor) -> Sequence[torch.Tensor]:
    """Each slot holds a key, and then a value."""
    return tuple(blocks.chunk(2, dim=-1))


def _halves(blocks: torch.Tensor) -> Sequence[torch.Tensor]:
    return tuple(blocks.flatten(2).chunk(2, dim=-1))


def keys_by_channel(blocks: torch.Tensor) -> Sequence[torch.Tensor]:
    """A head holds all its keys as [size, slot], and then all its values as [slot, size]."""
    (keys, values), slots = _halves(blocks), blocks.shape[2]
    return keys.unflatten(2, (-1, slots)).transpose(2, 3), values.unflatten(2, (slots, -1))


def amx_tiles(blocks: torch.Tensor) -> Sequence[torch.Tensor]:
    """A tile has the keys of 16 slots by pairs of channels, or 16 channels of values by pairs of slots."""
    (keys, values), slots = _halves(blocks), blocks.shape[2]
    keys = keys.unflatten(2, (slots // 16, -1, 16, 2)).transpose(3, 4)
    values = values.unflatten(2, (-1, slots // 2, 16, 2)).permute(0, 1, 3, 5, 2, 4)
    return keys.reshape(*blocks.shape[:3], -1), values.reshape(*blocks.shape[:3], -1)


# By back end, and on a CPU also by the instruction set of its kernels.
_LAYOUTS: dict[str, Layout] = {
    "CPU_ATTN/vec": keys_by_channel,
    "CPU_ATTN/vec16": keys_by_channel,
    "CPU_ATTN/amx": amx_tiles,
    "FLASH_ATTN": side_by_side,
    "FLASHINFER": side_by_side,
    "FLEX_ATTENTION": side_by_side,
    "TRITON_ATTN": side_by_side,
}


def _back_end(attention: Any) -> str:
    isa = getattr(attention, "isa", None)
    return str(attention.get_attn_backend().get_name()) + (f"/{isa}" if isa else "")


def _keys_and_values(attention: Any, ids: list[int], block_size: int, length: int) -> dict[str, Any]:
    """Where a sliding layer has given up its first blocks, only the rows after them."""
    while len(ids) > 1 and ids[0] == _NULL_BLOCK:
        ids, length = ids[1:], length - block_size
    cache = attention.kv_cache
    split = block_size // cache.shape[2]  # A kernel may see one of the scheduler's blocks as several.
    blocks = cache[[block * split + part for block in ids for part in range(split)]].cpu()
    keys, values = (x.transpose(1, 2).flatten(0, 1)[:length] for x in _LAYOUTS[_back_end(attention)](blocks))
    return {"k_cache": keys, "v_cache": values}


def _recurrent_states(mixer: Any, ids: list[int], block_size: int, length: int) -> dict[str, Any]:
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    block = ids[(length - 1) // block_size]
    conv, *scan = (x[block].to("cpu", copy=True) for x in mixer.kv_cache)
    states = {"conv_state": conv.T if is_conv_state_dim_first() else conv}
    # A state is declared as [head, value, key], but the CPU's delta net fills it as [head, key, value].
    is_by_key = kind_of(mixer) == Mixer.DELTA_NET and mixer.kv_cache[0].is_cpu
    for state in scan:
        heads, values, keys = state.shape
        states["recurrent_state"] = state.reshape(heads, keys, values) if is_by_key else state.transpose(1, 2)
    return states


@dataclass
class _Layer:
    number: int
    module: Any
    group: int  # Layers of one group share a table of blocks.
    block_size: int
    read: Callable[[Any, list[int], int, int], dict[str, Any]]


def _tensors_of(module: Any) -> Sequence[torch.Tensor]:
    return [module.kv_cache] if isinstance(module.kv_cache, torch.Tensor) else list(module.kv_cache)


class Caches:
    def __init__(self, vllm_config: Any, scheduler: Any, model: Any) -> None:
        self.back_ends: set[str] = set()
        self.unread: set[str] = set()  # the back ends and kinds of layer whose states are left out
        self.types: dict[str, torch.dtype] = {}  # by the key that declares each
        self._layers: list[_Layer] = []
        self._modules: list[Any] = []
        is_shown = shows_stages(vllm_config.model_config.hf_text_config.model_type)
        numbers = {id(x): n for n, layer in enumerate(decoder_of(model).layers) for x in layer.modules()}
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        for index, group in enumerate(scheduler.kv_cache_config.kv_cache_groups):
            for name in group.layer_names:
                module = vllm_config.compilation_config.static_forward_context[name]
                self._modules.append(module)
                read = self._reader(module)
                if read and is_shown:
                    size = managers[index].block_size
                    self._layers.append(_Layer(numbers[id(module)], module, index, size, read))

    def _reader(self, module: Any) -> Callable[..., dict[str, Any]] | None:
        cache = module.kv_cache
        if not isinstance(cache, torch.Tensor):
            self.types |= zip(("conv_state", "recurrent_state"), (x.dtype for x in cache), strict=False)
            if kind_of(module) in (Mixer.DELTA_NET, Mixer.MAMBA2, Mixer.SHORT_CONV) and len(cache) <= 2:
                return _recurrent_states
            self.unread.add(type(module).__name__)
            return None
        self.types["kv_cache"] = cache.dtype
        name = _back_end(module)
        self.back_ends.add(name)
        row = (module.num_kv_heads, 2 * module.head_size) if name in _LAYOUTS else None
        if cache.dim() == 4 and (cache.shape[1], cache.shape[3]) == row:
            return _keys_and_values
        self.unread.add(name)
        return None

    def read(self, block_ids: Sequence[list[int]], length: int) -> dict[str, Any]:
        """Copies of the states of a sequence of `length` tokens. `block_ids` has a table for each group."""
        return {
            f"layers.{layer.number}.{stage}": value
            for layer in self._layers
            for stage, value in layer.read(
                layer.module, block_ids[layer.group], layer.block_size, length
            ).items()
        }

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def clear(self) -> None:
        """Zeroes every block. Layers of different groups are views of the same memory."""
        tensors = [x for module in self._modules for x in _tensors_of(module)]
        for x in {(x.data_ptr(), x.dtype, x.shape): x for x in tensors}.values():
            x.zero_()
