"""The tensors of a forward pass by their common names, read from its calls."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import mlx.core as mx

from ._calls import Call
from ._mixers import Stages, input_of, mixer_reader, output_of, outputs

Names = Literal["common", "modules", "layers"]

_DOWN = ("down_proj", "w2", "output_linear")
_ROUTED = ("switch_mlp", "switch_glu", "experts")
_BIASES = ("e_score_correction_bias", "expert_bias")
# The modules of a layer that have the same path and the same result in transformers, if it has them.
_SHARED = re.compile(r"input_layernorm|self_attn(\.[qkvo]_proj)?|mlp(\.(gate|up|down)_proj)?")


def _within(call: Call) -> Iterator[Call]:
    """It and all the calls that it made, in order."""
    yield call
    for inner in call.inner:
        yield from _within(inner)


def _mlp(mlp: Call) -> Stages:
    stages = outputs(mlp, mlp_gate="gate_proj w1", mlp_up="up_proj w3")
    if joined := mlp.first("gate_up_proj", "input_linear"):
        stages["mlp_gate"], stages["mlp_up"] = mx.split(joined.output, 2, -1)
    return stages | {"mlp_act": input_of(mlp.first(*_DOWN))}


def _router(router: Call, block: Call) -> Stages:
    """The scores are seen only where no compiled function makes them."""
    logits = router.first("matmul()", "layer", "proj", "gate") or router
    stages = {"router": logits.output, "router_norm": output_of(router.first("rms_norm()"))}
    for holder in (block, router):
        for total in holder.all("add()"):
            if any(total.takes(holder.module.get(bias)) for bias in _BIASES):
                stages["router_scores"] = total.output
    return stages


def _weighted_sum(block: Call, experts: Call, count: int) -> Stages:
    """The weights are whatever multiplied the experts' results, or in Llama 4 their input."""
    weights = result = None
    if product := block.taker(experts, "mul()"):
        weights = next(x.value for x in product.given if x.original is not experts.made.original)[..., 0]
        result = block.taker(product, "sum()")
        result = block.taker(result, "astype()") or result
        scaled = block.taker(result, "mul()")  # Laguna scales the sum, where the others scale the weights.
        if scaled and scaled.takes(factor := getattr(block.module, "routed_scaling_factor", None)):
            weights, result = weights.astype(mx.float32) * factor, scaled
    elif (product := block.maker(experts)) and product.name == "mul()":
        weights, result = product.given[1].value, experts
    if weights is None:
        return {}
    is_chosen = experts.given[1].value[..., None] == mx.arange(count)
    return {
        "expert_weights": mx.where(is_chosen, weights[..., None], 0).sum(-2),
        "experts_out": output_of(result),
    }


def _experts(block: Call, layer: Call) -> Stages:
    """Gemma 4's layer holds the router itself, and Granite's the shared expert."""
    stages = outputs(block, experts_in="fc1_latent_proj", routed_out="fc2_latent_proj")
    router, experts = block.first("gate", "router") or layer.first("router"), block.first(*_ROUTED)
    if router and experts:
        stages |= _router(router, block)
        stages |= _weighted_sum(block, experts, stages["router"].shape[-1])
    if shared := block.first("shared_expert", "shared_experts") or layer.first("shared_mlp"):
        stages |= _mlp(shared) | {"shared_out": shared.output}
    return stages


def _two_branches(layer: Call, mlp: Call, experts: Call) -> Stages:
    """Gemma 4's dense MLP beside its experts, each with norms of its own."""
    norms = outputs(
        layer,
        experts_in="pre_feedforward_layernorm_2",
        mlp_post_norm_0="post_feedforward_layernorm_1",
        mlp_post_norm_1="post_feedforward_layernorm_2",
        mlp_post_norm="post_feedforward_layernorm",
    )
    total = input_of(layer.first("post_feedforward_layernorm"))
    return _mlp(mlp) | norms | {"mlp_out_0": mlp.output, "mlp_out_1": experts.output, "mlp_out": total}


