// LFM2: a gated short convolution in most layers, attention in the rest, and settings with names of their
// own. LFM2 MoE has experts with sigmoid scores.
#include <fmt/format.h>

#include <cmath>

#include "core/formats/limits.h"
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

// The configured width is that of an MLP without a gate, which has two matrices where this one has three.
int adjusted_width(const Settings& config) {
  constexpr std::string_view kFactor = "block_ffn_dim_multiplier";
  const int stated = config.size(config.either("block_ff_dim", "intermediate_size"));
  if (!config.flag("block_auto_adjust_ff_dim", true)) return stated;
  const int thirds = 2 * stated / 3;
  double width = thirds;
  if (!config.is_null(kFactor)) {
    const int step = config.size("block_multiple_of", 256);
    width = step * std::ceil(std::floor(config.positive(kFactor, 1) * width) / step);
  }
  if (width < 1 || width > limits::kSize)
    config.fail(kFactor, fmt::format("gives the MLP a width of {}", width));
  return static_cast<int>(width);
}

std::vector<bool> read_lfm2_attention_layers(Loader& m) {
  if (m.is_gguf()) return read_gguf_attention_layers(m);
  std::vector<bool> attends;
  for (const std::string& type : m.layer_types({"conv"})) attends.push_back(type == "full_attention");
  if (!attends.empty()) return attends;
  const bool listed = m.config.has("full_attn_idxs");
  attends.assign(m.layer_count(), !listed);
  if (listed) {
    for (const int i : m.config.integers("full_attn_idxs", 0, m.layer_count() - 1)) attends[i] = true;
  }
  return attends;
}

ShortConv bind_short_conv(const Scope& layer, int taps, Presence bias) {
  const Scope scope = layer.in("short_conv", {"conv.", "shortconv."});
  const int64_t hidden = scope.hidden();
  return {scope.linear({Stage::in_proj, "in"}, {"in_proj", "in_proj"}, 3 * hidden, hidden, bias),
          scope.convolution({"conv", "conv"}, hidden, taps, bias),
          scope.linear({Stage::mixer_out, "out", WeightKind::output}, {"out_proj", "out_proj"}, hidden,
                       hidden, bias)};
}

MlpSettings lfm2_mlp(int width) {
  MlpSettings mlp{.width = width, .module = "feed_forward."};
  name_by_numbers(mlp);
  return mlp;
}

void load_lfm2_with(Loader& m, const FeedForward& feed_forward) {
  const Settings& config = m.config;
  const std::vector<bool> attends = read_lfm2_attention_layers(m);
  AttentionSettings attention = read_heads(m, true);
  attention.rope = read_rope(m, attention.head_size, {.theta = 1e6});
  attention.qk_norm = AttentionSettings::by_head;
  attention.out.hf = "out_proj";
  attention.q_norm.hf = "q_layernorm";
  attention.k_norm.hf = "k_layernorm";
  const int taps = config.taps(m.key({"conv_L_cache", "shortconv.l_cache"}));
  const Presence conv_bias = m.is_gguf() ? Presence::absent : m.bias("conv_bias");

  Frame frame{.final_norm = {"embedding_norm", "token_embd_norm"}};
  frame.eps_key.hf = "norm_eps";
  if (!m.is_gguf()) frame.tied = config.flag(config.either("tie_embedding", "tie_word_embeddings"), true);
  m.bind(frame, [&](LayerBuilder& layer) {
    const auto bind_mixer = [&]() -> Operation {
      if (attends[layer.index()]) return bind_attention(layer, attention);
      return bind_short_conv(layer, taps, conv_bias);
    };
    bind_layer(layer, bind_mixer, feed_forward,
               {.before_mixer = {"operator_norm", "attn_norm"}, .before_mlp = {"ffn_norm", "ffn_norm"}});
  });
}

void load_lfm2(Loader& m) {
  load_lfm2_with(m, {lfm2_mlp(m.is_gguf() ? read_mlp_width(m) : adjusted_width(m.config))});
}

void load_lfm2_moe(Loader& m) {
  const Settings& config = m.config;
  const MlpSettings mlp = lfm2_mlp(read_mlp_width(m));
  ExpertsSettings experts = read_experts(m, mlp, "num_experts", {RoutingRule::sigmoid});
  experts.module = mlp.module;
  if (!m.is_gguf()) {
    experts.rule.normalise = config.is_on("norm_topk_prob");
    experts.rule.sum_offset = 1e-6;
    experts.rule.scale = config.positive("routed_scaling_factor", 1);
    if (config.is_on("use_expert_bias")) experts.selection_bias = {"expert_bias"};
  }
  load_lfm2_with(m, {mlp, experts, read_sparse_layers(m, "num_dense_layers")});
}

}  // namespace

Family lfm2() {
  return {.name = "lfm2",
          .architectures = {"lfm2"},
          .defaults = R"({"num_key_value_heads": 8, "norm_eps": 1e-5, "conv_L_cache": 3})",
          .load = load_lfm2};
}

Family lfm2_moe() {
  return {.name = "lfm2_moe",
          .architectures = {"lfm2moe"},
          .defaults = R"({"num_key_value_heads": 8, "norm_eps": 1e-5, "conv_L_cache": 3,
                          "num_dense_layers": 2, "moe_intermediate_size": 1792, "num_experts": 32,
                          "num_experts_per_tok": 4, "use_expert_bias": true, "norm_topk_prob": true})",
          .load = load_lfm2_moe};
}

}  // namespace firstdiff::loader
