"""The stages within the mixers that keep a state of a fixed size. Each begins with a short convolution."""

from typing import Any

import torch
import transformers

from .parts import child
from .watch import ANY, Followed, Observe, Watch

_UPDATE, _PREFILL = "causal_conv1d_update", "causal_conv1d_fn"  # Both take and give [row, channel, column].


def _convolves_inline(watch: Watch, module: Any) -> bool:
    """Older releases have those functions only as optional kernels, beside code of their own."""
    has_own_code = any(hasattr(module, name) for name in ("torch_forward", "slow_forward", _UPDATE))
    return has_own_code or not callable(getattr(watch.source, _UPDATE, None))


def _to_each_token(watch: Watch, stage: str) -> Observe:
    """Sends [row, token, channel]. Code that takes several tokens for one decode step makes one result, which
    torch then broadcasts to them all.
    """
    return lambda x, *_: watch.send(stage, x.reshape(len(x), -1, x.shape[-1]).expand(-1, watch.tokens, -1))


class _OfWidth:
    """An operand that is any tensor with so many channels."""

    def __init__(self, width: int) -> None:
        self._width = width

    def __contains__(self, x: object) -> bool:
        return isinstance(x, torch.Tensor) and x.shape[-1:] == (self._width,)


def _tap_convolution(watch: Watch, module: Any) -> None:
    """In prefill, the cached columns come before the tokens' own."""
    if not _convolves_inline(watch, module):
        for name in (_UPDATE, _PREFILL):
            watch.call(
                module, watch.source, name, after=lambda y, *_: watch.send("conv", y[..., -watch.tokens :].mT)
            )
    elif hasattr(module, "x_proj"):
        watch.before(module.x_proj, _to_each_token(watch, "conv"))
    elif hasattr(module, "conv1d"):  # Its result is split into the scan's three inputs.
        watch.operation(
            module, "split", _OfWidth(module.conv1d.in_channels), before=_to_each_token(watch, "conv")
        )


def _tap_convolved(watch: Watch, module: Any, stage: str) -> None:
    """For a convolution whose input is no module's result."""
    if _convolves_inline(watch, module):
        return
    for owner, name in (
        (watch.source, _UPDATE),
        (transformers.Cache, "update_conv_state"),
        (watch.source, _PREFILL),
    ):
        watch.call(module, owner, name, lambda x, *_: watch.send_once(stage, x.mT))


class _AfterConvolution:
    """An operand that is anything at all, but only once the convolution has run."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def __contains__(self, _x: object) -> bool:
        return self._watch.has_sent("conv")


def _before_gate(watch: Watch, module: Any, observe: Observe) -> None:
    """Observes y in y · SiLU(z), where that is the first SiLU after the convolution's."""
    gate = Followed()
    watch.operation(module, "silu", _AfterConvolution(watch), after=gate.tensors.append)
    watch.operation(module, "mul", ANY, gate, before=observe)


def _tap_between_gates(watch: Watch, module: Any) -> None:
    """Finds an inline convolution by the products round it, in C · conv(B · x)."""
    gates = Followed(), Followed()

    def split(parts: Any) -> None:
        for gate, part in zip(gates, parts, strict=False):
            gate.tensors.append(part)

    watch.operation(module, "chunk", ANY, after=split)
    watch.operation(module, "mul", gates[0], ANY, after=lambda x: watch.send("conv_in", x.mT))
    watch.operation(module, "mul", gates[1], ANY, before=lambda _, y: _to_each_token(watch, "conv")(y.mT))


def tap_short_conv(watch: Watch, module: Any) -> None:
    watch.output(module.in_proj, "in_proj")
    if _convolves_inline(watch, module):
        _tap_between_gates(watch, module)
    else:
        _tap_convolved(watch, module, "conv_in")
        _tap_convolution(watch, module)
    watch.input(module.out_proj, "conv_gated")


def tap_delta_net(watch: Watch, module: Any) -> None:
    def ungrouped(result: Any, *_: Any) -> None:
        for stage, x in zip(("z_proj", "b_proj", "a_proj"), result[3:], strict=True):
            watch.send(stage, x)

    if hasattr(module, "in_proj_qkv"):
        watch.output(module.in_proj_qkv, "qkv_proj")
    else:
        _tap_convolved(watch, module, "qkv_proj")
    if hasattr(module, "in_proj_qkvz"):  # Its rows are grouped by key head.
        watch.call(module, module, "fix_query_key_value_ordering", after=ungrouped)
    watch.output(child(module, "g_a_proj"), "z_down")
    watch.output(child(module, "in_proj_z", "g_proj", "g_b_proj"), "z_proj")
    watch.output(child(module, "in_proj_b", "b_proj"), "b_proj")
    watch.output(child(module, "in_proj_a", "a_proj"), "a_proj")
    watch.outputs(child(module, "forget_gate"), f_a_proj="a_down", f_b_proj="a_proj")
    _tap_convolution(watch, module)
    norm = child(module, "norm", "o_norm")
    watch.input(norm, "scan")
    watch.output(norm, "scan_gated")


def tap_mamba2(watch: Watch, module: Any) -> None:
    def split(projected: Any, *_: Any) -> None:
        parts = projected.split([module.intermediate_size, module.conv_dim, module.num_heads], -1)
        for stage, part in zip(("z_proj", "conv_in", "dt_proj"), parts, strict=True):
            watch.send(stage, part)

    if hasattr(module, "mup_vector"):  # Falcon-H1's multipliers, which are part of these stages
        watch.operation(module, "mul", watch.result(module.in_proj), ANY, after=split)
    else:
        watch.after(module.in_proj, split)
    _tap_convolution(watch, module)
    scanned = _to_each_token(watch, "scan") if _convolves_inline(watch, module) else watch.sender("scan")
    if getattr(module, "mamba_rms_norm", True):
        watch.before(module.norm, scanned)
    else:
        _before_gate(watch, module, scanned)
    watch.input(module.out_proj, "scan_gated")


def tap_mamba1(watch: Watch, module: Any) -> None:
    """Its scan has [row, channel, token] in prefill, and [row, channel] in decode."""

    def split(projected: Any, *_: Any) -> None:
        for stage, part in zip(("conv_in", "z_proj"), projected.chunk(2, -1), strict=True):
            watch.send(stage, part)

    def send_columns(stage: str, x: Any) -> None:
        watch.send(stage, x.mT if x.dim() == 3 else x)

    def normed(*_: Any) -> None:
        parts = [each.tensors.pop() for each in norms]
        watch.send("x_norm", *parts, arrange=lambda *x: torch.cat(x, -1))

    watch.after(module.in_proj, split)
    _tap_convolution(watch, module)
    watch.output(module.x_proj, "x_proj")
    if hasattr(module, "dt_layernorm"):
        norms = [watch.result(each) for each in (module.dt_layernorm, module.b_layernorm, module.c_layernorm)]
        watch.after(module.c_layernorm, normed)
    weight = Followed(module.dt_proj.weight)  # It is used without its module, and so without its bias.
    watch.operation(module, "matmul", weight, ANY, after=lambda x: send_columns("dt_proj", x))
    _before_gate(watch, module, lambda y, _gate: send_columns("scan", y))
    watch.input(module.out_proj, "scan_gated")
