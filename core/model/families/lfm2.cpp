// LFM2: a gated short convolution in most layers, attention in the rest, and settings with names of their
// own.
#include <fmt/core.h>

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

void load_lfm2(Loader& m) {
  const Settings& config = m.config;
  const std::vector<bool> attends = read_lfm2_attention_layers(m);
  AttentionSettings attention = read_heads(m, true);
  attention.rope = read_rope(m, attention.head_size, {.theta = 1e6});
  attention.qk_norm = true;
  attention.out.hf = "out_proj";
  attention.q_norm.hf = "q_layernorm";
  attention.k_norm.hf = "k_layernorm";
  const MlpSettings mlp{.width = m.is_gguf() ? read_mlp_width(m) : adjusted_width(config),
                        .module = "feed_forward.",
                        .gate = {"w1", "ffn_gate"},
                        .up = {"w3", "ffn_up"},
                        .down = {"w2", "ffn_down"}};
  const int taps = config.taps(m.key({"conv_L_cache", "shortconv.l_cache"}));
  const Presence conv_bias = m.is_gguf() ? Presence::absent : m.bias("conv_bias");

  Frame frame{.final_norm = {"embedding_norm", "token_embd_norm"}};
  frame.eps_key.hf = "norm_eps";
  if (!m.is_gguf()) frame.tied = config.flag(config.either("tie_embedding", "tie_word_embeddings"), true);
  m.bind(frame, [&](LayerBuilder& layer) {
    layer.begin_mixer({"operator_norm", "attn_norm"});
    if (attends[layer.index()]) {
      layer.add(bind_attention(layer, attention));
    } else {
      layer.add(bind_short_conv(layer, taps, conv_bias));
    }
    layer.begin_mlp({"ffn_norm", "ffn_norm"});
    layer.add(bind_mlp(layer, mlp));
  });
}

}  // namespace

Family lfm2() {
  return {.name = "lfm2",
          .architectures = {"lfm2"},
          .defaults = R"({"num_key_value_heads": 8, "norm_eps": 1e-5, "conv_L_cache": 3})",
          .load = load_lfm2};
}

}  // namespace firstdiff::loader
