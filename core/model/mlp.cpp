// The MLP: its activation and its matrices.
#include <fmt/format.h>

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
    {"gelu_new", Activation::gelu_tanh}, {"gelu_python_tanh", Activation::gelu_tanh},
    {"gelu_python", Activation::gelu},   {"relu", Activation::relu},
    {"relu2", Activation::relu, true}};

}  // namespace

void record_activation(const Scope& scope, const MlpSettings& s) {
  if (s.clamped) {
    scope.setting("limit", s.clamped->limit);
    scope.setting("sharpness", s.clamped->sharpness);
  }
  if (s.activation == Activation::silu && !s.squared) return;
  const auto* found = std::ranges::find_if(kActivations, [&](const NamedActivation& each) {
    return each.activation == s.activation && each.squared == s.squared;
  });
  if (found == std::end(kActivations)) throw std::logic_error("this activation of an MLP has no name");
  scope.optional_setting(fmt::format("activation.{}", found->name), 1, 0);
}

Mlp without_weights(const MlpSettings& s) {
  return {.activation = s.activation, .squared = s.squared, .clamped = s.clamped};
}

Mlp bind_matrices(const Scope& scope, const MlpSettings& s, MlpUses uses, int64_t hidden) {
  const int64_t width = s.width;
  uses.gate.scale = {s.gate_scale};
  uses.down.scale = {s.output_scale};
  Mlp mlp = without_weights(s);
  if (scope.knows(s.gate_up)) {
    const StoredLinear both = scope.take_linear(s.gate_up, 2 * width, hidden, s.bias);
    mlp.gate = scope.rows(uses.gate, both, 0, width);
    mlp.up = scope.rows(uses.up, both, width, width);
  } else {
    if (s.gated) mlp.gate = scope.linear(uses.gate, s.gate, width, hidden, s.bias);
    mlp.up = scope.linear(uses.up, s.up, width, hidden, s.bias);
  }
  mlp.down = scope.linear(uses.down, s.down, hidden, width, s.bias);
  return mlp;
}

void name_by_numbers(MlpSettings& mlp) {
  mlp.gate.hf = "w1|gate_proj";  // mlx-lm may give them their usual names
  mlp.down.hf = "w2|down_proj";
  mlp.up.hf = "w3|up_proj";
}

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

MlpSettings read_mlp(const Loader& m) {
  MlpSettings mlp = read_mlp_function(m);
  mlp.width = read_mlp_width(m);
  return mlp;
}

MlpSettings read_mlp_function(const Loader& m) {
  MlpSettings mlp;
  if (const std::string_view key = m.key({"hidden_act", "hidden_activation"}); m.config.has(key))
    read_activation(m.config, key, mlp);
  return mlp;
}

Mlp bind_mlp(const Scope& layer, const MlpSettings& settings) {
  const Scope scope = layer.in("mlp", {settings.module});
  record_activation(scope, settings);
  return bind_matrices(scope, settings, {Stage::mlp_gate, Stage::mlp_up, Stage::mlp_out}, scope.hidden());
}

}  // namespace firstdiff::loader
