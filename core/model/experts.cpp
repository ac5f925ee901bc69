// A mixture of experts: its router's rule, and the ways in which checkpoints hold its matrices.
#include <fmt/format.h>

#include <algorithm>
#include <climits>

#include "core/formats/limits.h"
#include "core/model/parts.h"
#include "core/model/rearranged.h"

namespace firstdiff::loader {
namespace {

// One kind of matrix of all the experts: `count` outputs of each entry, which start `step` apart from
// `first`.
struct Stack {
  NamedTensor weights;
  std::optional<NamedTensor> biases;
  bool transposed = false;
  int64_t first = 0, count = 0, step = 1;

  Linear bind(const Scope& expert, const Use& use, int index) const {
    const NamedTensor own = entry(weights, index);
    Linear linear = transposed ? expert.matrix(use, own.name, joined_columns({own.view}, first, count, step))
                    : step > 1 ? expert.matrix(use, own.name, spaced_rows(own.view, first, count, step))
                               : expert.rows(use, {own}, first, count);
    if (!biases) return linear;
    const Parameters all = entry(*biases, index).view.values();
    for (int64_t i = 0; i < count; ++i) linear.bias.push_back(all[first + i * step]);
    expert.small({use.stage, use.name + ".bias", WeightKind::bias}, biases->name, linear.bias);
    return linear;
  }
};

// In a folder, a stack that is a module's weight is never transposed: MLX's, and gpt-oss's in MXFP4.
// Its biases are then the module's, or else have "_bias" after its name. In GGUF they have ".bias" in place
// of
// ".weight".
Stack take_stack(const Scope& scope, const ExpertsSettings& s, const Name& name, int64_t outputs,
                 int64_t inputs) {
  const bool is_module = !scope.is_gguf() && scope.has(name, ".weight");
  const bool transposed = !scope.is_gguf() && !is_module && s.storage >= ExpertsSettings::transposed;
  Stack stack{scope.take(name, transposed ? Shape{s.count, inputs, outputs} : Shape{s.count, outputs, inputs},
                         is_module ? ".weight" : ""),
              {},
              transposed,
              0,
              outputs};
  const std::string hf = fmt::format("{0}_bias|{0}.bias", name.hf),
                    gguf = fmt::format("{}.bias", name.gguf.substr(0, name.gguf.rfind('.')));
  if (s.routed.bias == Presence::present) stack.biases = scope.take({hf, gguf}, {s.count, outputs});
  return stack;
}

struct StackNames {
  Name gates, ups, downs;
};

// mlx-lm has a stack of each kind, in a module whose name depends on the family.
constexpr StackNames kMlxStacks[] = {
    {{"switch_mlp.gate_proj"}, {"switch_mlp.up_proj"}, {"switch_mlp.down_proj"}},
    {{"switch_mlp.gate_proj"}, {"switch_mlp.fc1"}, {"switch_mlp.fc2"}},
    {{"experts.gate_proj"}, {"experts.up_proj"}, {"experts.down_proj"}},
    {{"experts.switch_glu.gate_proj"}, {"experts.switch_glu.up_proj"}, {"experts.switch_glu.down_proj"}}};

// Checkpoints hold each expert's own matrices, or a stack of each kind, or gate and up in one stack.
std::vector<Mlp> bind_routed(const Scope& scope, const ExpertsSettings& settings, int64_t hidden) {
  const auto* of_mlx = std::ranges::find_if(
      kMlxStacks, [&](const StackNames& each) { return scope.has(each.ups, ".weight"); });
  const bool is_mlx = of_mlx != std::end(kMlxStacks);
  const StackNames names = is_mlx ? *of_mlx
                                  : StackNames{{"", "ffn_gate_exps.weight"},
                                               {"experts.up_proj", "ffn_up_exps.weight"},
                                               settings.down_stack};
  const MlpUses uses(Stage::experts_out, Stage::experts_out, Stage::experts_out);
  const MlpSettings& s = settings.routed;
  const int64_t width = s.width;
  const bool one_by_one =
      settings.storage == ExpertsSettings::one_by_one || scope.has({"experts.0"}, ".down_proj.weight");
  const bool fused =
      s.gated && !is_mlx && (scope.has(settings.gate_up_stack) || (!scope.is_gguf() && !one_by_one));
  std::vector<Mlp> routed;
  if (!fused && !is_mlx && !scope.is_gguf() && (s.gated || !scope.has(names.ups))) {
    for (int e = 0; e < settings.count; ++e) {
      const Scope expert = scope.in(std::to_string(e), {fmt::format("experts.{}.", e)});
      routed.push_back(bind_matrices(expert, s, uses, hidden));
    }
    return routed;
  }
  Stack gates;
  if (s.gated)
    gates = take_stack(scope, settings, fused ? settings.gate_up_stack : names.gates, (fused ? 2 : 1) * width,
                       hidden);
  Stack ups = fused ? gates : take_stack(scope, settings, names.ups, width, hidden);
  const Stack downs = take_stack(scope, settings, names.downs, hidden, width);
  if (fused) {
    const bool interleaved =
        !scope.is_gguf() && settings.storage == ExpertsSettings::transposed_and_interleaved;
    gates.count = ups.count = width;
    gates.step = ups.step = interleaved ? 2 : 1;
    ups.first = interleaved ? 1 : width;
  }
  for (int e = 0; e < settings.count; ++e) {
    const Scope expert = scope.in(std::to_string(e));
    Mlp& mlp = routed.emplace_back(without_weights(s));
    if (s.gated) mlp.gate = gates.bind(expert, uses.gate, e);
    mlp.up = ups.bind(expert, uses.up, e);
    mlp.down = downs.bind(expert, uses.down, e);
  }
  return routed;
}

// The width of the first block's shared expert that has one, or 0. Converters' keys for it are not reliable.
int64_t stored_shared_width(const Loader& m) {
  for (int i = 0; i < m.layer_count(); ++i) {
    const std::string name = fmt::format("blk.{}.ffn_down_shexp.weight", i);
    if (m.weights.has(name) && !m.weights.stored(name).shape.empty())
      return m.weights.stored(name).shape.back();
  }
  return 0;
}

// To llama.cpp, a function or a scale of 0 is one that is not set.
void read_gguf_rule(const Settings& keys, RoutingRule& rule) {
  enum Gating { unset, softmax, sigmoid, softmax_of_chosen };
  const int gating = keys.integer("expert_gating_func", 0, limits::kSize, unset);
  if (gating > softmax_of_chosen)
    keys.refuse("expert_gating_func", "scores other than a softmax or a sigmoid");
  if (gating != unset) rule.scores = gating == sigmoid ? RoutingRule::sigmoid : RoutingRule::softmax;
  rule.normalise = keys.flag("expert_weights_norm", rule.normalise) || gating == softmax_of_chosen;
  if (keys.number("expert_weights_scale", 0) != 0) rule.scale = keys.positive("expert_weights_scale");
}

void record_rule(const Scope& scope, const ExpertsSettings& s) {
  scope.setting("used", s.used);
  scope.optional_setting("sigmoid", s.rule.scores == RoutingRule::sigmoid ? 1 : 0, 0);
  scope.optional_setting("normalise", s.rule.normalise ? 1 : 0, 1);
  scope.optional_setting("scale", s.rule.scale, 1);
  scope.optional_setting("softcap", s.rule.softcap, 0);
  scope.optional_setting("groups", s.rule.groups, 1);
  scope.optional_setting("used_groups", s.rule.used_groups, 1);
}

}  // namespace

MlpSettings shared_expert(const MlpSettings& mlp, int64_t width) {
  return {.width = static_cast<int>(std::min<int64_t>(width, INT_MAX)),
          .gated = mlp.gated,
          .activation = mlp.activation,
          .squared = mlp.squared,
          .bias = mlp.bias,
          .module = "shared_experts.",
          .gate = {"gate_proj", "ffn_gate_shexp"},
          .up = {"up_proj", "ffn_up_shexp"},
          .down = {"down_proj", "ffn_down_shexp"}};
}

ExpertsSettings read_expert_counts(const Loader& m, std::string_view count_key, std::string_view used_key) {
  const Settings& config = m.config;
  if (m.is_gguf()) {
    const int count = config.size("expert_count");
    return {count, config.integer("expert_used_count", 1, count)};
  }
  count_key = config.stated_of({"num_local_experts", "num_experts", count_key});
  used_key = config.stated_of({"num_experts_per_tok", used_key});
  const int count = config.size(count_key), used = config.size(used_key);
  if (used > count) config.fail(used_key, fmt::format("({}) is more than {} ({})", used, count_key, count));
  return {count, used};
}

ExpertsSettings read_experts(const Loader& m, const MlpSettings& mlp, std::string_view count_key,
                             const RoutingRule& rule, std::string_view used_key) {
  const Settings& config = m.config;
  ExpertsSettings experts = read_expert_counts(m, count_key, used_key);
  experts.rule = rule;
  experts.routed = mlp;
  experts.routed.bias = Presence::absent;
  const std::string_view width_key = m.key({"moe_intermediate_size", "expert_feed_forward_length"});
  if (config.has(width_key) || mlp.width == 0) experts.routed.width = config.uniform_size(width_key);
  if (!m.is_gguf()) return experts;
  config.ignore({"leading_dense_block_count", "interleave_moe_layer_step"});
  read_gguf_rule(config, experts.rule);
  read_groups(m, experts);
  experts.selection_bias = kSelectionBias;
  if (const int64_t width = stored_shared_width(m); width > 0) experts.shared = shared_expert(mlp, width);
  return experts;
}

ExpertsSettings read_deepseek_experts(const Loader& m, const MlpSettings& mlp) {
  const Settings& config = m.config;
  const std::string_view used_key = config.stated_of({"num_experts_per_token", "num_experts_per_tok"});
  ExpertsSettings experts =
      read_experts(m, mlp, "n_routed_experts", {RoutingRule::sigmoid, {}, false}, used_key);
  if (m.is_gguf()) return experts;
  m.require({{"scoring_func", R"("sigmoid")", "scores other than a sigmoid"},
             {"moe_router_activation_func", R"("sigmoid")", "scores other than a sigmoid"},
             {"topk_method", R"("noaux_tc")", "another way of choosing experts"}});
  experts.rule.normalise = config.is_on(config.stated_of({"moe_renormalize", "norm_topk_prob"}));
  if (!config.is_null("routed_scaling_factor"))
    experts.rule.scale = config.positive("routed_scaling_factor", 1);
  read_groups(m, experts);
  experts.selection_bias = kSelectionBias;
  const std::string_view shared_key = config.stated_of({"num_shared_experts", "n_shared_experts"});
  if (const int64_t count = config.is_set(shared_key) ? config.integer(shared_key, 0, limits::kSize) : 0;
      count > 0)
    experts.shared = shared_expert(mlp, count * experts.routed.width);
  return experts;
}

void read_groups(const Loader& m, ExpertsSettings& experts) {
  const Settings& config = m.config;
  const std::string_view key = m.is_gguf() ? "expert_group_count"
                                           : config.stated_of({"num_expert_group", "n_group"}),
                         used_key = m.key({"topk_group", "expert_group_used_count"});
  const int groups = config.integer(key, m.is_gguf() ? 0 : 1, limits::kSize, 1);
  config.ignore({used_key});
  if (groups <= 1) return;
  const int used = config.integer(used_key, 1, groups), each = experts.count / groups;
  if (experts.count % groups != 0 || each < 2)
    config.fail(key, fmt::format("({}) must divide the {} experts into groups of two or more", groups,
                                 experts.count));
  if (used * each < experts.used)
    config.fail(used_key,
                fmt::format("({}) leaves fewer than the {} experts that are used", used, experts.used));
  if (used == groups) return;
  experts.rule.groups = groups;
  experts.rule.used_groups = used;
}

Experts bind_experts(const Scope& layer, const ExpertsSettings& s) {
  const Scope scope = layer.in("experts", {s.module});
  const int64_t hidden = scope.hidden();
  Experts experts{.used = s.used, .rule = s.rule, .weighs_input = s.weighs_input};
  record_rule(scope, s);
  record_activation(scope, s.routed);

  experts.router = scope.linear({Stage::router, "router"}, s.router, s.count, hidden, s.router_bias);
  if (scope.is_gguf() ? scope.has(s.selection_bias) : scope.knows(s.selection_bias)) {
    experts.rule.bias =
        scope.parameters({Stage::expert_weights, "selection_bias", WeightKind::bias}, s.selection_bias,
                         s.selection_bias_shape.empty() ? Shape{s.count} : s.selection_bias_shape);
  }
  if (s.latent_size > 0) {
    experts.latent_in = scope.linear({Stage::experts_in, "latent_in"}, {"fc1_latent_proj", "ffn_latent_down"},
                                     s.latent_size, hidden, s.latent_bias);
    experts.latent_out = scope.linear({Stage::routed_out, "latent_out"}, {"fc2_latent_proj", "ffn_latent_up"},
                                      hidden, s.latent_size, s.latent_bias);
  }
  experts.routed = bind_routed(scope, s, s.latent_size > 0 ? s.latent_size : hidden);
  if (const auto& shared = s.shared) {
    const Scope part = (s.shared_beside ? layer.in("experts") : scope).in("shared", {shared->module});
    record_activation(part, *shared);
    experts.shared =
        bind_matrices(part, *shared, {Stage::mlp_gate, Stage::mlp_up, Stage::shared_out}, hidden);
  }
  if (scope.knows(s.shared_gate))
    experts.shared_gate = scope.linear({Stage::mlp_out, "shared_gate"}, s.shared_gate, 1, hidden);
  return experts;
}

}  // namespace firstdiff::loader