def _norms_round(layer: Call, part: Call) -> tuple[Call | None, Call | None]:
    """Their names mean different things in different models, so they are found by what flows through them."""
    before = layer.maker(part)
    after = layer.taker(
        part, *(call.name for call in layer.inner if call.module is not None and "norm" in call.name)
    )
    return before if before and "norm" in before.name else None, after


def _mixers(layer: Call, mixers: list[Call]) -> Stages:
    stages: Stages = {}
    for index, mixer in enumerate(mixers):
        before, after = _norms_round(layer, mixer)
        read = mixer_reader(mixer.module)
        assert read is not None
        stages |= read(mixer) | {"mixer_norm": output_of(before), "mixer_post_norm": output_of(after)}
        # Falcon-H1 adds its two branches to the residual stream in turn, so it never has their sum.
        stages["mixer_out" if len(mixers) == 1 else f"mixer_out_{index}"] = mixer.output
    return stages


def _feed_forward(layer: Call, mixers: list[Call]) -> Stages:
    mlp = next((call for call in layer.inner if call.first(*_DOWN)), None)
    experts = next((call for call in layer.inner if call.first(*_ROUTED)), None)
    first = min(filter(None, (mlp, experts)), key=layer.inner.index, default=None)
    if not first:
        return {}
    before, after = _norms_round(layer, first)
    stages = _experts(experts, layer) if experts else _mlp(first)
    stages |= {"mlp_out": first.output, "mlp_post_norm": output_of(after)}
    if mlp and experts and mlp.name == "shared_mlp":
        stages["mlp_out"] = output_of(layer.taker(experts, "add()"))
    elif mlp and experts:
        stages |= _two_branches(layer, mlp, experts)
    if any(mixer.takes(first.given[0].original) for mixer in mixers):  # Cohere's runs beside its mixer.
        return stages
    return stages | {
        "mlp_norm": output_of(before),
        "mixer_residual": (before or first).input if mixers else None,
    }


def _common(layer: Call) -> Stages:
    mixers = [call for call in layer.inner if mixer_reader(call.module)]
    stages = _mixers(layer, mixers) | _feed_forward(layer, mixers)
    if gate := layer.first("per_layer_input_gate"):
        stages |= {"mlp_residual": gate.input, "ple_act": input_of(layer.first("per_layer_projection"))}
        stages |= outputs(
            layer,
            ple_gate=gate.name,
            ple_out="per_layer_projection",
            ple_post_norm="post_per_layer_input_norm",
        )
    return stages


def _modules(layer: Call) -> Stages:
    paths = [(call.name, call) for call in layer.inner]
    paths += [(f"{call.name}.{inner.name}", inner) for call in layer.inner for inner in call.inner]
    return {path: call.output for path, call in paths if _SHARED.fullmatch(path)}


def tensors_of(forward: Call, layers: list[Any], names: Names) -> dict[str, Any]:
    """Each as [batch, token, channel]. With the names "layers", a layer has only its input and output."""
    known = {id(layer) for layer in layers}
    calls = list(_within(forward))
    runs = [call for call in calls if id(call.module) in known]
    rows = tuple(forward.input.shape)
    found: dict[str, Any] = {}
    # A model may run its layers in a loop, or keep several residual streams. It then shows its logits alone.
    if runs and len(runs) == len(layers) and all(run.output.shape[:-1] == rows for run in runs):
        found["embed"] = runs[0].input
        embeddings = [run.named.get("per_layer_input") for run in runs]
        if names == "common" and all(each is not None for each in embeddings):
            found["layer_embeddings"] = mx.stack(embeddings, 2)
        for index, run in enumerate(runs):
            inside = _common(run) if names == "common" else {}
            stages = {"input": run.input, **inside, "output": run.output}
            found |= {f"layers.{index}.{stage}": x for stage, x in stages.items()}
            if names == "modules":
                found |= {f"model.layers.{index}.{path}": x for path, x in _modules(run).items()}
        later = calls[calls.index(runs[-1]) + len(list(_within(runs[-1]))) :]
        norms = [call for call in later if call.module is not None and "Norm" in type(call.module).__name__]
        found["final_norm"] = norms[-1].output if norms else None
    found["logits"] = forward.output
    return {name: x.reshape(*rows, -1) for name, x in found.items() if x is not None}
