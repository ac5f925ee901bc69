// The gated MLP, alone or as a mixture of experts.
#include <fmt/core.h>

#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

Mlp bind_gated(const Names::Mlp& names, const Scope& scope, int64_t width, int64_t hidden,
               Presence bias = Presence::absent) {
  Mlp mlp;
  if (scope.knows(names.gate_up)) {
    const Linear both = scope.linear(names.gate_up, 2 * width, hidden, bias);
    mlp.gate = rows_of(both, 0, width);
    mlp.up = rows_of(both, width, width);
  } else {
    mlp.gate = scope.linear(names.gate, width, hidden, bias);
    mlp.up = scope.linear(names.up, width, hidden, bias);
  }
  mlp.down = scope.linear(names.down, hidden, width, bias);
  return mlp;
}

// Checkpoints hold each expert's own matrices, or a stack of each kind, or gate and up in one stack.
std::vector<Mlp> bind_routed(const Spec& spec, const Scope& layer) {
  const Names::Experts& names = spec.family->names.experts;
  const int64_t count = spec.experts.count, width = spec.experts.width, hidden = spec.hidden;
  const bool fused = layer.weights.has(layer.full(names.gate_up_stack));
  std::vector<Mlp> routed;
  if (!fused && !layer.is_gguf()) {
    for (int e = 0; e < count; ++e) {
      const Scope expert{layer.weights, fmt::format("{}.{}.", layer.full(names.one), e)};
      routed.push_back(bind_gated(names.of_one, expert, width, hidden));
    }
    return routed;
  }
  const TensorView gates = fused ? layer.tensor(names.gate_up_stack, {count, 2 * width, hidden})
                                 : layer.tensor(names.gate_stack, {count, width, hidden});
  const TensorView ups = fused ? gates : layer.tensor(names.up_stack, {count, width, hidden});
  const TensorView downs = layer.tensor(names.down_stack, {count, hidden, width});
  for (int e = 0; e < count; ++e) {
    routed.push_back({Linear{entry(gates, e).slice_rows(0, width)},
                      {entry(ups, e).slice_rows(fused ? width : 0, width)},
                      {entry(downs, e)}});
  }
  return routed;
}

}  // namespace

void read_hf_mlp(const Settings& config, Spec& spec) { spec.feed_forward = config.size("intermediate_size"); }

void read_gguf_mlp(const Settings& keys, Spec& spec) {
  spec.feed_forward = keys.uniform_size("feed_forward_length");
}

Operation bind_mlp(const Spec& spec, const Scope& layer) {
  return bind_gated(spec.family->names.mlp, layer, spec.feed_forward, spec.hidden, spec.mlp_bias);
}

void read_hf_experts(const Settings& config, Spec& spec) {
  const int count = config.size("num_experts", 256), used = config.size("num_experts_per_tok", 8);
  if (used > count)
    config.fail("num_experts_per_tok", fmt::format("({}) is more than num_experts ({})", used, count));
  spec.experts = {count, used, config.size("moe_intermediate_size", 512)};
  spec.feed_forward = config.size("shared_expert_intermediate_size", 512);
}

void read_gguf_experts(const Settings& keys, Spec& spec) {
  const int count = keys.size("expert_count");
  spec.experts = {count, keys.integer("expert_used_count", 1, count),
                  keys.size("expert_feed_forward_length")};
  spec.feed_forward = keys.size("expert_shared_feed_forward_length");
  keys.has("feed_forward_length");  // of a dense MLP, which no layer has
}

Operation bind_experts(const Spec& spec, const Scope& layer) {
  const Names::Experts& names = spec.family->names.experts;
  return Experts{layer.linear(names.router, spec.experts.count, spec.hidden), spec.experts.used,
                 bind_routed(spec, layer), bind_gated(names.shared, layer, spec.feed_forward, spec.hidden),
                 layer.linear(names.shared_gate, 1, spec.hidden)};
}

}  // namespace firstdiff::loader
