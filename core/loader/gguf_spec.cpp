// Reads the keys of a GGUF file. Those under the architecture's name exist to change the model, so one
// that is unknown here is refused.
#include <fmt/core.h>

#include <algorithm>

#include "core/formats/limits.h"
#include "core/loader/spec.h"

namespace firstdiff::loader {
namespace {

constexpr Fixed kFixed[] = {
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
  const bool hybrid = family.attention_interval > 0;
  spec.layers = layer_pattern(count, family.mixer,
                              hybrid ? keys.size("full_attention_interval", family.attention_interval) : 0);
  for (int i = count; i < blocks; ++i)
    spec.skipped.push_back(fmt::format("{}.{}.", family.names.layer.gguf, i));
}

HeadMap read_map(const Settings& keys, int heads) {
  const HeadMap map{heads, keys.uniform_size("attention.head_count_kv", heads)};
  keys.require_multiple("attention.head_count", heads, "attention.head_count_kv", map.sources);
  return map;
}

void read_attention(const Settings& keys, Spec& spec) {
  spec.map = read_map(keys, keys.uniform_size("attention.head_count"));
  if (!keys.has("attention.key_length")) {
    keys.require_multiple("embedding_length", spec.hidden, "attention.head_count", spec.map.heads);
  }
  spec.head_size = keys.size("attention.key_length", spec.hidden / spec.map.heads);
  if (keys.size("attention.value_length", spec.head_size) != spec.head_size) {
    keys.refuse("attention.value_length", "keys and values of different sizes");
  }

  constexpr std::string_view kWidth = "rope.dimension_count";
  spec.rope = {keys.integer(kWidth, 1, spec.head_size, spec.head_size),
               keys.positive("rope.freq_base", 10000), spec.family->gguf_interleaves_rope};
  if (spec.rope.width != spec.head_size && spec.family->rotary_fraction == 1) {
    keys.refuse(kWidth, fmt::format("partial rotation in {}", spec.family->name));
  }
  if (spec.rope.width % 2 != 0) keys.fail(kWidth, fmt::format("({}) must be even", spec.rope.width));
}

// The converter reorders the value heads, so that head j reads key head j mod Hk.
DeltaNetSpec read_delta_net(const Settings& keys) {
  const HeadMap map{keys.size("ssm.time_step_rank"), keys.size("ssm.group_count"), /*tiled=*/true};
  keys.require_multiple("ssm.time_step_rank", map.heads, "ssm.group_count", map.sources);
  const int inner = keys.size("ssm.inner_size");
  keys.require_multiple("ssm.inner_size", inner, "ssm.time_step_rank", map.heads);
  return {map, keys.size("ssm.state_size"), inner / map.heads,
          keys.integer("ssm.conv_kernel", 2, limits::kSize)};
}

void read_rwkv6(const Settings& keys, Spec& spec) {
  spec.head_size = keys.size("wkv.head_size");
  keys.require_multiple("embedding_length", spec.hidden, "wkv.head_size", spec.head_size);
  spec.map = read_map(keys, spec.hidden / spec.head_size);
  const int stated = keys.integer("attention.head_count", 0, limits::kSize, 0);
  if (stated != 0 && stated != spec.map.heads) {
    keys.refuse("attention.head_count", "RWKV heads that do not add up to embedding_length");
  }
  spec.rwkv6 = {keys.size("time_mix_extra_dim"), keys.size("time_decay_extra_dim")};
  keys.positive("rope.freq_base", 1);  // inherited from Qwen2; nothing rotates
}

Presence bias_of(const BiasRule& rule) {
  if (!rule.key.empty()) return Presence::as_stored;
  return rule.usual ? Presence::present : Presence::absent;
}

}  // namespace

Spec gguf_spec(const Settings& root) {
  if (root.integer("split.count", 0, limits::kSize, 1) > 1) {
    root.refuse("split.count", "a split GGUF; join it with llama-gguf-split --merge");
  }
  const Family& family = gguf_family(root);
  const Settings keys = root.with_prefix(fmt::format("{}.", family.architecture));
  for (const Fixed& fixed : kFixed) keys.require(fixed);

  Spec spec{.family = &family,
            .hidden = keys.size("embedding_length"),
            .feed_forward = keys.uniform_size("feed_forward_length"),
            .eps = keys.positive("attention.layer_norm_rms_epsilon"),
            .qkv_bias = bias_of(family.qkv_bias),
            .out_bias = bias_of(family.out_bias),
            .mlp_bias = bias_of(family.mlp_bias),
            .skipped = {"v.", "mm.", "mtp."}};
  if (keys.has("vocab_size")) spec.vocab = keys.size("vocab_size");
  read_layers(keys, spec);
  if (family.mixer == MixerKind::rwkv6) {
    read_rwkv6(keys, spec);
  } else {
    read_attention(keys, spec);
  }
  if (family.mixer == MixerKind::delta_net) spec.delta_net = read_delta_net(keys);
  refuse_unread(keys);
  return spec;
}

}  // namespace firstdiff::loader
