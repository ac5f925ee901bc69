// The settings that change a model's maths, and that are refused unless the family has read them.
// Other unknown keys of config.json are ignored, as transformers ignores them. In a GGUF file, the keys under
// the architecture's name exist to change the model, so an unknown one is refused.
#include <algorithm>
#include <climits>
#include <span>

#include "core/formats/limits.h"
#include "core/model/loader.h"

namespace firstdiff::loader {
namespace {

constexpr Fixed kFixedInConfig[] = {
    {"per_layer_config", "{}", "settings that differ between layers"},
    {"kv_sharing_modes", "null", "a cache that layers share"},
    {"attention_chunk_size", "null", "chunked attention"},
    {"is_causal", "true", "attention to later tokens"},
    {"use_bidirectional_attention", "false", "attention to later tokens"},
    {"dual_chunk_attention_config", "null", "dual chunk attention"},
    {"rope_interleaved", "false", "interleaved rotary pairs"},
    {"rope_traditional", "false", "interleaved rotary pairs"},
    {"no_rope_layers", "null", "layers without rotation"},
    {"alibi", "false", "ALiBi"},
    {"num_experts", "0", "mixture of experts"},
    {"num_local_experts", "0", "mixture of experts"},
    {"n_routed_experts", "0", "mixture of experts"},
    {"num_experts_per_tok", "0", "mixture of experts"},
    {"moe_intermediate_size", "0", "mixture of experts"},
    {"attn_logit_softcapping", "null", "logit softcapping"},
    {"final_logit_softcapping", "null", "logit softcapping"},
    {"query_pre_attn_scalar", "null", "another attention scale"},
    {"attention_multiplier", "null", "another attention scale"},
    {"attention_scale", "null", "another attention scale"},
    {"clip_qkv", "null", "clipped projections"},
    {"embedding_multiplier", "1", "a scaled embedding"},
    {"scale_emb", "1", "a scaled embedding"},
    {"residual_multiplier", "1", "a scaled residual"},
    {"scale_depth", "null", "a scaled residual"},
    {"logits_scaling", "1", "scaled logits"},
    {"logit_scale", "1", "scaled logits"},
};

// To llama.cpp, a factor of 0 is one that is not set.
constexpr Fixed kFixedInGguf[] = {
    {"attention.causal", "true", "attention to later tokens"},
    {"attention.scale", "0", "another attention scale"},
    {"attention.clamp_kqv", "0", "clipped projections"},
    {"attention.max_alibi_bias", "0", "ALiBi"},
    {"rope.scaling.attn_factor", "1", "rotary scaling in a model without RoPE"},
    {"rope.scaling.alpha", "0", "a scaled base for RoPE"},
    {"rope.scaling.yarn_ext_factor", "1", "another blend of YaRN's frequencies", "-1"},
    {"rope.section_order", R"("tyxz")", "another order of the position axes"},
    {"hidden_activation", R"("silu")", "an activation other than SiLU", R"("swish")"},
    {"expert_count", "0", "mixture of experts"},
    {"expert_used_count", "0", "mixture of experts"},
    {"expert_group_count", "0", "experts that are chosen by groups", "1"},
    {"expert_group_used_count", "0", "experts that are chosen by groups", "1"},
    {"expert_gating_func", "1", "expert weights other than a softmax", "0"},
    {"expert_weights_scale", "1", "scaled expert weights", "0"},
    {"leading_dense_block_count", "0", "layers without experts"},
    {"attn_logit_softcapping", "0", "logit softcapping"},
    {"final_logit_softcapping", "0", "logit softcapping"},
    {"embedding_scale", "1", "a scaled embedding", "0"},
    {"residual_scale", "1", "a scaled residual", "0"},
    {"logit_scale", "1", "scaled logits", "0"},
    {"rescale_every_n_layers", "0", "a scaled residual"},
    {"use_parallel_residual", "false", "a mixer and an MLP side by side"},
    {"token_shift_count", "1", "a second token shift"},
};

// Prefixes of keys that leave the logits of a text unchanged, in a family that does not read them.
constexpr std::string_view kInert[] = {
    // Descriptions, and the settings of other uses of the model
    "context_length", "tensor_data_layout", "pooling_type", "vision.", "n_deepstack_layers",
    "rope.dimension_sections",
    // Those of a rotary scaling, a sliding window or a kind of norm that is not in force
    "rope.scaling.original_context_length", "rope.scaling.finetuned", "rope.scaling.yarn_",
    "rope.freq_base_swa", "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon",
    // Those of experts. The tensors tell whether there are any.
    "expert_feed_forward_length", "expert_shared_", "expert_weights_norm"};

// Outside the architecture's name, anybody may add keys, and llama.cpp ignores all but the tokenizer's and
// these.
constexpr std::pair<std::string_view, std::string_view> kRefusedPrefixes[] = {
    {"prism.", "weights that are stored after a Hadamard transform"},
    {"adapter.", "an adapter; merge it into its model first"},
    {"xielu.", "an activation other than SiLU"},
    {"lilicorr.", "a drafting head"},
    {"diffusion.", "a diffusion model"}};

void refuse_outer_keys(const Settings& root) {
  for (const std::string& key : root.unread_keys()) {
    for (const auto& [prefix, feature] : kRefusedPrefixes) {
      if (key.starts_with(prefix)) root.refuse(key, feature);
    }
  }
}

// The type "none" switches the factor off, and a factor of 1 any type.
void refuse_rotary_scaling(const Settings& keys) {
  constexpr std::string_view kType = "rope.scaling.type", kFeature = "rotary scaling in a model without RoPE";
  if (keys.is_read(kType)) return;
  const std::string type = keys.text(kType, "linear");
  if (type != "none" && type != "linear" && (type != "yarn" || !keys.holds("rope.scaling.factor", "1")))
    keys.refuse(kType, kFeature);
  for (const char* key : {"rope.scaling.factor", "rope.scale_linear"}) {
    if (keys.has(key) && type != "none") keys.require({key, "1", kFeature, "0"});
  }
}

// A window that is as long as the model's context never leaves a token out.
void refuse_gguf_window(const Settings& keys) {
  constexpr std::string_view kOwnBase = "rope.freq_base_swa";
  const bool slides = keys.is_read("attention.sliding_window"), has_two_ropes = keys.is_read(kOwnBase);
  const int window = keys.integer("attention.sliding_window", 0, INT_MAX, 0);
  if (slides && window > 0 && !has_two_ropes && keys.has(kOwnBase) &&
      keys.number(kOwnBase) != keys.number("rope.freq_base", 10000))
    keys.refuse(kOwnBase, "another base for the sliding layers in this family");
  if (slides) return;
  if (window > 0 && window < keys.integer("context_length", 0, INT_MAX, INT_MAX))
    keys.refuse("attention.sliding_window", "sliding-window attention");
}

void require_fixed(const Settings& settings, std::span<const Fixed> all) {
  for (const Fixed& fixed : all) {
    if (!settings.is_read(fixed.key) && settings.states(fixed.key)) settings.require(fixed);
  }
}

void refuse_unread_keys(const Settings& keys) {
  for (const std::string& key : keys.unread_keys()) {
    if (std::ranges::none_of(kInert, [&](std::string_view inert) { return key.starts_with(inert); })) {
      keys.refuse(key, "an unknown setting");
    }
  }
}

}  // namespace

void refuse_in_config(const Settings& config) {
  require_fixed(config, kFixedInConfig);
  if (config.is_null("is_causal")) {
    config.unsupported(
        "is_causal", "= null is not supported (transformers takes it for false: attention to later tokens)");
  }
  for (const char* key : {"hidden_act", "hidden_activation", "output_gate_type"}) {
    if (config.is_read(key) || !config.states(key)) continue;
    const std::string activation = config.text(key, "silu");
    if (activation != "silu" && activation != "swish") config.refuse(key, "an activation other than SiLU");
  }
}

void refuse_in_gguf(const Settings& root, const Settings& keys) {
  require_fixed(keys, kFixedInGguf);
  refuse_outer_keys(root);
  refuse_rotary_scaling(keys);
  refuse_gguf_window(keys);
  const int hidden = keys.size("embedding_length");
  if (keys.size("embedding_length_out", hidden) != hidden)
    keys.refuse("embedding_length_out", "a projection of the output");
  if (constexpr std::string_view kRotates = "attention.rope_pattern";
      !keys.is_read(kRotates) && keys.has(kRotates)) {
    const int blocks = keys.integer("block_count", 1, limits::kLayers);
    if (keys.flags_per_layer(kRotates, blocks) != std::vector(blocks, true))
      keys.refuse(kRotates, "layers without rotation");
  }
  refuse_unread_keys(keys);
}

}  // namespace firstdiff::loader
