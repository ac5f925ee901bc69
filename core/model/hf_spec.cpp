// Reads config.json, with the defaults of transformers.
#include <fmt/core.h>

#include <algorithm>
#include <climits>

#include "core/formats/limits.h"
#include "core/model/spec.h"
#include "core/text.h"

namespace firstdiff::loader {
namespace {

constexpr Fixed kFixed[] = {
    {"quantization_config", "null", "quantised safetensors"},
    {"quantization", "null", "quantised safetensors"},
    {"compression_config", "null", "quantised safetensors"},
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

void refuse_unimplemented(const Settings& config, const Family& family) {
  require_fixed(config, family, kFixed, family.hf_fixed);
  if (config.is_null("is_causal"))
    config.fail("is_causal",
                "= null is not supported (transformers takes it for false: attention to later tokens)");
  for (const char* key : {"hidden_act", "hidden_activation", "output_gate_type"}) {
    const std::string activation = config.text(key, "silu");
    if (activation != "silu" && activation != "swish") config.refuse(key, "an activation other than SiLU");
  }
}

// A window that is as long as the model's context never leaves a token out.
std::optional<int> read_window(const Settings& config, const Family& family, int layers) {
  if (config.has("layer_types") ||
      (!family.layer_types_alias.empty() && config.has(family.layer_types_alias)))
    return {};
  const bool switched = family.sliding == Sliding::by_switch && config.flag("use_sliding_window", false) &&
                        !config.is_null("sliding_window") &&
                        config.integer("max_window_layers", 0, INT_MAX, 28) < layers;
  if (!switched && (family.sliding != Sliding::by_window || !config.has("sliding_window"))) return {};
  const int window = config.integer("sliding_window", 1, INT_MAX, 4096);
  if (window >= config.integer("max_position_embeddings", 1, INT_MAX, INT_MAX)) return {};
  if (switched) config.refuse("use_sliding_window", "sliding-window attention");
  return window;
}

std::vector<MixerKind> read_layers(const Settings& config, const Family& family) {
  const int count = config.integer("num_hidden_layers", 1, limits::kLayers);
  const bool aliased = !family.layer_types_alias.empty() && config.has(family.layer_types_alias);
  const std::string_view key = aliased ? family.layer_types_alias : "layer_types";
  if (!config.has(key)) {
    const int interval = family.attention_interval;
    return layer_pattern(count, family.mixer,
                         interval > 0 ? config.size("full_attention_interval", interval) : 0);
  }
  std::vector<MixerKind> layers;
  for (const std::string& type : config.texts(key)) {
    const bool attends = type == "full_attention" || type == "attention";
    if (!attends && std::ranges::count(family.mixer_types, type) == 0) {
      config.fail(key, fmt::format("has {}, which is not supported in {}", quote(type), family.name));
    }
    // A family that replaces every attention keeps its parent's name for the layer.
    layers.push_back(attends && !family.mixer_types.empty() ? MixerKind::attention : family.mixer);
  }
  if (std::ssize(layers) != count) {
    config.fail(key, fmt::format("has {} entries, but num_hidden_layers is {}", layers.size(), count));
  }
  return layers;
}

// A model that is saved without its head class has no "model." in its names.
std::vector<std::string> body_prefixes(const Family& family, bool nested) {
  if (family.text_type.empty()) return {"model.", ""};
  if (nested) return {"model.language_model.", "model.", "language_model.", ""};
  return {"model.", "model.language_model.", "language_model.", ""};
}

}  // namespace

Spec hf_spec(const Settings& root) {
  const Family& family = hf_family(root);
  const bool nested = !family.text_type.empty() && root.has("text_config");
  const Settings config = nested ? root.object("text_config") : root;
  if (nested && config.text("model_type", family.text_type) != family.text_type) {
    config.refuse("model_type", fmt::format("a text model other than {}", family.text_type));
  }
  refuse_unimplemented(root, family);
  refuse_unimplemented(config, family);

  // transformers' class with vision reads the outer flag, and the one for text the inner.
  const bool tied = root.flag("tie_word_embeddings", false) || config.flag("tie_word_embeddings", false);
  Spec spec{.family = &family,
            .layers = read_layers(config, family),
            .hidden = config.size("hidden_size"),
            .vocab = config.size("vocab_size"),
            .eps = config.positive("rms_norm_eps", 1e-6),
            .norm_offset = family.hf_norm_offset,
            .own_head = presence(!tied),
            .qkv_bias = read_bias(config, family.qkv_bias),
            .out_bias = read_bias(config, family.out_bias),
            .mlp_bias = read_bias(config, family.mlp_bias),
            .prefixes = body_prefixes(family, nested),
            .skipped = {family.hf_skipped.begin(), family.hf_skipped.end()}};
  spec.window = read_window(config, family, static_cast<int>(spec.layers.size()));
  for (const Reader read : family.hf_readers) read(config, spec);
  return spec;
}

}  // namespace firstdiff::loader
