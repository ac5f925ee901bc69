"""Where each stage is found in transformers' models."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from ._engine import Tap
from .torch import tap_modules

# No model has all of these.
_ENDS = {
    "model.layers.0:input": "embed",  # after Granite's multiplier
    "model.norm": "final_norm",
    "model.embedding_norm": "final_norm",
}

# By the name within a layer. No layer has all of these.
_MODULES = {
    "input_layernorm:input": "input",
    "input_layernorm": "mixer_norm",
    "operator_norm:input": "input",
    "operator_norm": "mixer_norm",
    "self_attn.q_proj": "q_proj",
    "self_attn.k_proj": "k_proj",
    "self_attn.v_proj": "v_proj",
    "self_attn.q_norm": "q_norm",
    "self_attn.k_norm": "k_norm",
    "self_attn.q_layernorm": "q_norm",
    "self_attn.k_layernorm": "k_norm",
    "self_attn.out_proj:input": "attn",
    "self_attn": "mixer_out",
    "linear_attn.in_proj_qkv": "qkv_proj",
    "linear_attn.in_proj_z": "z_proj",
    "linear_attn.in_proj_b": "b_proj",
    "linear_attn.in_proj_a": "a_proj",
    "linear_attn.norm:input": "scan",
    "linear_attn.norm": "scan_gated",
    "linear_attn": "mixer_out",
    "mamba.norm:input": "scan",
    "mamba.out_proj:input": "scan_gated",
    "mamba": "mixer_out",
    "conv.in_proj": "in_proj",
    "conv.out_proj:input": "conv_gated",
    "conv": "mixer_out",
    "post_attention_layernorm:input": "mixer_residual",
    "post_attention_layernorm": "mlp_norm",
    "ffn_norm:input": "mixer_residual",
    "ffn_norm": "mlp_norm",
    "mlp.gate_proj": "mlp_gate",
    "mlp.up_proj": "mlp_up",
    "mlp.down_proj:input": "mlp_act",
    "mlp.gate": "router",
    "mlp.experts": "experts_out",
    "mlp.shared_expert.gate_proj": "mlp_gate",
    "mlp.shared_expert.up_proj": "mlp_up",
    "mlp.shared_expert.down_proj:input": "mlp_act",
    "mlp.shared_expert": "shared_out",
    "mlp": "mlp_out",
    "shared_mlp.output_linear:input": "mlp_act",
    "shared_mlp": "mlp_out",
    "feed_forward.w1": "mlp_gate",
    "feed_forward.w3": "mlp_up",
    "feed_forward.w2:input": "mlp_act",
    "feed_forward": "mlp_out",
}


def _module_stages(model: Any, gated: bool) -> dict[str, str]:
    def among(names: set[str], stages: dict[str, str]) -> dict[str, str]:
        return {key: stage for key, stage in stages.items() if key.removesuffix(":input") in names}

    within = among(
        {name for layer in model.model.layers for name, _ in layer.named_modules()},
        {**_MODULES, "self_attn.o_proj:input": "attn_gated" if gated else "attn"},
    )
    return {
        **among({name for name, _ in model.named_modules()}, _ENDS),
        **{f"model.layers.*.{key}": f"layers.*.{stage}" for key, stage in within.items()},
        "model.layers.*": "layers.*.output",
    }


def call_engine(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Makes a call whose failure is transformers' own. Its frame in a traceback says so."""
    return function(*args, **kwargs)


def _observed(function: Callable[..., Any], observe: Callable[[Any], None]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = call_engine(function, *args, **kwargs)
        observe(result)
        return result

    return call


def _input_observed(function: Callable[..., Any], observe: Callable[[Any], None]) -> Callable[..., Any]:
    """The input is the first tensor among the arguments."""

    def call(*args: Any, **kwargs: Any) -> Any:
        observe(next(x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)))
        return call_engine(function, *args, **kwargs)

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


