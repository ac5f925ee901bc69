"""Where each stage is found in transformers' llama, qwen2, qwen3 and qwen3_5."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ._engine import Tap
from .torch import tap_modules

_ENDS = {"model.embed_tokens": "embed", "model.norm": "final_norm", "lm_head": "logits"}

# By the name within a layer. No layer has all of these.
_MODULES = {
    "input_layernorm:input": "input",
    "input_layernorm": "mixer_norm",
    "self_attn.q_proj": "q_proj",
    "self_attn.k_proj": "k_proj",
    "self_attn.v_proj": "v_proj",
    "self_attn.q_norm": "q_norm",
    "self_attn.k_norm": "k_norm",
    "self_attn": "mixer_out",
    "linear_attn.in_proj_qkv": "qkv_proj",
    "linear_attn.in_proj_z": "z_proj",
    "linear_attn.in_proj_b": "b_proj",
    "linear_attn.in_proj_a": "a_proj",
    "linear_attn.norm:input": "scan",
    "linear_attn.norm": "scan_gated",
    "linear_attn": "mixer_out",
    "post_attention_layernorm:input": "mixer_residual",
    "post_attention_layernorm": "mlp_norm",
    "mlp.gate_proj": "mlp_gate",
    "mlp.up_proj": "mlp_up",
    "mlp.down_proj:input": "mlp_act",
    "mlp": "mlp_out",
}


def _module_stages(model: Any, gated: bool) -> dict[str, str]:
    present = {name for layer in model.model.layers for name, _ in layer.named_modules()}
    within = {**_MODULES, "self_attn.o_proj:input": "attn_gated" if gated else "attn"}
    stages = {
        f"model.layers.*.{key}": f"layers.*.{stage}"
        for key, stage in within.items()
        if key.removesuffix(":input") in present
    }
    return {**_ENDS, **stages, "model.layers.*": "layers.*.output"}


def _observed(function: Callable[..., Any], observe: Callable[[Any], None]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        observe(result)
        return result

    return call


class _ObservedAttention:
    """Stands in for transformers' table of attention functions."""

    def __init__(self, table: Any, observe: Callable[[Any], None]) -> None:
        self._table, self._observe = table, observe

    def get_interface(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return _observed(self._table.get_interface(*args, **kwargs), self._observe)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return _observed(self._table[name], self._observe)


class _FunctionTaps:
    """RoPE, attention and the convolution are free functions, which hooks miss."""

    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._layer = self._tokens = 0

    def enter(self, layer: int) -> Callable[[object, tuple[Any, ...]], None]:
        def hook(_module: object, args: tuple[Any, ...]) -> None:
            self._layer, self._tokens = layer, args[0].shape[1]

        return hook

    def rope(self, rotated: Any) -> None:  # [1, head, token, size] each
        self._tap(f"layers.{self._layer}.q_rope", rotated[0].transpose(1, 2))
        self._tap(f"layers.{self._layer}.k_rope", rotated[1].transpose(1, 2))

    def attention(self, result: Any) -> None:
        self._tap(f"layers.{self._layer}.attn", result[0])

    def conv(self, output: Any) -> None:  # [1, channel, cached columns and then tokens]
        self._tap(f"layers.{self._layer}.conv", output[0, :, -self._tokens :].T)


@contextlib.contextmanager
def tap_activations(model: Any, family: str, tap: Tap) -> Iterator[None]:
    """Wraps whatever is in place on entry, a user's patches included, and puts it back on exit."""
    source = sys.modules[f"transformers.models.{family}.modeling_{family}"]
    gated = family == "qwen3_5"
    taps = _FunctionTaps(tap)
    patches: dict[str, Any] = {"apply_rotary_pos_emb": _observed(source.apply_rotary_pos_emb, taps.rope)}
    if gated:
        patches["ALL_ATTENTION_FUNCTIONS"] = _ObservedAttention(
            source.ALL_ATTENTION_FUNCTIONS, taps.attention
        )
        for name in ("causal_conv1d_fn", "causal_conv1d_update"):
            patches[name] = _observed(getattr(source, name), taps.conv)

    with contextlib.ExitStack() as undo:
        undo.enter_context(tap_modules(model, _module_stages(model, gated), tap))
        for index, layer in enumerate(model.model.layers):
            undo.callback(layer.input_layernorm.register_forward_pre_hook(taps.enter(index)).remove)
        for name, patch in patches.items():
            undo.callback(setattr, source, name, getattr(source, name))
            setattr(source, name, patch)
        yield


def tap_states(cache: Any, tap: Tap) -> None:
    for index, layer in enumerate(cache.layers):
        if hasattr(layer, "conv_states"):
            if layer.conv_states[0] is not None:  # [1, channel, K]; the oldest column is never read again
                tap(f"layers.{index}.conv_state", layer.conv_states[0][0, :, 1:].T)
            if layer.recurrent_states[0] is not None:
                tap(f"layers.{index}.recurrent_state", layer.recurrent_states[0][0])
        elif layer.get_seq_length() > 0:  # [1, head, position, size]
            tap(f"layers.{index}.k_cache", layer.keys[0].transpose(0, 1))
            tap(f"layers.{index}.v_cache", layer.values[0].transpose(0, 1))
