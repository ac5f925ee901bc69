// Reads the keys of a GGUF file. Those under the architecture's name exist to change the model, so one
// that is unknown here is refused.
#include <fmt/core.h>

#include <algorithm>
#include <climits>

#include "core/formats/limits.h"
#include "core/model/spec.h"

namespace firstdiff::loader {
namespace {

// To llama.cpp, a factor of 0 is one that is not set.
constexpr Fixed kFixedInGguf[] = {
    {"attention.causal", "true", "attention to later tokens"},
    {"attention.scale", "0", "another attention scale"},
    {"attention.clamp_kqv", "0", "clipped projections"},
    {"attention.max_alibi_bias", "0", "ALiBi"},
    {"rope.scaling.attn_factor", "1", "rotary scaling other than rope_freqs"},
    {"rope.scaling.alpha", "0", "rotary scaling other than rope_freqs"},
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
    "rope.scaling.original_context_length", "rope.scaling.finetuned", "rope.scaling.yarn_beta_",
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

void refuse_unread(const Settings& keys) {
  for (const std::string& key : keys.unread_keys()) {
    if (std::ranges::none_of(kInert, [&](std::string_view inert) { return key.starts_with(inert); })) {
      keys.refuse(key, "an unknown setting");
    }
  }
}

// The type "none" switches the factor off, and a factor of 1 any type.
void refuse_rotary_scaling(const Settings& keys) {
  constexpr std::string_view kType = "rope.scaling.type", kFeature = "rotary scaling other than rope_freqs";
  const std::string type = keys.text(kType, "linear");
  if (type != "none" && type != "linear" && (type != "yarn" || !keys.holds("rope.scaling.factor", "1")))
    keys.refuse(kType, kFeature);
  for (const char* key : {"rope.scaling.factor", "rope.scale_linear"}) {
    if (keys.has(key) && type != "none") keys.require({key, "1", kFeature, "0"});
  }
}

// A window that is as long as the model's context never leaves a token out.
void refuse_gguf_window(const Settings& keys) {
  const int window = keys.integer("attention.sliding_window", 0, INT_MAX, 0);
  if (window > 0 && window < keys.integer("context_length", 0, INT_MAX, INT_MAX))
    keys.refuse("attention.sliding_window", "sliding-window attention");
}

// The last blocks may be a draft head, which predicts further tokens and is not run.
void read_layers(const Settings& keys, Spec& spec) {
  const Family& family = *spec.family;
  const int blocks = keys.integer("block_count", 1, limits::kLayers);
  const int count = blocks - keys.integer("nextn_predict_layers", 0, blocks - 1, 0);
  const int interval = family.attention_interval;
  spec.layers =
      layer_pattern(count, family.mixer, interval > 0 ? keys.size("full_attention_interval", interval) : 0);
  if (family.gguf_marks_layers) {
    std::ranges::transform(keys.per_layer(kGgufKvHeads, count), spec.layers.begin(),
                           [&](int heads) { return heads > 0 ? MixerKind::attention : family.mixer; });
  }
  // The list wins over the interval. A family that has no interval goes by its other keys, so it must agree.
  if (constexpr std::string_view kRecurrent = "attention.recurrent_layers"; keys.has(kRecurrent)) {
    const std::vector<bool> recurrent = keys.flags_per_layer(kRecurrent, blocks);
    for (int i = 0; i < count; ++i) {
      if (interval > 0) spec.layers[i] = recurrent[i] ? family.mixer : MixerKind::attention;
      if (recurrent[i] == (spec.layers[i] == MixerKind::attention))
        keys.refuse(kRecurrent, fmt::format("the other settings give layer {} another mixer", i));
    }
  }
  if (constexpr std::string_view kRotates = "attention.rope_pattern"; keys.has(kRotates)) {
    if (keys.flags_per_layer(kRotates, blocks) != std::vector(blocks, true))
      keys.refuse(kRotates, "layers without rotation");
  }
  for (int i = count; i < blocks; ++i)
    spec.skipped.push_back(fmt::format("{}.{}.", family.names.layer.gguf, i));
}

Presence bias_of(const BiasRule& rule) {
  return rule.key.empty() ? presence(rule.usual) : Presence::as_stored;
}

}  // namespace

Spec gguf_spec(const Settings& root) {
  const Family& family = gguf_family(root);
  const Settings keys = root.with_prefix(fmt::format("{}.", family.architecture));
  require_fixed(keys, family, kFixedInGguf, family.gguf_fixed);
  refuse_outer_keys(root);
  refuse_rotary_scaling(keys);
  refuse_gguf_window(keys);

  Spec spec{.family = &family,
            .hidden = keys.size("embedding_length"),
            .eps = keys.positive(family.layer_norm ? "attention.layer_norm_epsilon"
                                                   : "attention.layer_norm_rms_epsilon"),
            .qkv_bias = bias_of(family.qkv_bias),
            .out_bias = bias_of(family.out_bias),
            .mlp_bias = bias_of(family.mlp_bias),
            .skipped = {"v.", "mm.", "mtp."}};
  if (keys.has("vocab_size")) spec.vocab = keys.size("vocab_size");
  if (keys.size("embedding_length_out", spec.hidden) != spec.hidden)
    keys.refuse("embedding_length_out", "a projection of the output");
  read_layers(keys, spec);
  for (const Reader read : family.gguf_readers) read(keys, spec);
  refuse_unread(keys);
  return spec;
}

}  // namespace firstdiff::loader
