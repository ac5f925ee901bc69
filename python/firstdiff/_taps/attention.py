"""The stages within attention, plain or latent."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from .parts import child, pairs_together
from .watch import ANY, Followed, Observe, Watch, observed, replaced

# The first has [1, head, token, size], and the second [1, token, head, size].
ROPE_FUNCTIONS = ("apply_rotary_pos_emb", "apply_rotary_emb")


class _ObservedTable:
    """Stands in for transformers' table of attention functions."""

    def __init__(self, table: Any, before: Observe | None, after: Observe | None) -> None:
        self._table, self._observers = table, (before, after)

    def get_interface(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return observed(self._table.get_interface(*args, **kwargs), *self._observers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return observed(self._table[name], *self._observers)


def _on_attending(
    watch: Watch, module: Any, before: Observe | None = None, after: Observe | None = None
) -> None:
    """`before` takes the queries, the keys and the values, each as [1, head, position, size]."""
    wrap = functools.partial(_ObservedTable, before=before, after=after)
    watch.during(module, lambda: replaced(watch.source, "ALL_ATTENTION_FUNCTIONS", wrap))


def _tap_projections(watch: Watch, module: Any) -> None:
    def split(qkv: Any, *_: Any) -> None:
        width = module.num_key_value_heads * module.head_dim
        parts = qkv.split([qkv.shape[-1] - 2 * width, width, width], -1)
        for stage, part in zip(("q_proj", "k_proj", "v_proj"), parts, strict=True):
            watch.send(stage, part)

    def send_values(values: Any) -> None:
        watch.send_once("v_proj", values.transpose(1, 2))

    watch.after(child(module, "qkv_proj"), split)
    watch.output(child(module, "q_proj"), "q_proj")
    # A multiplier is part of its projection's stage, so that is caught where it is used.
    if hasattr(module, "key_multiplier"):
        watch.call(
            module, watch.source, ROPE_FUNCTIONS[0], lambda _q, k, *_: watch.send("k_proj", k.transpose(1, 2))
        )
    else:
        watch.output(child(module, "k_proj"), "k_proj")
    if hasattr(module, "v_scale"):
        watch.call(module, transformers.Cache, "update", lambda _k, v, *_: send_values(v))
        _on_attending(watch, module, lambda _q, _k, v, *_: send_values(v))
    else:
        watch.output(child(module, "v_proj"), "v_proj")


def _tap_norms_and_rope(watch: Watch, module: Any) -> None:
    """Where one norm or one function takes the queries and the keys in turn, its input tells which."""
    made = {letter: Followed() for letter in "qkv"}

    def send(letters: str, step: str, x: Any, heads_first: bool) -> None:
        for letter in letters:
            made[letter].tensors.append(x)
            watch.send(f"{letter}_{step}", x.transpose(1, 2) if heads_first else x)

    def source_of(x: Any) -> str:
        return "".join(letter for letter in "qk" if x in made[letter])

    def normed(letter: str | None, result: Any, x: Any, *_: Any) -> None:
        # Some models put heads before tokens first. If there are as many of each, the strides show it.
        heads_first = x.dim() == 4 and (x.shape[1] != watch.tokens or x.stride(1) < x.stride(2))
        send(letter or source_of(x), "norm", result, heads_first)

    def rotated(heads_first: bool, result: Any, x: Any, *_: Any) -> None:
        if isinstance(result, torch.Tensor):  # Gemma 4's, which has the tokens first
            send(source_of(x), "rope", result, False)
        else:
            send("q", "rope", result[0], heads_first)
            send("k", "rope", result[1], heads_first)

    for letter in made:
        watch.after(child(module, f"{letter}_norm", f"{letter}_layernorm"), functools.partial(normed, letter))
    watch.after(child(module, "qk_norm"), functools.partial(normed, None))
    for name in ROPE_FUNCTIONS:
        if hasattr(watch.source, name):
            watch.call(
                module, watch.source, name, after=functools.partial(rotated, name == ROPE_FUNCTIONS[0])
            )


def tap_attention(watch: Watch, module: Any) -> None:
    _tap_projections(watch, module)
    _tap_norms_and_rope(watch, module)
    out, gate = child(module, "o_proj", "out_proj"), child(module, "gate_proj", "g_proj")
    queries = out.in_features // getattr(module, "v_head_dim", module.head_dim) * module.head_dim
    if gate or (hasattr(module, "q_proj") and module.q_proj.out_features == 2 * queries):
        watch.output(gate, "gate_proj")
        _on_attending(watch, module, after=watch.sender("attn"))
        watch.input(out, "attn_gated")
    else:
        watch.input(out, "attn")


def tap_latent_attention(watch: Watch, module: Any) -> None:
    """transformers expands the whole cache in each pass, so the pass's own keys and values are the last."""
    own, rotary = module.qk_nope_head_dim, module.qk_rope_head_dim
    queries = Followed()  # their rotary channels
    order: Any = None  # of those, if the rotation has moved them

    def send_rotated(stage: str, x: Any) -> None:
        def arrange(y: Any) -> Any:
            return torch.cat([y[..., :-rotary], y[..., -rotary:][..., order]], -1)

        watch.send(stage, x.transpose(1, 2)[:, -watch.tokens :], arrange=None if order is None else arrange)

    def rotated(moved: bool, result: Any, *_: Any) -> None:
        nonlocal order
        order = pairs_together(rotary) if moved else None
        queries.tensors.append(result[0])
        send_rotated("rope_key", result[1])

    def expanded(result: Any, *_: Any) -> None:
        heads = result.view(len(result), -1, module.num_heads, own + module.v_head_dim)[:, -watch.tokens :]
        watch.send("k_proj", heads[..., :own])
        watch.send("v_proj", heads[..., own:])

    watch.outputs(module, q_a_proj="q_a_proj", q_a_layernorm="q_a_norm", q_proj="q_proj", q_b_proj="q_proj")
    watch.outputs(module, kv_a_proj_with_mqa="kv_a_proj", kv_a_layernorm="kv_a_norm")
    if hasattr(watch.source, ROPE_FUNCTIONS[0]):
        for name, moved in ((ROPE_FUNCTIONS[0], False), ("apply_rotary_pos_emb_interleave", True)):
            watch.call(module, watch.source, name, after=functools.partial(rotated, moved))
        # The queries may be scaled by their position before they attend, which is no part of this stage.
        watch.operation(module, "cat", ANY, queries, after=functools.partial(send_rotated, "q_rope"))
    else:
        watch.after(module.kv_a_proj_with_mqa, lambda x, *_: watch.send("rope_key", x[..., -rotary:]))
    watch.after(module.kv_b_proj, expanded)
    _on_attending(watch, module, lambda _q, k, *_: send_rotated("k_rope", k))
    watch.input(module.o_proj, "attn")
