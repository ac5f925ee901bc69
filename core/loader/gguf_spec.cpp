// Reads the keys of a GGUF file. Those under the architecture's name exist to change the model, so one
// that is unknown here is refused.
#include <fmt/core.h>

#include <algorithm>

#include "core/formats/limits.h"
#include "core/loader/spec.h"

namespace firstdiff::loader {
namespace {

constexpr Fixed kFixedInGguf[] = {
    {"attention.sliding_window", "0", "sliding-window attention"},
    {"attention.causal", "true", "attention to later tokens"},
    {"attention.scale", "0", "another attention scale"},
    {"attention.clamp_kqv", "0", "clipped projections"},
    {"attention.max_alibi_bias", "0", "ALiBi"},
    {"rope.scaling.type", "\"none\"", "rotary scaling other than rope_freqs"},
    {"rope.scaling.factor", "1", "rotary scaling other than rope_freqs"},
    {"rope.scaling.attn_factor", "1", "rotary scaling other than rope_freqs"},
    {"rope.scale_linear", "1", "rotary scaling other than rope_freqs"},
    {"expert_count", "0", "mixture of experts"},
    {"expert_used_count", "0", "mixture of experts"},
    {"attn_logit_softcapping", "0", "logit softcapping"},
    {"final_logit_softcapping", "0", "logit softcapping"},
    {"embedding_scale", "1", "a scaled embedding"},
    {"residual_scale", "1", "a scaled residual"},
    {"logit_scale", "1", "scaled logits"},
    {"rescale_every_n_layers", "0", "a scaled residual"},
    {"use_parallel_residual", "false", "a mixer and an MLP side by side"},
    {"token_shift_count", "1", "a second token shift"},
};

// Prefixes of keys that leave the logits of a text unchanged.
constexpr std::string_view kInert[] = {"context_length",
                                       "rope.dimension_sections",
                                       "rope.scaling.original_context_length",
                                       "rope.scaling.finetuned",
                                       "pooling_type",
                                       "vision."};

void refuse_unread(const Settings& keys) {
  for (const std::string& key : keys.unread_keys()) {
    if (std::ranges::none_of(kInert, [&](std::string_view inert) { return key.starts_with(inert); })) {
      keys.refuse(key, "an unknown setting");
    }
  }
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

  Spec spec{.family = &family,
            .hidden = keys.size("embedding_length"),
            .eps = keys.positive(family.layer_norm ? "attention.layer_norm_epsilon"
                                                   : "attention.layer_norm_rms_epsilon"),
            .qkv_bias = bias_of(family.qkv_bias),
            .out_bias = bias_of(family.out_bias),
            .mlp_bias = bias_of(family.mlp_bias),
            .skipped = {"v.", "mm.", "mtp."}};
  if (keys.has("vocab_size")) spec.vocab = keys.size("vocab_size");
  read_layers(keys, spec);
  for (const Reader read : family.gguf_readers) read(keys, spec);
  refuse_unread(keys);
  return spec;
}

}  // namespace firstdiff::loader
