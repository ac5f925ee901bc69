// Laguna: the number of heads differs by layer, attention has a softplus gate, and the router a softcap.
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

std::vector<HeadMap> read_laguna_heads(Loader& m, AttentionSettings& attention) {
  constexpr std::string_view kByLayer = "num_attention_heads_per_layer";
  if (m.is_gguf()) {
    attention.head_size = m.config.size("attention.key_length");
    m.config.ignore({"attention.value_length"});
    return read_gguf_head_maps(m);
  }
  attention = read_heads(m);
  std::vector<HeadMap> maps(m.layer_count(), attention.map);
  for (size_t i = 0; i < maps.size() && m.config.has(kByLayer); ++i)
    maps[i] = checked_head_map(m, kByLayer, m.per_layer(kByLayer)[i], attention.map.sources);
  return maps;
}

void load_laguna(Loader& m) {
  const Settings& config = m.config;
  const MlpSettings mlp = read_mlp(m);
  Decoder d{.feed_forward = {mlp, read_experts(m, mlp, "num_experts", {RoutingRule::sigmoid}),
                             read_sparse_layers(m)}};
  const std::vector<HeadMap> maps = read_laguna_heads(m, d.attention);
  const int head_size = d.attention.head_size;
  // Half of the head turns only by the default of rope_parameters.
  const TwoRopes ropes =
      read_two_ropes(m, head_size, {.theta = 5e5, .fraction = config.has("rope_parameters") ? 1 : 0.5},
                     head_size, {.fraction = 1});
  d.attention.rope = ropes.global;
  d.sliding_rope = ropes.sliding;
  d.attention.qkv_bias = d.attention.out_bias = m.bias("attention_bias");
  d.attention.qk_norm = AttentionSettings::by_head;
  d.attention.gate = {"g_proj", "attn_gate"};
  d.attention.gate_activation = Activation::softplus;
  d.windows = read_windows(m, [&](int layer) { return m.is_gguf() && layer % 4 != 0; });
  d.adjust = [&](const Scope& layer, AttentionSettings& own) {
    own.map = maps[layer.index()];
    own.gate_by_head = m.is_gguf()
                           ? m.weights.stored(layer.full(own.gate) + ".weight").rows() == own.map.heads
                           : config.holds("gating", "true") || config.holds("gating", R"("per-head")");
  };
  if (ExpertsSettings& experts = *d.feed_forward.experts; !m.is_gguf()) {
    m.require({{"moe_apply_router_weight_on_input", "false", "expert weights on the input"}});
    experts.rule.scale = config.positive("moe_routed_scaling_factor", 1);
    experts.rule.softcap = read_softcap(m, {"moe_router_logit_softcapping"});
    if (m.weights.is_from_mlx()) experts.router.hf = "gate.proj|gate";
    experts.selection_bias = {"experts.e_score_correction_bias|gate.e_score_correction_bias"};
    experts.shared = shared_expert(mlp, config.size("shared_expert_intermediate_size"));
    experts.shared->module = "shared_expert.|shared_experts.";
  }
  bind_decoder(m, d);
}

}  // namespace

Family laguna() {
  return {.name = "laguna",
          .architectures = {"laguna"},
          .defaults = R"({"num_key_value_heads": 8, "head_dim": 128, "sliding_window": 512, "gating": true,
                          "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
                          "num_experts": 256, "num_experts_per_tok": 8})",
          .load = load_laguna};
}

}  // namespace firstdiff::loader
