// DeepSeek V3: latent attention, and after a few dense layers, experts that are chosen in groups.
// GLM-4.7-Flash differs only in its defaults. Mistral Small 4 has softmax scores without a selection bias.
#include <fmt/format.h>

#include <climits>

#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

void load_latent(Loader& m, bool is_mistral) {
  const Settings& config = m.config;
  LatentSettings attention = read_latent_sizes(m);
  RopeRule rule{
      .pairs = m.is_gguf() || config.is_on("rope_interleave") ? RopeRule::interleaved : RopeRule::halves,
      .grows = is_mistral};
  // Mistral gives the rotary channels as a share of the whole head.
  const int head_size = attention.rotary_size + (is_mistral && !m.is_gguf() ? attention.own_size : 0);
  if (is_mistral) rule.fraction = static_cast<double>(attention.rotary_size) / head_size;
  attention.rope = read_rope(m, head_size, rule);
  if (2 * std::ssize(attention.rope.rope.frequencies) != attention.rotary_size)
    config.fail("qk_rope_head_dim", "is not the width that partial_rotary_factor gives");
  if (m.is_gguf() && is_mistral) {
    attention.rope.original_context =
        config.integer("attention.temperature_length", 1, INT_MAX, attention.rope.original_context);
  }

  m.require({{"moe_layer_freq", "1", "dense layers among those with experts"}});
  const MlpSettings mlp = read_mlp(m);
  ExpertsSettings experts = read_deepseek_experts(m, mlp);
  // The converter may leave the function out. Only sigmoid scores come with a selection bias.
  const bool is_biased =
      m.is_gguf() ? m.weights.has(fmt::format("blk.{}.exp_probs_b.bias", m.layer_count() - 1)) : !is_mistral;
  if (!is_biased && !config.has("expert_gating_func")) experts.rule.scores = RoutingRule::softmax;
  if (!is_biased) experts.selection_bias.hf = {};
  if (is_mistral) experts.storage = ExpertsSettings::stacked;
  const FeedForward feed_forward{mlp, experts, read_sparse_layers(m)};

  m.bind({}, [&](LayerBuilder& layer) {
    bind_layer(
        layer, [&] { return bind_latent_attention(layer, attention); }, feed_forward);
  });
}

void load_deepseek_v3(Loader& m) { load_latent(m, false); }
void load_mistral4(Loader& m) { load_latent(m, true); }

}  // namespace

Family deepseek_v3() {
  return {.name = "deepseek_v3",
          .architectures = {"deepseek2"},
          .defaults = R"({"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
                          "num_hidden_layers": 61, "num_attention_heads": 128,
                          "max_position_embeddings": 4096, "q_lora_rank": 1536, "kv_lora_rank": 512,
                          "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
                          "rope_interleave": true, "first_k_dense_replace": 3, "moe_intermediate_size": 2048,
                          "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
                          "n_group": 8, "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
                          "num_nextn_predict_layers": 1})",
          .load = load_deepseek_v3};
}

Family glm4_moe_lite() {
  return {.name = "glm4_moe_lite",
          .defaults = R"({"rms_norm_eps": 1e-5, "q_lora_rank": 768, "kv_lora_rank": 512,
                          "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
                          "rope_interleave": true, "moe_intermediate_size": 1536, "n_routed_experts": 64,
                          "num_experts_per_tok": 4, "n_shared_experts": 1, "norm_topk_prob": true,
                          "routed_scaling_factor": 1.8, "num_nextn_predict_layers": 1})",
          .load = load_deepseek_v3};
}

Family mistral4() {
  return {.name = "mistral4",
          .architectures = {"mistral4"},
          .defaults = R"({"vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 12288,
                          "num_hidden_layers": 36, "num_attention_heads": 32,
                          "max_position_embeddings": 1048576, "q_lora_rank": 1024, "kv_lora_rank": 256,
                          "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128,
                          "rope_interleave": true, "first_k_dense_replace": 0, "moe_intermediate_size": 2048,
                          "n_routed_experts": 128, "num_experts_per_tok": 4, "n_shared_experts": 1,
                          "norm_topk_prob": true, "rope_parameters": {"type": "yarn", "rope_theta": 10000.0,
                          "factor": 128, "original_max_position_embeddings": 8192, "mscale": 1,
                          "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}})",
          .load = load_mistral4};
}

}  // namespace firstdiff::loader
