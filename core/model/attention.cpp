#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

constexpr std::string_view kOriginalContext = "original_max_position_embeddings";
constexpr std::string_view kRotaryFraction = "partial_rotary_factor";

// transformers prefers a value beside the rotary settings to the one among them.
double read_original_context(const Settings& config, const Settings& rope) {
  if (config.has(kOriginalContext)) return config.positive(kOriginalContext);
  if (rope.has(kOriginalContext) || !config.has("max_position_embeddings"))
    return rope.positive(kOriginalContext);
  return config.positive("max_position_embeddings");
}

std::optional<Llama3Scaling> read_scaling(const Settings& config, const Settings& rope) {
  const char* key = rope.has("rope_type") ? "rope_type" : "type";
  if (!rope.has(key)) rope.require({"factor", "1", "rotary scaling with no rope_type"});
  const std::string type = rope.text(key, "default");
  if (type == "default" || ((type == "linear" || type == "yarn") && rope.holds("factor", "1")))
    return std::nullopt;
  if (type != "llama3") rope.refuse(key, "rotary scaling other than llama3");
  const Llama3Scaling scaling{rope.positive("factor"), rope.positive("low_freq_factor"),
                              rope.positive("high_freq_factor"), read_original_context(config, rope)};
  if (scaling.high_frequency_factor <= scaling.low_frequency_factor) {
    rope.fail("high_freq_factor", "must be greater than low_freq_factor");
  }
  return scaling;
}

// Fast pairs keep their frequency, slow ones are slowed by `factor`, and those between are blended.
double llama3_frequency(double frequency, const Llama3Scaling& scaling) {
  const double turns = scaling.original_context * frequency / (2 * std::numbers::pi);
  const double band = scaling.high_frequency_factor - scaling.low_frequency_factor;
  const double kept = std::clamp((turns - scaling.low_frequency_factor) / band, 0.0, 1.0);
  return frequency * (kept + (1 - kept) / scaling.factor);
}

Rope bind_rope(const Spec& spec, Weights& weights) {
  const int pairs = spec.rope.width / 2;
  Rope rope{Parameters(pairs), spec.rope.theta, spec.rope.interleaved};
  for (int m = 0; m < pairs; ++m) {
    const double frequency = std::pow(rope.theta, -static_cast<double>(m) / pairs);
    rope.frequencies[m] = spec.rope.llama3 ? llama3_frequency(frequency, *spec.rope.llama3) : frequency;
  }
  const Scope root{weights};
  const Name& name = spec.family->names.rope_divisors;
  if (root.is_gguf() && weights.has(root.full(name))) {
    const Parameters divisors = root.parameters(name, {pairs});
    for (int m = 0; m < pairs; ++m) {
      if (!(divisors[m] > 0)) weights.fail(root.full(name), "must be positive");
      rope.frequencies[m] /= divisors[m];
    }
  }
  return rope;
}

// `rope` is the object rope_scaling or rope_parameters of `config`.
RopeSpec read_rope(const Settings& config, const Settings& rope, const Family& family, int head_size) {
  const auto holder = [&](std::string_view key) -> const Settings& { return rope.has(key) ? rope : config; };
  RopeSpec spec{.theta = holder("rope_theta").positive("rope_theta", family.theta),
                .llama3 = read_scaling(config, rope)};

  // In transformers a null takes the place of the family's default, and then the whole head turns.
  const Settings& of_fraction = holder(kRotaryFraction);
  const double fraction =
      of_fraction.positive(kRotaryFraction, config.is_null(kRotaryFraction) ? 1 : family.rotary_fraction);
  if (fraction > 1) of_fraction.fail(kRotaryFraction, "must be at most 1");
  if (fraction != 1 && family.rotary_fraction == 1) {
    of_fraction.refuse(kRotaryFraction, fmt::format("partial rotation in {}", family.name));
  }
  spec.width = static_cast<int>(head_size * fraction);
  if (spec.width == 0 || spec.width % 2 != 0) {
    config.fail("head_dim", fmt::format("({}) gives a rotary width of {}, which must be even and positive",
                                        head_size, spec.width));
  }

  // The three position axes of mrope are equal for text. The rest tune a scaling that is not in force.
  constexpr std::string_view kInertInRope[] = {"mrope_section", "mrope_interleaved", "type",
                                               "factor",        kOriginalContext,    "beta_fast",
                                               "beta_slow",     "truncate",          "attention_factor"};
  if (rope.positive("attention_factor", 1) != 1) rope.refuse("attention_factor", "scaled rotary embeddings");
  for (const std::string& key : rope.unread_keys()) {
    if (std::ranges::count(kInertInRope, key) == 0) rope.refuse(key, "an unknown rotary setting");
  }
  return spec;
}

