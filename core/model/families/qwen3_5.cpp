// Qwen3.5: a gated delta net in most layers and gated attention in the rest, each followed by an MLP or, in
// qwen3_5_moe, by experts. Qwen3-Next is the latter, with some of the delta net's projections fused.
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

std::vector<bool> read_qwen3_5_attention_layers(Loader& m) {
  constexpr std::string_view kRecurrent = "attention.recurrent_layers";
  const Settings& config = m.config;
  std::vector<bool> attends(m.layer_count());
  const std::vector<std::string> types = m.layer_types({"linear_attention"});
  const int interval = types.empty() ? config.size("full_attention_interval", 4) : 1;
  if (m.is_gguf() && config.has(kRecurrent)) {  // the list wins over the interval
    attends = config.flags_per_layer(kRecurrent, config.size("block_count"));
    attends.flip();
    return attends;
  }
  for (int i = 0; i < std::ssize(attends); ++i)
    attends[i] = types.empty() ? (i + 1) % interval == 0 : types[i] == "full_attention";
  return attends;
}

ScanSizes read_delta_net(const Loader& m) {
  const Settings& config = m.config;
  if (m.is_gguf()) return read_gguf_scan(config);
  const HeadMap map{config.size("linear_num_value_heads", 32), config.size("linear_num_key_heads", 16)};
  config.require_multiple("linear_num_value_heads", map.heads, "linear_num_key_heads", map.sources);
  return {map, config.size("linear_key_head_dim", 128), config.size("linear_value_head_dim", 128),
          config.taps("linear_conv_kernel_dim", 4)};
}

void load_qwen3_5_with(Loader& m, const FeedForward& feed_forward, bool is_next = false) {
  if (!m.is_gguf()) m.require({{"attn_output_gate", "true", "attention without its gate"}});
  const std::vector<bool> attends = read_qwen3_5_attention_layers(m);
  AttentionSettings attention = read_attention(m, {.fraction = 0.25});
  attention.qk_norm = AttentionSettings::by_head;
  attention.gated = true;
  ScanSizes delta_net = read_delta_net(m);
  // The converter reorders Qwen3.5's value heads, so that j reads key head j mod Hk.
  delta_net.map.tiled = m.is_gguf() && !is_next;
  m.legacy.delta_key_size = delta_net.key_size;
  m.legacy.tiled = delta_net.map.tiled;

  // llama.cpp's converter adds the offset in, and so does mlx-lm's when it moves the convolutions' taps.
  const Frame frame{.norm_offset = m.is_gguf() || m.weights.had_moved_taps() ? 0.0 : 1.0,
                    .skipped = {"visual.", "model.visual.", "model.language_model.visual.", "mtp.",
                                "language_model.mtp.", "model.mtp.", "model.language_model.mtp."}};
  m.bind(frame, [&](LayerBuilder& layer) {
    const auto bind_mixer = [&]() -> Operation {
      if (attends[layer.index()]) return bind_attention(layer, attention);
      return bind_delta_net(layer, delta_net, is_next);
    };
    bind_layer(layer, bind_mixer, feed_forward,
               {.before_mlp = {"post_attention_layernorm", "post_attention_norm"}});
  });
}

void load_qwen3_5(Loader& m) { load_qwen3_5_with(m, {{.width = read_mlp_width(m)}}); }

void add_gated_shared_expert(const Loader& m, ExpertsSettings& experts) {
  experts.shared = shared_expert(
      {}, m.config.size(m.key({"shared_expert_intermediate_size", "expert_shared_feed_forward_length"})));
  experts.shared->module = "shared_expert.";
  experts.shared_gate = {"shared_expert_gate", "ffn_gate_inp_shexp"};
}

void load_qwen3_next(Loader& m) {
  FeedForward feed_forward = read_qwen_experts(m, {.width = read_mlp_width(m)});
  add_gated_shared_expert(m, feed_forward.experts.value());
  load_qwen3_5_with(m, feed_forward, true);
}

void load_qwen3_5_moe(Loader& m) {
  m.require(
      {{m.key({"norm_topk_prob", "expert_weights_norm"}), "true", "expert weights that do not sum to 1"}});
  if (m.is_gguf()) {
    m.config.ignore({"feed_forward_length"});  // of a dense MLP, which no layer has
  } else {
    m.require({{"mlp_only_layers", "[]", "layers without experts"},
               {"decoder_sparse_step", "1", "layers without experts"}});
  }
  ExpertsSettings experts = read_expert_counts(m, "num_experts");
  experts.routed.width = m.config.size(m.key({"moe_intermediate_size", "expert_feed_forward_length"}));
  experts.storage = ExpertsSettings::stacked;
  add_gated_shared_expert(m, experts);
  load_qwen3_5_with(m, {{}, experts});
}

}  // namespace

Family qwen3_5() {
  return {.name = "qwen3_5",
          .text_type = "qwen3_5_text",
          .architectures = {"qwen35"},
          .defaults = R"({"num_key_value_heads": 4, "head_dim": 256})",
          .load = load_qwen3_5};
}

Family qwen3_5_moe() {
  return {
      .name = "qwen3_5_moe",
      .text_type = "qwen3_5_moe_text",
      .architectures = {"qwen35moe"},
      .defaults = R"({"num_key_value_heads": 2, "head_dim": 256, "num_experts": 256, "num_experts_per_tok": 8,
                          "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})",
      .load = load_qwen3_5_moe};
}

Family qwen3_next() {
  return {.name = "qwen3_next",
          .architectures = {"qwen3next"},
          .defaults = R"({"intermediate_size": 5632, "num_key_value_heads": 2, "head_dim": 256,
                          "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
                          "shared_expert_intermediate_size": 512, "norm_topk_prob": true})",
          .load = load_qwen3_next};
}

}  // namespace firstdiff::loader
