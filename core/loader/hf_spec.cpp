// Reads config.json, with the defaults of transformers.
#include <fmt/core.h>

#include "core/formats/limits.h"
#include "core/loader/spec.h"
#include "core/text.h"

namespace firstdiff::loader {
namespace {

constexpr Fixed kFixed[] = {
    {"quantization_config", "null", "quantised safetensors"},
    {"quantization", "null", "quantised safetensors"},
    {"compression_config", "null", "quantised safetensors"},
    {"use_sliding_window", "false", "sliding-window attention"},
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
  for (const Fixed& fixed : kFixed) config.require(fixed);
  for (const Fixed& fixed : family.hf_fixed) config.require(fixed);
  for (const char* key : {"hidden_act", "hidden_activation"}) {
    const std::string activation = config.text(key, "silu");
    if (activation != "silu" && activation != "swish") config.refuse(key, "an activation other than SiLU");
  }
}

std::vector<MixerKind> read_layers(const Settings& config, const Family& family) {
  const int count = config.integer("num_hidden_layers", 1, limits::kLayers);
  const bool hybrid = family.attention_interval > 0;
  if (!config.has("layer_types")) {
    return layer_pattern(count, family.mixer,
                         hybrid ? config.size("full_attention_interval", family.attention_interval) : 0);
  }
  std::vector<MixerKind> layers;
  for (const std::string& type : config.texts("layer_types")) {
    if (type != "full_attention" && !(hybrid && type == "linear_attention")) {
      config.fail("layer_types",
                  fmt::format("has {}, which is not supported in {}", quote(type), family.name));
    }
    // A family that replaces every attention keeps its parent's name for the layer.
    layers.push_back(hybrid && type == "full_attention" ? MixerKind::attention : family.mixer);
  }
  if (std::ssize(layers) != count) {
    config.fail("layer_types",
                fmt::format("has {} entries, but num_hidden_layers is {}", layers.size(), count));
  }
  return layers;
}

void read_heads(const Settings& config, Spec& spec) {
  const Family& family = *spec.family;
  const int heads = config.size("num_attention_heads");
  const bool one_each = family.kv_heads == 0 || config.is_null("num_key_value_heads");
  spec.map = {heads, config.size("num_key_value_heads", one_each ? heads : family.kv_heads)};
  config.require_multiple("num_attention_heads", heads, "num_key_value_heads", spec.map.sources);
  if (family.head_size == 0 && !config.has("head_dim")) {
    config.require_multiple("hidden_size", spec.hidden, "num_attention_heads", heads);
  }
  spec.head_size = config.size("head_dim", family.head_size > 0 ? family.head_size : spec.hidden / heads);
}

std::optional<Llama3Scaling> read_scaling(const Settings& rope) {
  const char* key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.text(key, "default");
  if (type == "default") {
    rope.require({"factor", "1", "rotary scaling with no rope_type"});
    return std::nullopt;
  }
  if (type != "llama3") rope.refuse(key, "rotary scaling other than llama3");
  const Llama3Scaling scaling{rope.positive("factor"), rope.positive("low_freq_factor"),
                              rope.positive("high_freq_factor"),
                              rope.positive("original_max_position_embeddings")};
  if (scaling.high_frequency_factor <= scaling.low_frequency_factor) {
    rope.fail("high_freq_factor", "must be greater than low_freq_factor");
  }
  return scaling;
}

RopeSpec read_rope(const Settings& config, const Family& family, int head_size) {
  if (config.has("rope_scaling") && config.has("rope_parameters")) {
    config.refuse("rope_scaling", "rope_parameters is set too");
  }
  const Settings rope = config.object(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const auto holder = [&](std::string_view key) -> const Settings& { return rope.has(key) ? rope : config; };
  RopeSpec spec{.theta = holder("rope_theta").positive("rope_theta", 10000), .llama3 = read_scaling(rope)};

  constexpr std::string_view kFraction = "partial_rotary_factor";
  const double fraction = holder(kFraction).positive(kFraction, family.rotary_fraction);
  if (fraction > 1) holder(kFraction).fail(kFraction, "must be at most 1");
  if (fraction != 1 && family.rotary_fraction == 1) {
    holder(kFraction).refuse(kFraction, fmt::format("partial rotation in {}", family.name));
  }
  spec.width = static_cast<int>(head_size * fraction);
  if (spec.width == 0 || spec.width % 2 != 0) {
    config.fail("head_dim", fmt::format("({}) gives a rotary width of {}, which must be even and positive",
                                        head_size, spec.width));
  }

  // The three position axes of mrope are equal for text, and llama3 alone needs the original context.
  for (const std::string& key : rope.unread_keys()) {
    const bool inert = key == "type" || key == "mrope_section" || key == "mrope_interleaved" ||
                       key == "original_max_position_embeddings";
    if (!inert) rope.refuse(key, "an unknown rotary setting");
  }
  return spec;
}

DeltaNetSpec read_delta_net(const Settings& config) {
  const HeadMap map{config.size("linear_num_value_heads", 32), config.size("linear_num_key_heads", 16)};
  config.require_multiple("linear_num_value_heads", map.heads, "linear_num_key_heads", map.sources);
  return {map, config.size("linear_key_head_dim", 128), config.size("linear_value_head_dim", 128),
          config.integer("linear_conv_kernel_dim", 2, limits::kSize, 4)};
}

Rwkv6Spec read_rwkv6(const Settings& config, const Spec& spec) {
  if (int64_t{spec.head_size} * spec.map.heads != spec.hidden) {
    config.refuse("head_dim", "RWKV heads that do not add up to hidden_size");
  }
  const int rank = spec.hidden < 4096 ? 32 : 64;
  return {config.size("lora_rank_tokenshift", rank), config.size("lora_rank_decay", 2 * rank)};
}

Presence read_bias(const Settings& config, const BiasRule& rule) {
  return (rule.key.empty() ? rule.usual : config.flag(rule.key, rule.usual)) ? Presence::present
                                                                             : Presence::absent;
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

  const bool tied = root.flag("tie_word_embeddings", config.flag("tie_word_embeddings", false));
  Spec spec{.family = &family,
            .layers = read_layers(config, family),
            .hidden = config.size("hidden_size"),
            .feed_forward = config.size("intermediate_size"),
            .vocab = config.size("vocab_size"),
            .eps = config.positive("rms_norm_eps", 1e-6),
            .norm_offset = family.hf_norm_offset,
            .own_head = tied ? Presence::absent : Presence::present,
            .qkv_bias = read_bias(config, family.qkv_bias),
            .out_bias = read_bias(config, family.out_bias),
            .mlp_bias = read_bias(config, family.mlp_bias),
            .prefix = nested ? "model.language_model." : "model.",
            .skipped = {family.hf_skipped.begin(), family.hf_skipped.end()}};
  read_heads(config, spec);
  if (family.mixer == MixerKind::rwkv6) {
    spec.rwkv6 = read_rwkv6(config, spec);
  } else {
    spec.rope = read_rope(config, family, spec.head_size);
  }
  if (family.mixer == MixerKind::delta_net) spec.delta_net = read_delta_net(config);
  return spec;
}

}  // namespace firstdiff::loader
