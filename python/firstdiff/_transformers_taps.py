"""Where each stage is found in transformers' models.

No family is known by name. A part of a layer, such as attention or an MLP, is known by the modules in it.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers

from ._engine import Tap
from .torch import tap_modules


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A kind of child of a layer."""

    sublayer: str  # "mixer" or "mlp"
    marks: tuple[str, ...]  # a module is of this kind if it has an attribute with one of these names
    stages: Mapping[str, str]  # by the name within the part, as `tap_modules` takes it; none has them all


_MLP_STAGES = {
    "gate_proj": "mlp_gate",
    "up_proj": "mlp_up",
    "down_proj:input": "mlp_act",
    "w1": "mlp_gate",
    "w3": "mlp_up",
    "w2:input": "mlp_act",
    "output_linear:input": "mlp_act",
}
_SHARED = ("shared_expert", "shared_experts")

ATTENTION = Part(
    "mixer",
    ("q_proj",),
    {
        "q_proj": "q_proj",
        "k_proj": "k_proj",
        "v_proj": "v_proj",
        "o_proj:input": "attn",
        "out_proj:input": "attn",
    },
)
DELTA_NET = Part(
    "mixer",
    ("in_proj_qkv",),
    {
        "in_proj_qkv": "qkv_proj",
        "in_proj_z": "z_proj",
        "in_proj_b": "b_proj",
        "in_proj_a": "a_proj",
        "norm:input": "scan",
        "norm": "scan_gated",
    },
)
MAMBA = Part("mixer", ("n_groups",), {"norm:input": "scan", "out_proj:input": "scan_gated"})
SHORT_CONV = Part("mixer", ("conv",), {"in_proj": "in_proj", "out_proj:input": "conv_gated"})
EXPERTS = Part(
    "mlp",
    ("experts",),
    {
        "gate": "router",
        "experts": "experts_out",
        **dict.fromkeys(_SHARED, "shared_out"),
        **{f"{shared}.{key}": stage for shared in _SHARED for key, stage in _MLP_STAGES.items()},
    },
)
MLP = Part("mlp", ("down_proj", "w2", "output_linear"), _MLP_STAGES)

# These have no row for each token until their axes are put in order, so `tap_modules` cannot send them.
_HEAD_NORMS = {"q_norm": "q_norm", "k_norm": "k_norm", "q_layernorm": "q_norm", "k_layernorm": "k_norm"}
_FINAL_NORMS = {"norm": "final_norm", "norm_f": "final_norm", "embedding_norm": "final_norm"}


def parts_of(layer: Any) -> Iterator[tuple[Part, str, Any]]:
    """Yields the kind, the name and the module of each child that is of a known kind."""
    for name, child in layer.named_children():
        for part in (ATTENTION, DELTA_NET, MAMBA, SHORT_CONV, EXPERTS, MLP):
            if any(hasattr(child, mark) for mark in part.marks):
                yield part, name, child
                break


def all_parts(model: Any) -> dict[Part, Any]:
    """A module of each kind that the model has."""
    return {part: module for layer in model.get_decoder().layers for part, _, module in parts_of(layer)}


def rope_frequencies(model: Any) -> list[Any]:
    return [buffer for name, buffer in model.get_decoder().named_buffers() if name.endswith("inv_freq")]


def _is_gated(attention: Any) -> bool:
    """Whether q_proj gives a gate beside each query."""
    return hasattr(attention, "o_proj") and attention.q_proj.out_features == 2 * attention.o_proj.in_features


def _present(root: Any, stages: Mapping[str, str]) -> dict[str, str]:
    names = {name for name, _ in root.named_modules()}
    return {key: stage for key, stage in stages.items() if key.removesuffix(":input") in names}


def _norm_stages(layer: Any, sublayers: list[str]) -> dict[str, str]:
    if len(sublayers) == 1 and hasattr(layer, "norm"):
        return {"norm": f"{sublayers[0]}_norm"}
    stages = {"input_layernorm": "mixer_norm", "operator_norm": "mixer_norm"}
    before_mlp = ["ffn_norm", "pre_feedforward_layernorm"]
    # post_attention_layernorm is the norm before the MLP, except in a layer with a norm after each sublayer.
    if hasattr(layer, "post_feedforward_layernorm"):
        stages |= {
            "post_attention_layernorm": "mixer_post_norm",
            "post_feedforward_layernorm": "mlp_post_norm",
        }
    else:
        before_mlp.append("post_attention_layernorm")
    for name in before_mlp:
        stages |= {f"{name}:input": "mixer_residual", name: "mlp_norm"}
    return stages


def _layer_stages(layer: Any) -> dict[str, str]:
    parts = list(parts_of(layer))
    stages = _norm_stages(layer, [part.sublayer for part, _, _ in parts])
    for part, name, module in parts:
        stages[name] = f"{part.sublayer}_out"
        stages |= {f"{name}.{key}": stage for key, stage in part.stages.items()}
        if part is ATTENTION and _is_gated(module):
            stages[f"{name}.o_proj:input"] = "attn_gated"
    return _present(layer, stages)


