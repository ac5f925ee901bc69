// Nemotron-H. Each layer is one sublayer: Mamba-2, attention without RoPE, an MLP without a gate, or experts.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/formats/limits.h"
#include "core/model/parts.h"
#include "core/text.h"

namespace firstdiff::loader {
namespace {

// A letter for each layer, as in hybrid_override_pattern: M is Mamba-2, * attention, - an MLP and E experts.
// transformers counts the layers by this, and ignores num_hidden_layers.
std::string read_nemotron_pattern(const Settings& config) {
  constexpr std::pair<std::string_view, char> kLetters[] = {
      {"linear_attention", 'M'}, {"mamba", 'M'}, {"full_attention", '*'},
      {"attention", '*'},        {"mlp", '-'},   {"moe", 'E'}};
  constexpr std::string_view kPattern = "hybrid_override_pattern";
  const std::string_view key = config.either("layer_types", config.either("layers_block_type", kPattern));
  const auto refuse = [&](const std::string& type) {
    config.unsupported(key, fmt::format("has {}, which is not supported in nemotron_h", quote(type)));
  };
  std::string pattern;
  if (key == kPattern) {
    pattern = config.text(key, "ME*-");
    if (const size_t at = pattern.find_first_not_of("M*-E"); at != std::string::npos)
      refuse(pattern.substr(at, 1));
  } else {
    for (const std::string& type : config.texts(key)) {
      const auto* found = std::ranges::find(kLetters, type, &std::pair<std::string_view, char>::first);
      if (found == std::end(kLetters)) refuse(type);
      pattern += found->second;
    }
  }
  if (pattern.empty() || std::ssize(pattern) > limits::kLayers)
    config.fail(key, fmt::format("must have 1 to {} layers, not {}", limits::kLayers, pattern.size()));
  return pattern;
}

// Where a setting has two spellings, the older one wins, as in transformers.
Mamba2Settings read_nemotron_mamba(const Loader& m) {
  const Settings& config = m.config;
  m.require({{"mamba_hidden_act", R"("silu")", "an activation other than SiLU", R"("swish")"}});
  const std::string_view limit_key = config.either("mamba_dt_limit", "time_step_limit");
  const std::vector<double> limit =
      config.has(limit_key) ? config.numbers(limit_key) : std::vector{0.0, HUGE_VAL};
  if (limit.size() != 2 || limit[0] < 0 || std::isinf(limit[0]))
    config.fail(limit_key, "must be the least time step and the greatest");
  if (!std::isinf(limit[1])) config.refuse(limit_key, "a ceiling on the time step");
  return {.sizes = {read_head_map(config, "mamba_num_heads", config.either("mamba_n_groups", "n_groups")),
                    config.size("ssm_state_size"), config.size("mamba_head_dim"),
                    config.taps(config.either("mamba_d_conv", "conv_kernel"))},
          .conv_bias = m.bias(config.either("mamba_conv_bias", "use_conv_bias")),
          .bias = m.bias("use_bias"),
          .least_step = limit[0],
          .module = "mixer."};
}

ExpertsSettings read_nemotron_experts(const Loader& m, const MlpSettings& mlp) {
  const Settings& config = m.config;
  m.require({{"n_group", "1", "experts that are chosen by groups"},
             {"topk_group", "1", "experts that are chosen by groups"},
             {"moe_latent_size", "null", "experts in a latent space"},
             {"n_shared_experts", "1", "another number of shared experts"}});
  ExpertsSettings experts = read_expert_counts(m, "n_routed_experts");
  experts.module = "mixer.";
  experts.rule = {.scores = RoutingRule::sigmoid,
                  .normalise = !config.is_null("norm_topk_prob") && config.flag("norm_topk_prob", true),
                  .scale = config.positive("routed_scaling_factor", 1)};
  experts.selection_bias = {"gate.e_score_correction_bias"};
  experts.routed = mlp;
  experts.routed.width = config.size("moe_intermediate_size");
  MlpSettings& shared = experts.shared.emplace(mlp);
  shared.width = config.size("moe_shared_expert_intermediate_size");
  shared.module = "shared_experts.";
  return experts;
}

void load_nemotron_h(Loader& m) {
  const std::string pattern = read_nemotron_pattern(m.config);
  m.require({{"attention_bias", "false", "biases that transformers would drop"},
             {"sliding_window", "null", "sliding-window attention"}});
  AttentionSettings attention = read_heads(m);
  attention.module = "mixer.";
  const Mamba2Settings mamba = read_nemotron_mamba(m);
  MlpSettings mlp{.width = read_mlp_width(m), .gated = false, .bias = m.bias("mlp_bias"), .module = "mixer."};
  read_activation(m.config, "mlp_hidden_act", mlp);
  const bool has_experts = pattern.find('E') != std::string::npos;
  const ExpertsSettings experts = has_experts ? read_nemotron_experts(m, mlp) : ExpertsSettings();

  const Frame frame{.layers = static_cast<int>(pattern.size()),
                    .eps_key = {"layer_norm_epsilon"},
                    .embedding = {"embeddings"},
                    .final_norm = {"norm_f"},
                    .prefixes = {"backbone.", "model.", ""},
                    .skipped = {"mtp."}};
  m.bind(frame, [&](LayerBuilder& layer) {
    const char type = pattern[layer.index()];
    if (type == 'M' || type == '*') {
      layer.begin_mixer({"norm"});
    } else {
      layer.begin_mlp({"norm"});
    }
    if (type == 'M') layer.add(bind_mamba2(layer, mamba));
    if (type == '*') layer.add(bind_attention(layer, attention));
    if (type == '-') layer.add(bind_mlp(layer, mlp));
    if (type == 'E') layer.add(bind_experts(layer, experts));
  });
}

}  // namespace

Family nemotron_h() {
  return {.name = "nemotron_h",
          .architectures = {"nemotron_h", "nemotron_h_moe"},
          .formats = Family::folder_only,
          .defaults = R"({"vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 21504,
                          "layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2",
                          "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
                          "mamba_num_heads": 128, "n_groups": 8, "ssm_state_size": 128, "mamba_head_dim": 64,
                          "conv_kernel": 4, "use_conv_bias": true,
                          "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688,
                          "moe_shared_expert_intermediate_size": 7688})",
          .own_keys = {"n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"},
          .load = load_nemotron_h};
}

}  // namespace firstdiff::loader
