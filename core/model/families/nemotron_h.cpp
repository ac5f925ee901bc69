// Nemotron-H. Each layer is one sublayer: Mamba-2, attention without RoPE, an MLP without a gate, or experts.
#include <fmt/format.h>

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

// A layer with a width has an MLP, or experts if the model has any. Of the others, those with key heads
// attend.
std::string read_gguf_nemotron_pattern(const Loader& m) {
  const std::vector<int> widths = m.per_layer("feed_forward_length");
  const std::vector<bool> attends = read_gguf_attention_layers(m);
  const char feed_forward = m.config.integer("expert_count", 0, limits::kSize, 0) > 0 ? 'E' : '-';
  std::string pattern;
  for (size_t i = 0; i < widths.size(); ++i) pattern += widths[i] > 0 ? feed_forward : attends[i] ? '*' : 'M';
  return pattern;
}

// Where a setting has two spellings, the older one wins, as in transformers.
Mamba2Settings read_nemotron_mamba(const Loader& m) {
  const Settings& config = m.config;
  if (m.is_gguf()) return read_mamba2(m);
  m.require({{"mamba_hidden_act", R"("silu")", "an activation other than SiLU", R"("swish")"}});
  Mamba2Settings mamba{
      .sizes = {read_head_map(config, "mamba_num_heads", config.either("mamba_n_groups", "n_groups")),
                config.size("ssm_state_size"), config.size("mamba_head_dim"),
                config.taps(config.either("mamba_d_conv", "conv_kernel"))},
      .conv_bias = m.bias(config.either("mamba_conv_bias", "use_conv_bias")),
      .bias = m.bias("use_bias"),
      .out_bias = m.bias("use_bias"),
      .module = "mixer."};
  read_step_limits(config, config.either("mamba_dt_limit", "time_step_limit"), mamba);
  return mamba;
}

ExpertsSettings read_nemotron_experts(const Loader& m, const MlpSettings& mlp) {
  m.require({{"n_shared_experts", "1", "another number of shared experts"}});
  ExpertsSettings experts = read_deepseek_experts(m, mlp);
  experts.module = "mixer.";
  if (!m.is_gguf()) experts.shared = shared_expert(mlp, m.config.size("moe_shared_expert_intermediate_size"));
  experts.latent_size = m.config.integer("moe_latent_size", 0, limits::kSize, 0);
  experts.latent_bias = mlp.bias;
  return experts;
}

void load_nemotron_h(Loader& m) {
  const Settings& config = m.config;
  const std::string pattern = m.is_gguf() ? read_gguf_nemotron_pattern(m) : read_nemotron_pattern(config);
  m.require({{"attention_bias", "false", "biases that transformers would drop"},
             {"sliding_window", "null", "sliding-window attention"}});
  config.ignore({"n_routed_experts", "num_experts_per_tok", "moe_intermediate_size", "expert_used_count",
                 "rope.dimension_count", "rope.freq_base"});
  AttentionSettings attention = read_heads(m, true);
  attention.module = "mixer.";
  attention.rope.permuted = m.is_gguf();  // although nothing turns
  const Mamba2Settings mamba = read_nemotron_mamba(m);
  MlpSettings mlp{
      .width = m.is_gguf() ? std::ranges::max(m.per_layer("feed_forward_length")) : read_mlp_width(m),
      .gated = false,
      .activation = Activation::relu,
      .squared = true,
      .bias = m.bias("mlp_bias"),
      .module = "mixer."};
  if (config.has("mlp_hidden_act")) read_activation(config, "mlp_hidden_act", mlp);
  const bool has_experts = pattern.find('E') != std::string::npos;
  const ExpertsSettings experts = has_experts ? read_nemotron_experts(m, mlp) : ExpertsSettings();

  const Frame frame{
      .layers = static_cast<int>(pattern.size()),
      .eps_key = {"layer_norm_epsilon", config.either(Frame().eps_key.gguf, "attention.layer_norm_epsilon")},
      .embedding = {"embeddings|embedding", "token_embd"},
      .final_norm = {"norm_f", "output_norm"},
      .prefixes = {"backbone.", "model.", ""},
      .skipped = {"mtp."}};
  m.bind(frame, [&](LayerBuilder& layer) {
    const char type = pattern[layer.index()];
    if (type == 'M' || type == '*') {
      layer.begin_mixer({"norm", "attn_norm"});
    } else {
      layer.begin_mlp({"norm", "attn_norm"});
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
          .defaults = R"({"vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 21504,
                          "layer_norm_epsilon": 1e-5, "norm_topk_prob": true,
                          "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
                          "mamba_num_heads": 128, "n_groups": 8, "ssm_state_size": 128, "mamba_head_dim": 64,
                          "conv_kernel": 4, "use_conv_bias": true,
                          "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688,
                          "moe_shared_expert_intermediate_size": 7688})",
          .load = load_nemotron_h};
}

}  // namespace firstdiff::loader
