// ERNIE 4.5 MoE: interleaved rotary pairs, and softmax scores with a selection bias.
#include "core/formats/limits.h"
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

void load_ernie4_5_moe(Loader& m) {
  const Settings& config = m.config;
  Decoder d{read_attention(m, {.theta = 5e5, .pairs = RopeRule::interleaved}), {read_mlp(m)}};
  MlpSettings& mlp = d.feed_forward.mlp;
  d.attention.qkv_bias = d.attention.out_bias = d.frame.head_bias = mlp.bias = m.bias("use_bias");
  ExpertsSettings& experts =
      d.feed_forward.experts.emplace(read_experts(m, mlp, "moe_num_experts", {}, "moe_k"));
  if (!m.is_gguf()) {
    // The chosen scores' sum is raised to this, which a softmax of sane logits never needs.
    if (config.number("moe_norm_min", 0) > 1e-9)
      config.refuse("moe_norm_min", "a floor on the sum of the weights");
    experts.selection_bias = {"moe_statics.e_score_correction_bias|gate.moe_statics.e_score_correction_bias"};
    if (m.weights.is_from_mlx()) experts.selection_bias = {};  // mlx-lm drops it
    experts.selection_bias_shape = {1, experts.count};
    if (const int64_t shared = config.integer("moe_num_shared_experts", 0, limits::kSize); shared > 0)
      experts.shared = shared_expert(mlp, shared * experts.routed.width);
    const int first = config.integer("moe_layer_start_index", 0, limits::kLayers, 1),
              last = config.integer("moe_layer_end_index", -1, limits::kLayers, -1),
              step = config.size("moe_layer_interval", 1);
    d.feed_forward.is_sparse = [=](int i) {
      return (i + 1) % step == 0 && i >= first && (last < 0 || i <= last);
    };
  }
  d.frame.skipped = {"model.mtp_"};
  bind_decoder(m, d);
}

}  // namespace

Family ernie4_5_moe() {
  return {.name = "ernie4_5_moe",
          .architectures = {"ernie4_5-moe"},
          .defaults = R"({"num_key_value_heads": 4, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
                          "moe_intermediate_size": 1536, "moe_num_experts": 64, "moe_k": 6,
                          "moe_num_shared_experts": 2})",
          .load = load_ernie4_5_moe};
}

}  // namespace firstdiff::loader
