// The MLP, alone or as a mixture of experts.
#include <fmt/core.h>

#include <algorithm>

#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

struct NamedActivation {
  std::string_view name;  // in transformers
  Activation activation;
  bool squared = false;
};

// The first name of a function is the one on record.
constexpr NamedActivation kActivations[] = {
    {"silu", Activation::silu},          {"swish", Activation::silu},
    {"gelu", Activation::gelu},          {"gelu_pytorch_tanh", Activation::gelu_tanh},
    {"gelu_new", Activation::gelu_tanh}, {"relu", Activation::relu},
    {"relu2", Activation::relu, true}};

void record_activation(const Scope& scope, const MlpSettings& s) {
  if (s.activation == Activation::silu && !s.squared) return;
  const auto* found = std::ranges::find_if(kActivations, [&](const NamedActivation& each) {
    return each.activation == s.activation && each.squared == s.squared;
  });
  if (found == std::end(kActivations)) throw std::logic_error("this activation of an MLP has no name");
  scope.optional_setting(fmt::format("activation.{}", found->name), 1, 0);
}

// The stages that an MLP's three matrices help to compute.
struct MlpUses {
  Use gate, up, down;

  MlpUses(Stage of_gate, Stage of_up, Stage of_down)
      : gate{of_gate, "gate"}, up{of_up, "up"}, down{of_down, "down", WeightKind::output} {}
};

Mlp bind_matrices(const Scope& scope, const MlpSettings& s, const MlpUses& uses, Presence bias) {
  const int64_t width = s.width, hidden = scope.hidden();
  Mlp mlp{.activation = s.activation, .squared = s.squared};
  if (scope.knows(s.gate_up)) {
    const StoredLinear both = scope.take_linear(s.gate_up, 2 * width, hidden, bias);
    mlp.gate = scope.rows(uses.gate, both, 0, width);
    mlp.up = scope.rows(uses.up, both, width, width);
  } else {
    if (s.gated) mlp.gate = scope.linear(uses.gate, s.gate, width, hidden, bias);
    mlp.up = scope.linear(uses.up, s.up, width, hidden, bias);
  }
  mlp.down = scope.linear(uses.down, s.down, hidden, width, bias);
  return mlp;
}

// Checkpoints hold each expert's own matrices, or a stack of each kind, or gate and up in one stack.
std::vector<Mlp> bind_routed(const Scope& scope, int count, const MlpSettings& s) {
  constexpr Name kGates{"", "ffn_gate_exps.weight"}, kUps{"experts.up_proj", "ffn_up_exps.weight"},
      kBoth{"experts.gate_up_proj", "ffn_gate_up_exps.weight"},
      kDowns{"experts.down_proj", "ffn_down_exps.weight"};
  const MlpUses uses(Stage::experts_out, Stage::experts_out, Stage::experts_out);
  const int64_t width = s.width, hidden = scope.hidden();
  const bool fused = s.gated && scope.has(kBoth);
  std::vector<Mlp> routed;
  if (!fused && !scope.is_gguf() && (s.gated || !scope.has(kUps))) {
    for (int e = 0; e < count; ++e) {
      const Scope expert = scope.in(std::to_string(e), {fmt::format("experts.{}.", e)});
      routed.push_back(bind_matrices(expert, s, uses, Presence::absent));
    }
    return routed;
  }
  NamedTensor gates;
  if (s.gated)
    gates =
        fused ? scope.take(kBoth, {count, 2 * width, hidden}) : scope.take(kGates, {count, width, hidden});
  const NamedTensor ups = fused ? gates : scope.take(kUps, {count, width, hidden});
  const NamedTensor downs = scope.take(kDowns, {count, hidden, width});
  for (int e = 0; e < count; ++e) {
    const Scope expert = scope.in(std::to_string(e));
    Mlp& mlp = routed.emplace_back(Mlp{.activation = s.activation, .squared = s.squared});
    if (s.gated) mlp.gate = expert.rows(uses.gate, {entry(gates, e)}, 0, width);
    mlp.up = expert.rows(uses.up, {entry(ups, e)}, fused ? width : 0, width);
    mlp.down = expert.matrix(uses.down, entry(downs, e));
  }
  return routed;
}

}  // namespace

int read_mlp_width(const Loader& m) {
  return m.is_gguf() ? m.config.uniform_size("feed_forward_length") : m.config.size("intermediate_size");
}

void read_activation(const Settings& config, std::string_view key, MlpSettings& mlp) {
  const std::string name = config.text(key);
  const auto* found = std::ranges::find(kActivations, name, &NamedActivation::name);
  if (found == std::end(kActivations)) config.refuse(key, "an activation other than SiLU, GELU or ReLU");
  if (found->squared && mlp.gated) config.refuse(key, "a squared activation in an MLP with a gate");
  mlp.activation = found->activation;
  mlp.squared = found->squared;
}

ExpertsSettings read_expert_counts(const Loader& m, std::string_view count_key) {
  const Settings& config = m.config;
  const int count = config.size(m.key({count_key, "expert_count"}));
  if (m.is_gguf()) return {count, config.integer("expert_used_count", 1, count)};
  const int used = config.size("num_experts_per_tok");
  if (used > count)
    config.fail("num_experts_per_tok", fmt::format("({}) is more than {} ({})", used, count_key, count));
  return {count, used};
}

Mlp bind_mlp(const Scope& layer, const MlpSettings& settings) {
  const Scope scope = layer.in("mlp", {settings.module});
  record_activation(scope, settings);
  return bind_matrices(scope, settings, {Stage::mlp_gate, Stage::mlp_up, Stage::mlp_out}, settings.bias);
}

Experts bind_experts(const Scope& layer, const ExpertsSettings& settings) {
  const Scope scope = layer.in("experts", {settings.module});
  Experts experts{.used = settings.used, .rule = settings.rule};
  scope.setting("used", experts.used);
  scope.optional_setting("sigmoid", experts.rule.scores == RoutingRule::sigmoid ? 1 : 0, 0);
  scope.optional_setting("normalise", experts.rule.normalise ? 1 : 0, 1);
  scope.optional_setting("scale", experts.rule.scale, 1);
  record_activation(scope, settings.routed);

  experts.router =
      scope.linear({Stage::router, "router"}, {"gate", "ffn_gate_inp"}, settings.count, scope.hidden());
  if (scope.knows(settings.selection_bias)) {
    experts.rule.bias = scope.parameters({Stage::expert_weights, "selection_bias", WeightKind::bias},
                                         settings.selection_bias, {settings.count});
  }
  experts.routed = bind_routed(scope, settings.count, settings.routed);
  if (const auto& shared = settings.shared) {
    const Scope part = scope.in("shared", {shared->module});
    record_activation(part, *shared);
    experts.shared =
        bind_matrices(part, *shared, {Stage::mlp_gate, Stage::mlp_up, Stage::shared_out}, shared->bias);
  }
  if (scope.knows(settings.shared_gate))
    experts.shared_gate =
        scope.linear({Stage::mlp_out, "shared_gate"}, settings.shared_gate, 1, scope.hidden());
  return experts;
}

}  // namespace firstdiff::loader
