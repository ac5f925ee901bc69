// Falcon-H1: Mamba-2 and attention side by side in every layer, and a multiplier on most projections.
// llama.cpp's converter folds those into the weights, and mlx-lm's most of them.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

template <size_t kCount>
std::array<double, kCount> read_multipliers(const Settings& config, std::string_view key) {
  const Parameters values = config.has(key) ? config.numbers(key) : Parameters(kCount, 1);
  if (values.size() != kCount || !std::ranges::all_of(values, [](double x) { return std::isnormal(x); }))
    config.fail(key, fmt::format("must be a list of {} numbers other than 0", kCount));
  std::array<double, kCount> result{};
  std::ranges::copy(values, result.begin());
  return result;
}

Mamba2Settings read_falcon_mamba(const Loader& m) {
  const Settings& config = m.config;
  if (m.is_gguf()) {
    Mamba2Settings mamba = read_mamba2(m);
    if (!m.weights.has("blk.0.ssm_norm.weight")) mamba.gating = Mamba2::gate_alone;
    return mamba;
  }
  Mamba2Settings mamba =
      read_mamba2(m, config.is_set("mamba_d_ssm") ? std::optional(config.size("mamba_d_ssm")) : std::nullopt);
  mamba.out_bias = m.bias("projectors_bias");
  mamba.gating = !config.is_on("mamba_rms_norm")          ? Mamba2::gate_alone
                 : config.is_on("mamba_norm_before_gate") ? Mamba2::norm_then_gate
                                                          : Mamba2::gate_then_norm;
  mamba.input_scale = config.positive("ssm_in_multiplier", 1);
  mamba.part_scales = read_multipliers<5>(config, "ssm_multipliers");
  mamba.output_scale = config.positive("ssm_out_multiplier", 1);
  return mamba;
}

// mlx-lm folds in neither key_multiplier nor, for v, attention_in_multiplier, so those two remain. A tied
// head has the embedding's multiplier in its weights.
void leave_out_folded(const Loader& m, Mamba2Settings& mamba, AttentionSettings& attention, MlpSettings& mlp,
                      Frame& frame) {
  for (const char* key : {"attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"})
    m.require({{key, "false", "mlx-lm's converter scales the weights, but not their biases"}});
  mamba.input_scale = mamba.output_scale = mlp.gate_scale = mlp.output_scale = attention.output_scale = 1;
  mamba.part_scales.fill(1);
  attention.value_weight_scale = std::exchange(attention.input_scale, 1);
  frame.logit_scale = m.weights.has("lm_head.weight") ? 1 : frame.logit_scale / frame.embedding_scale;
  frame.embedding_scale = 1;
}

void load_falcon_h1(Loader& m) {
  const Settings& config = m.config;
  Mamba2Settings mamba = read_falcon_mamba(m);
  AttentionSettings attention = read_attention(m);
  attention.input_scale = config.positive("attention_in_multiplier", 1);
  attention.key_scale = config.positive("key_multiplier", 1);
  attention.output_scale = config.positive("attention_out_multiplier", 1);
  const auto [of_gate, of_down] = read_multipliers<2>(config, "mlp_multipliers");
  MlpSettings mlp{.width = read_mlp_width(m),
                  .bias = m.bias("mlp_bias"),
                  .gate_scale = of_gate,
                  .output_scale = of_down,
                  .module = "feed_forward."};

  Frame frame{.layers = m.layer_count(),
              .embedding_scale = config.positive("embedding_multiplier", 1),
              .logit_scale = config.positive("lm_head_multiplier", 1),
              .folds_scales = true,
              .final_norm = {"final_layernorm", "output_norm"}};
  if (m.weights.had_moved_taps()) leave_out_folded(m, mamba, attention, mlp, frame);
  m.bind(frame, [&](LayerBuilder& layer) {
    layer.begin_mixer();
    layer.add(bind_mamba2(layer, mamba));
    layer.add(bind_attention(layer, attention));
    layer.begin_mlp({"pre_ff_layernorm", "ffn_norm"});
    layer.add(bind_mlp(layer, mlp));
  });
}

}  // namespace

Family falcon_h1() {
  return {.name = "falcon_h1",
          .architectures = {"falcon-h1"},
          .defaults = R"({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "mamba_d_ssm": 1024,
                          "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_conv_bias": true,
                          "mamba_norm_before_gate": true})",
          .load = load_falcon_h1};
}

}  // namespace firstdiff::loader