// A GGUF file may hold the three as one matrix, in this order. Their biases are then one vector, or three.
void bind_qkv(const Spec& spec, const Scope& layer, int64_t q_width, Attention& mixer) {
  const Names::Attention& names = spec.family->names.attention;
  const int64_t kv_width = int64_t{spec.map.sources} * spec.head_size;
  std::optional<Linear> fused;
  if (layer.has_weight(names.qkv))
    fused = layer.linear(names.qkv, q_width + 2 * kv_width, spec.hidden, Presence::as_stored);
  const auto part = [&](const Name& name, int64_t first, int64_t width) {
    if (!fused) return layer.linear(name, width, spec.hidden, spec.qkv_bias);
    Linear rows = rows_of(*fused, first, width);
    if (rows.bias.empty()) rows.bias = layer.bias_of(name, width, spec.qkv_bias);
    return rows;
  };
  mixer.q = part(names.q, 0, q_width);
  mixer.k = part(names.k, q_width, kv_width);
  mixer.v = part(names.v, q_width + kv_width, kv_width);
}

}  // namespace

void read_hf_heads(const Settings& config, Spec& spec) {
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

void read_hf_rope(const Settings& config, Spec& spec) {
  const auto is_set = [&](std::string_view key) { return config.has(key) && !config.holds(key, "{}"); };
  const auto read = [&](const Settings& rope) {
    return read_rope(config, rope, *spec.family, spec.head_size);
  };
  const Settings rope = config.object(is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
  spec.rope = read(rope);
  // Engines differ on which of the two wins, so they must agree.
  if (is_set("rope_scaling") && is_set("rope_parameters") &&
      read(config.object("rope_parameters")) != spec.rope)
    config.refuse("rope_scaling", "rope_parameters gives other frequencies; delete one of the two");

  if (config.is_null(kRotaryFraction) && !rope.has(kRotaryFraction))
    spec.first_half.rotary_width = std::floor(spec.head_size * spec.family->rotary_fraction);
  if (spec.rope.llama3 && rope.has(kOriginalContext))
    spec.first_half.original_context = rope.positive(kOriginalContext);
}

HeadMap read_gguf_head_map(const Settings& keys, int heads) {
  const HeadMap map{heads, keys.uniform_size(kGgufKvHeads, heads)};
  keys.require_multiple("attention.head_count", heads, kGgufKvHeads, map.sources);
  return map;
}

void read_gguf_attention(const Settings& keys, Spec& spec) {
  const int heads = keys.uniform_size("attention.head_count");
  if (spec.family->gguf_marks_layers) {
    std::vector<int> counts = keys.per_layer(kGgufKvHeads, spec.layers.size());
    std::erase(counts, 0);
    spec.map = {heads, counts.empty() ? heads : counts[0]};
    if (std::ranges::count(counts, spec.map.sources) != std::ssize(counts))
      keys.refuse(kGgufKvHeads, "sizes that differ between layers");
    keys.require_multiple("attention.head_count", heads, kGgufKvHeads, spec.map.sources);
  } else {
    spec.map = read_gguf_head_map(keys, heads);
  }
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

Operation bind_attention(const Spec& spec, const Scope& layer) {
  const Names::Attention& names = spec.family->names.attention;
  const bool gated = spec.family->gated_attention;
  const int64_t d = spec.head_size, q_width = spec.map.heads * d;
  Attention mixer{.map = spec.map, .head_size = spec.head_size, .gated = gated};
  bind_qkv(spec, layer, gated ? 2 * q_width : q_width, mixer);
  mixer.out = layer.linear(names.out, spec.hidden, q_width, spec.out_bias);
  if (spec.family->qk_norm) {
    mixer.q_norm = layer.norm(names.q_norm, d, spec.norm_offset, spec.eps);
    mixer.k_norm = layer.norm(names.k_norm, d, spec.norm_offset, spec.eps);
  }
  mixer.rope = bind_rope(spec, layer.weights);
  mixer.scale = spec.attention_scale.value_or(1 / std::sqrt(d));
  mixer.window = spec.window.value_or(0);
  return mixer;
}

}  // namespace firstdiff::loader
