"""The stages within each kind of mixer, read from its calls.

Every tensor has the batch and the tokens as its first two axes. None stands for a stage that is not there.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ._calls import Call

Stages = dict[str, Any]

_SWAPS = ("transpose()", "swapaxes()")  # of the heads and the tokens


def output_of(call: Call | None) -> Any:
    return call and call.output


def input_of(call: Call | None) -> Any:
    return call and call.input


def outputs(call: Call, **modules: str) -> Stages:
    """Each stage is the result of the first inner call that has one of its names."""
    return {stage: output_of(call.first(*names.split())) for stage, names in modules.items()}


def _joined(parts: list[Any]) -> Any:
    return mx.concatenate(parts, -1) if parts and all(part is not None for part in parts) else None


def _steps_before(mixer: Call, call: Call) -> list[str]:
    """The names of the calls that its first argument has been through, the latest first."""
    maker = mixer.maker(call)
    return [maker.name, *_steps_before(mixer, maker)] if maker else []


def _projections(mixer: Call) -> Stages:
    stages = outputs(mixer, q_proj="q_proj", k_proj="k_proj", v_proj="v_proj")
    if joined := mixer.first("qkv_proj"):
        queries, keys = (mixer.module.head_dim * n for n in (mixer.module.n_heads, mixer.module.n_kv_heads))
        stages = dict(zip(stages, mx.split(joined.output, [queries, queries + keys], -1), strict=True))
    for product in mixer.all("mul()"):  # A multiplier is part of its projection's stage.
        if product.takes(getattr(mixer.module, "value_scale", None)):
            stages["v_proj"] = product.output.swapaxes(1, 2)
    return stages


def _norms_and_rope(mixer: Call) -> Stages:
    stages: Stages = {}
    for letter in "qkv":
        if norm := mixer.first(f"{letter}_norm", f"{letter}_layernorm"):
            is_swapped = any(step in _SWAPS for step in _steps_before(mixer, norm))
            stages[f"{letter}_norm"] = norm.output.swapaxes(1, 2) if is_swapped else norm.output
    for letter, norm in zip("qk", mixer.all("rms_norm()"), strict=False):  # Llama 4's have no weights.
        stages[f"{letter}_norm"] = norm.output.swapaxes(1, 2)
    for usual, rope in zip("qk", mixer.all("rope"), strict=False):
        if rope.made.original is not rope.given[0].original:  # SmolLM3 has a module that does nothing.
            letters = (step[0] for step in _steps_before(mixer, rope) if step.startswith(("q_", "k_")))
            stages[f"{next(letters, usual)}_rope"] = rope.output.swapaxes(1, 2)
    return stages


def _attention(mixer: Call) -> Stages:
    stages = _projections(mixer) | _norms_and_rope(mixer) | outputs(mixer, gate_proj="gate_proj g_proj")
    result = input_of(mixer.first("o_proj", "out_proj"))
    if not mixer.first("gate_proj", "g_proj", "sigmoid()"):
        return stages | {"attn": result}
    attend = mixer.first("scaled_dot_product_attention()")
    return stages | {"attn": attend and attend.output.swapaxes(1, 2), "attn_gated": result}


def _latent_attention(mixer: Call) -> Stages:
    stages = outputs(mixer, q_a_proj="q_a_proj", q_a_norm="q_a_layernorm", q_proj="q_proj q_b_proj")
    stages |= outputs(mixer, kv_a_proj="kv_a_proj_with_mqa", kv_a_norm="kv_a_layernorm")
    batch, tokens = mixer.input.shape[:2]
    if ropes := mixer.all("rope"):
        queries, stages["rope_key"] = (rope.output.swapaxes(1, 2) for rope in ropes)
        heads = stages["q_proj"].reshape(batch, tokens, queries.shape[2], -1)
        stages["q_rope"] = _joined([heads[..., : -queries.shape[3]], queries])
    else:
        stages["rope_key"] = stages["kv_a_proj"][..., stages["kv_a_norm"].shape[-1] :]
    # In prefill the whole cache is expanded, and the pass's own rows are the last. In decode nothing is.
    keys, values = mixer.first("embed_q"), mixer.first("unembed_out")
    if keys and values and keys.named.get("transpose") is False:
        stages["k_proj"], stages["v_proj"] = (x.output.swapaxes(1, 2)[:, -tokens:] for x in (keys, values))
    return stages | {"attn": input_of(mixer.first("o_proj"))}


def _convolved(mixer: Call) -> tuple[Any, Any]:
    """What went into the convolutions, without the columns from their state, and what came out of SiLU."""
    found = [(mixer, call) for call in mixer.all("conv1d", "q_conv1d", "k_conv1d", "v_conv1d")]
    found += [(part, call) for part in mixer.all("q_conv", "k_conv", "v_conv") for call in part.all("conv")]
    return (
        _joined([call.input[:, -mixer.input.shape[1] :] for _, call in found]),
        _joined([output_of(owner.taker(call, "silu()")) for owner, call in found]),
    )


def _delta_net(mixer: Call) -> Stages:
    stages = outputs(mixer, z_down="g_a_proj", a_down="f_a_proj", z_proj="in_proj_z g_proj g_b_proj")
    stages["qkv_proj"], stages["conv"] = _convolved(mixer)
    if projection := mixer.first("in_proj_qkv"):
        stages["qkv_proj"] = projection.output
    if scan := mixer.first("gated_delta_update()"):
        stages |= {"a_proj": scan.given[3].value, "b_proj": scan.given[4].value, "scan": scan.output}
    if stages["z_proj"] is None and (norm := mixer.first("norm")):  # Qwen3-Next's is cut from a joined one.
        stages["z_proj"] = norm.given[1].value
    return stages | {"scan_gated": input_of(mixer.first("out_proj", "o_proj"))}


def _mamba2(mixer: Call) -> Stages:
    ends = [mixer.module.intermediate_size, mixer.module.intermediate_size + mixer.module.conv_dim]
    gate, conv_in, dt = mx.split(output_of(mixer.first("in_proj")), ends, -1)
    stages = {"z_proj": gate, "conv_in": conv_in, "dt_proj": dt, "conv": _convolved(mixer)[1]}
    return stages | outputs(mixer, scan="ssm_update()") | {"scan_gated": input_of(mixer.first("out_proj"))}


def _mamba1(mixer: Call) -> Stages:
    """There is no `dt_proj`: that stage comes before the bias, which the module adds itself."""
    conv_in, gate = mx.split(output_of(mixer.first("in_proj")), 2, -1)
    gating = mixer.first("swiglu()")
    return outputs(mixer, x_proj="x_proj") | {
        "z_proj": gate,
        "conv_in": conv_in,
        "conv": _convolved(mixer)[1],
        "x_norm": _joined([norm.output for norm in mixer.all("dt_layernorm", "b_layernorm", "c_layernorm")]),
        "scan": gating and gating.given[1].value,
        "scan_gated": input_of(mixer.first("out_proj")),
    }


def _short_convolution(mixer: Call) -> Stages:
    return outputs(mixer, in_proj="in_proj", conv="conv") | {
        "conv_in": input_of(mixer.first("conv"))[:, -mixer.input.shape[1] :],
        "conv_gated": input_of(mixer.first("out_proj")),
    }


# A module is of the first kind that has the name of one of its own modules.
_KINDS = (
    (("kv_a_proj_with_mqa",), _latent_attention),
    (("in_proj_b", "in_proj_ba", "b_proj"), _delta_net),
    (("x_proj",), _mamba1),
    (("conv1d",), _mamba2),
    (("conv",), _short_convolution),
    (("q_proj", "qkv_proj"), _attention),
)


def mixer_reader(module: Any) -> Callable[[Call], Stages] | None:
    """What reads the stages of this module, if it is a mixer."""
    return next((read for marks, read in _KINDS if isinstance(module, dict) and module.keys() & marks), None)


def is_mamba2(module: Any) -> bool:
    return mixer_reader(module) is _mamba2