class _LayerTaps:
    """The stages that are not one module's whole input or output, in the layer that is running."""

    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._index = self._tokens = 0

    def enter(self, index: int, _layer: object, args: tuple[Any, ...]) -> None:
        self._index, self._tokens = index, args[0].shape[1]

    def _send(self, **tensors: Any) -> None:
        for stage, tensor in tensors.items():
            self._tap(f"layers.{self._index}.{stage}", tensor)

    def rope(self, rotated: Any) -> None:  # [1, head, token, size] each
        self._send(q_rope=rotated[0].transpose(1, 2), k_rope=rotated[1].transpose(1, 2))

    def attention(self, result: Any) -> None:
        self._send(attn=result[0])

    def conv_in(self, columns: Any) -> None:  # [1, channel, token]
        self._send(conv_in=columns[0].T)

    def conv(self, output: Any) -> None:  # [1, channel, cached columns and then tokens]
        self._send(conv=output[0, :, -self._tokens :].T)

    def mamba_in(self, mamba: Any, _module: object, _args: object, output: Any) -> None:
        z, conv_in, dt = output.split([mamba.intermediate_size, mamba.conv_dim, mamba.num_heads], -1)
        self._send(z_proj=z, conv_in=conv_in, dt_proj=dt)

    def gate_and_up(self, _module: object, _args: object, output: Any) -> None:
        gate, up = output.chunk(2, -1)
        self._send(mlp_gate=gate, mlp_up=up)

    def routing(self, experts: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """From what the experts are given, not from what the router returned."""
        given = dict(zip(("hidden_states", "top_k_index", "top_k_weights"), args, strict=False), **kwargs)
        chosen, weights = given["top_k_index"], given["top_k_weights"]  # [token, chosen] each
        dense = weights.new_zeros(len(weights), experts.num_experts)
        self._send(expert_weights=dense.scatter_add(1, chosen, weights))

    def hook(self, index: int, layer: Any) -> Iterator[Any]:
        """Yields the handle of each hook that it adds."""
        yield layer.register_forward_pre_hook(functools.partial(self.enter, index))
        modules = dict(layer.named_modules())
        if mamba := modules.get("mamba"):
            yield mamba.in_proj.register_forward_hook(functools.partial(self.mamba_in, mamba))
        if fused := modules.get("shared_mlp.input_linear"):
            yield fused.register_forward_hook(self.gate_and_up)
        if experts := modules.get("mlp.experts"):
            yield experts.register_forward_pre_hook(self.routing, with_kwargs=True)


@contextlib.contextmanager
def tap_logits(model: Any, tap: Tap) -> Iterator[None]:
    """The model's result rather than its head's, which Granite goes on to scale."""
    with model.register_forward_hook(lambda _model, _args, output: tap("logits", output[0])):
        yield


@contextlib.contextmanager
def tap_activations(model: Any, family: str, tap: Tap) -> Iterator[None]:
    """Wraps whatever is in place on entry, a user's patches included, and puts it back on exit."""
    source = sys.modules[f"transformers.models.{family}.modeling_{family}"]
    gated = family.startswith("qwen3_5")
    taps = _LayerTaps(tap)

    with contextlib.ExitStack() as undo:

        def wrap(owner: Any, name: str, wrapper: Callable[..., Any], observe: Callable[[Any], None]) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, wrapper(getattr(owner, name), observe))

        undo.enter_context(tap_modules(model, _module_stages(model, gated), tap))
        undo.enter_context(tap_logits(model, tap))
        for index, layer in enumerate(model.model.layers):
            for handle in taps.hook(index, layer):
                undo.enter_context(handle)

        # RoPE, attention and the convolution are free functions, which hooks miss.
        wrap(source, "apply_rotary_pos_emb", _observed, taps.rope)
        if gated:
            wrap(source, "ALL_ATTENTION_FUNCTIONS", _ObservedAttention, taps.attention)
        for name in ("causal_conv1d_fn", "causal_conv1d_update"):
            if hasattr(source, name):
                wrap(source, name, _observed, taps.conv)
        if family == "lfm2":  # b * u goes to one of these: in decode, and in prefill
            wrap(source, "causal_conv1d_update", _input_observed, taps.conv_in)
            wrap(transformers.Cache, "update_conv_state", _input_observed, taps.conv_in)
        yield


def tap_states(cache: Any, family: str, tap: Tap) -> None:
    for index, layer in enumerate(cache.layers):
        if hasattr(layer, "conv_states"):
            if layer.conv_states[0] is not None:  # [1, channel, K]; the oldest column is never read again
                tap(f"layers.{index}.conv_state", layer.conv_states[0][0, :, 1:].T)
            if layer.recurrent_states[0] is not None:
                state = layer.recurrent_states[0][0]  # Mamba's is [head, value, key]
                tap(f"layers.{index}.recurrent_state", state.mT if family == "granitemoehybrid" else state)
        elif layer.get_seq_length() > 0:  # [1, head, position, size]
            tap(f"layers.{index}.k_cache", layer.keys[0].transpose(0, 1))
            tap(f"layers.{index}.v_cache", layer.values[0].transpose(0, 1))