def _module_stages(decoder: Any) -> dict[str, str]:
    stages = {
        "layers.0:input": "embed",  # after any multiplier
        "layers.*:input": "layers.*.input",
        "layers.*": "layers.*.output",
        **_present(decoder, _FINAL_NORMS),
    }
    for i, layer in enumerate(decoder.layers):
        stages |= {f"layers.{i}.{key}": f"layers.{i}.{stage}" for key, stage in _layer_stages(layer).items()}
    return stages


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


class _ObservedSum(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Within its block, observes the first sum that has `term` in it."""

    def __init__(self, term: Any, observe: Callable[[Any], None]) -> None:
        super().__init__()
        self._term, self._observe, self._seen = term, observe, False

    def __torch_function__(
        self, function: Callable[..., Any], _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = call_engine(function, *args, **(kwargs or {}))
        if (
            not self._seen
            and function in (torch.add, torch.Tensor.add)
            and any(x is self._term for x in args)
        ):
            self._seen = True
            self._observe(result)
        return result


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

    def head_norm(self, stage: str, _norm: object, args: tuple[Any, ...], output: Any) -> None:
        """Some models put heads before tokens first. If there are as many of each, the strides show it."""
        x = args[0]
        heads_first = x.dim() == 4 and (x.shape[1] != self._tokens or x.stride(1) < x.stride(2))
        self._send(**{stage: output.transpose(1, 2) if heads_first else output})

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

    def router_scores(self, scores: Any) -> None:
        self._send(router_scores=scores)

    def _hook_selection_bias(self, router: Any) -> Iterator[Any]:
        """The scores that choose experts never leave the router, so they are caught as they are made."""
        running = contextlib.ExitStack()

        def begin(*_: object) -> None:
            running.enter_context(_ObservedSum(router.e_score_correction_bias, self.router_scores))

        yield running
        yield router.register_forward_pre_hook(begin)
        yield router.register_forward_hook(lambda *_: running.close(), prepend=True)

    def hook(self, index: int, layer: Any) -> Iterator[Any]:
        """Yields a context manager that undoes each hook that it adds."""
        yield layer.register_forward_pre_hook(functools.partial(self.enter, index))
        for part, _, module in parts_of(layer):
            if part is ATTENTION:
                for name, stage in _present(module, _HEAD_NORMS).items():
                    yield getattr(module, name).register_forward_hook(
                        functools.partial(self.head_norm, stage)
                    )
            elif part is MAMBA:
                yield module.in_proj.register_forward_hook(functools.partial(self.mamba_in, module))
            elif part is MLP and hasattr(module, "input_linear"):
                yield module.input_linear.register_forward_hook(self.gate_and_up)
            elif part is EXPERTS:
                yield module.experts.register_forward_pre_hook(self.routing, with_kwargs=True)
                if hasattr(module.gate, "e_score_correction_bias"):
                    yield from self._hook_selection_bias(module.gate)


@contextlib.contextmanager
def tap_logits(model: Any, tap: Tap) -> Iterator[None]:
    """The model's result rather than its head's, which Granite goes on to scale."""
    with model.register_forward_hook(lambda _model, _args, output: tap("logits", output[0])):
        yield


@contextlib.contextmanager
def tap_activations(model: Any, tap: Tap) -> Iterator[None]:
    """Wraps whatever is in place on entry, a user's patches included, and puts it back on exit."""
    decoder, parts = model.get_decoder(), all_parts(model)
    homes = (kind.__module__ for kind in type(decoder).__mro__)  # a user's subclass lives elsewhere
    source = sys.modules[next(home for home in homes if home.startswith("transformers.models."))]
    taps = _LayerTaps(tap)

    with contextlib.ExitStack() as undo:

        def wrap(owner: Any, name: str, wrapper: Callable[..., Any], observe: Callable[[Any], None]) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, wrapper(getattr(owner, name), observe))

        undo.enter_context(tap_modules(decoder, _module_stages(decoder), tap))
        undo.enter_context(tap_logits(model, tap))
        for index, layer in enumerate(decoder.layers):
            for handle in taps.hook(index, layer):
                undo.enter_context(handle)

        # RoPE, attention and the convolution are free functions, which hooks miss.
        if rope_frequencies(model):
            wrap(source, "apply_rotary_pos_emb", _observed, taps.rope)
        if ATTENTION in parts and _is_gated(parts[ATTENTION]):
            wrap(source, "ALL_ATTENTION_FUNCTIONS", _ObservedAttention, taps.attention)
        for name in ("causal_conv1d_fn", "causal_conv1d_update"):
            if hasattr(source, name):
                wrap(source, name, _observed, taps.conv)
        if SHORT_CONV in parts:  # b * u goes to one of these: in decode, and in prefill
            wrap(source, "causal_conv1d_update", _input_observed, taps.conv_in)
            wrap(transformers.Cache, "update_conv_state", _input_observed, taps.conv_in)
        yield
