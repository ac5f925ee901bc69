"""The stages within an MLP, and within a mixture of experts."""

from typing import Any

import torch

from .parts import Part, child, is_empty, router_of
from .watch import ANY, Followed, Watch


def tap_mlp(watch: Watch, module: Any) -> None:
    def split(both: Any, *_: Any) -> None:
        for stage, half in zip(("mlp_gate", "mlp_up"), both.chunk(2, -1), strict=True):
            watch.send(stage, half)

    watch.after(child(module, "gate_up_proj", "input_linear"), split)
    if hasattr(module, "gate_multiplier"):  # It is part of the stage.
        watch.input(module.act_fn, "mlp_gate")
    else:
        watch.output(child(module, "gate_proj", "w1"), "mlp_gate")
    watch.output(child(module, "up_proj", "w3"), "mlp_up")
    watch.input(child(module, *Part.MLP.value), "mlp_act")


def _tap_router(watch: Watch, block: Any) -> None:
    """What a router returns differs by model, so its tensors are caught as they are made."""
    router = router_of(block)
    if hasattr(router, "norm"):
        watch.input(router.proj, "router_norm")
    watch.operation(router, "linear", ANY, after=watch.sender("router"))
    for holder in (block, router, child(router, "moe_statics")):
        if (bias := child(holder, "e_score_correction_bias", "expert_bias")) is not None:
            watch.operation(router, "add", ANY, Followed(bias), after=watch.sender("router_scores"))
            return
    if getattr(router, "topk_group", 0) < getattr(router, "num_group", 0):  # The groups go by these.
        watch.operation(router, "softmax", ANY, after=watch.sender("router_scores"))


def tap_routed_experts(watch: Watch, block: Any) -> None:
    """From the router up to the weighted sum."""
    router, experts = router_of(block), child(block, "experts")
    # Laguna scales the sum, and not the weights. In older releases, other blocks have a method that routes.
    is_late = not hasattr(block, "route_tokens_to_experts")
    late_factor = getattr(block, "routed_scaling_factor", None) if is_late else None

    def routed(_x: Any, chosen: Any, weights: Any) -> None:
        """From what the experts are given, [token, chosen] each, and not from what the router returned."""
        weights = weights if late_factor is None else weights.float() * late_factor
        dense = weights.new_zeros(len(weights), experts.num_experts)
        watch.send("expert_weights", dense.scatter_add(1, chosen, weights))

    _tap_router(watch, block)
    if experts is None:  # In older releases, Granite's block runs them itself.
        watch.output(block, "experts_out")
        return
    if isinstance(router, torch.nn.Linear) and hasattr(router, "top_k"):
        # Llama 4 runs every expert on every token, and sums them just before it adds the shared one.
        watch.output(router, "expert_weights")
        watch.operation(
            block, "add", ANY, watch.result(block.shared_expert), before=watch.sender("experts_out")
        )
        return
    watch.before(experts, routed)
    if late_factor is None:
        watch.output(experts, "experts_out")
    else:
        watch.operation(
            block, "add", watch.result(experts, scaled=True), ANY, before=watch.sender("experts_out")
        )


def tap_experts(watch: Watch, block: Any, beside: Any) -> None:
    """`beside` is a shared expert that the layer holds and adds, if the block does not."""
    tap_routed_experts(watch, block)
    if isinstance(child(block, "fc1_latent_proj"), torch.nn.Linear):
        watch.outputs(block, fc1_latent_proj="experts_in", fc2_latent_proj="routed_out")
    shared = beside or child(block, "shared_expert", "shared_experts")
    if shared and not is_empty(shared):
        tap_mlp(watch, shared)
        watch.output(shared, "shared_out")
    if beside:
        watch.operation(
            watch.layer, "add", watch.result(block), watch.result(shared), after=watch.sender("mlp_out")
        )
    elif shared and getattr(block, "shared_expert_combination_strategy", "") == "average":
        terms = (
            watch.result(block.experts),
            watch.result(shared),
        )  # mlp_out is their sum, before it is halved.
        watch.operation(block, "add", *terms, after=watch.sender("mlp_out"))
    else:
        watch.output(block, "mlp_out")
