// Attention: its heads, its rotation and its window.
#include <fmt/core.h>

#include <algorithm>
#include <climits>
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

void read_scaling(const Settings& config, const Settings& rope, const RopeRule& rule, RopeSettings& result) {
  const std::string_view key = rope.either("rope_type", "type");
  if (!rope.has(key)) rope.require({"factor", "1", "rotary scaling with no rope_type"});
  const std::string type = rope.text(key, "default");
  if (type == "default" || ((type == "linear" || type == "yarn") && rope.holds("factor", "1"))) return;
  if (type == "linear" && rule.takes_linear_scaling) {
    result.linear_factor = rope.positive("factor");
    return;
  }
  if (type != "llama3") {
    rope.refuse(key, rule.takes_linear_scaling ? "rotary scaling other than linear or llama3"
                                               : "rotary scaling other than llama3");
  }
  const Llama3Scaling scaling{rope.positive("factor"), rope.positive("low_freq_factor"),
                              rope.positive("high_freq_factor"), read_original_context(config, rope)};
  if (scaling.high_frequency_factor <= scaling.low_frequency_factor) {
    rope.fail("high_freq_factor", "must be greater than low_freq_factor");
  }
  result.llama3 = scaling;
}

RopeSettings read_hf_rope(Loader& m, int head_size, const RopeRule& rule) {
  const Settings& config = m.config;
  const auto is_set = [&](std::string_view key) { return config.has(key) && !config.holds(key, "{}"); };
  const Settings rope = config.object(is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const RopeSettings result = read_rope_object(m, rope, head_size, rule);
  // Engines differ on which of the two wins, so they must agree.
  if (is_set("rope_scaling") && is_set("rope_parameters") &&
      read_rope_object(m, config.object("rope_parameters"), head_size, rule) != result)
    config.refuse("rope_scaling", "rope_parameters gives other frequencies; delete one of the two");

  if (config.is_null(kRotaryFraction) && !rope.has(kRotaryFraction))
    m.legacy.first_rotary_width = std::floor(head_size * rule.fraction);
  if (result.llama3 && rope.has(kOriginalContext))
    m.legacy.first_original_context = rope.positive(kOriginalContext);
  return result;
}

RopeSettings read_gguf_rope(const Loader& m, int head_size, const RopeRule& rule) {
  constexpr std::string_view kWidth = "rope.dimension_count";
  const Settings& keys = m.config;
  const RopeSettings rope{keys.integer(kWidth, 1, head_size, head_size),
                          keys.positive("rope.freq_base", 10000), rule.gguf_interleaves};
  if (rope.width != head_size && rule.fraction == 1)
    keys.refuse(kWidth, fmt::format("partial rotation in {}", m.family.name));
  if (rope.width % 2 != 0) keys.fail(kWidth, fmt::format("({}) must be even", rope.width));
  return rope;
}

AttentionSettings read_hf_heads(const Loader& m) {
  constexpr std::string_view kKvHeads = "num_key_value_heads";
  const Settings& config = m.config;
  const int heads = config.size("num_attention_heads");
  const HeadMap map{heads, config.is_null(kKvHeads) ? heads : config.size(kKvHeads, heads)};
  config.require_multiple("num_attention_heads", heads, kKvHeads, map.sources);
  if (!config.has("head_dim")) config.require_multiple("hidden_size", m.hidden, "num_attention_heads", heads);
  return {map, config.size("head_dim", m.hidden / heads)};
}

AttentionSettings read_gguf_heads(const Loader& m, bool hybrid) {
  const Settings& keys = m.config;
  const int heads = keys.uniform_size("attention.head_count");
  HeadMap map;
  if (hybrid) {
    std::vector<int> counts = keys.per_layer(kGgufKvHeads, m.layer_count());
    std::erase(counts, 0);
    map = {heads, counts.empty() ? heads : counts[0]};
    if (std::ranges::count(counts, map.sources) != std::ssize(counts))
      keys.refuse(kGgufKvHeads, "sizes that differ between layers");
    keys.require_multiple("attention.head_count", heads, kGgufKvHeads, map.sources);
  } else {
    map = read_gguf_head_map(keys, heads);
  }
  if (!keys.has("attention.key_length"))
    keys.require_multiple("embedding_length", m.hidden, "attention.head_count", heads);
  const int head_size = keys.size("attention.key_length", m.hidden / heads);
  if (keys.size("attention.value_length", head_size) != head_size)
    keys.refuse("attention.value_length", "keys and values of different sizes");
  return {map, head_size};
}

// Fast pairs keep their frequency, slow ones are slowed by `factor`, and those between are blended.
double llama3_frequency(double frequency, const Llama3Scaling& scaling) {
  const double turns = scaling.original_context * frequency / (2 * std::numbers::pi);
  const double band = scaling.high_frequency_factor - scaling.low_frequency_factor;
  const double kept = std::clamp((turns - scaling.low_frequency_factor) / band, 0.0, 1.0);
  return frequency * (kept + (1 - kept) / scaling.factor);
}

Rope bind_rope(const Scope& scope, const RopeSettings& settings) {
  const int pairs = settings.width / 2;
  Parameters frequencies(pairs);
  for (int m = 0; m < pairs; ++m) {
    const double frequency =
        std::pow(settings.theta, -static_cast<double>(m) / pairs) / settings.linear_factor;
    frequencies[m] = settings.llama3 ? llama3_frequency(frequency, *settings.llama3) : frequency;
  }
  constexpr Name kDivisors{"", "rope_freqs.weight"};
  if (const Scope root(scope.loader(), kNoLayer, "", ""); root.has(kDivisors)) {
    const NamedTensor tensor = root.take(kDivisors, {pairs});
    const Parameters divisors = tensor.view.values();
    for (int m = 0; m < pairs; ++m) {
      if (!(divisors[m] > 0)) scope.loader().weights.fail(tensor.name, "must be positive");
      frequencies[m] /= divisors[m];
    }
  }
  return {scope.small({Stage::q_rope, "rope.frequencies", WeightKind::computed}, "", std::move(frequencies)),
          settings.theta, settings.interleaved};
}

// Channels m and m + d/2 of a head are stored as 2m and 2m + 1.
Order pair_order(const AttentionSettings& s, int64_t channels) {
  if (!s.rope.interleaved) return {};
  const int d = s.head_size;
  Order order(channels);
  for (int c = 0; c < channels; ++c) order[c] = c / d * d + c % (d / 2) * 2 + c % d / (d / 2);
  return order;
}

// A GGUF file may hold the three as one matrix, in this order. Their biases are then one vector, or three.
void bind_qkv(const Scope& scope, const AttentionSettings& s, Attention& mixer) {
  constexpr Name kFused{"", "attn_qkv"};
  const int64_t q_width = int64_t{s.map.heads} * s.head_size * (s.gated ? 2 : 1);
  const int64_t kv_width = int64_t{s.map.sources} * s.head_size;
  std::optional<StoredLinear> fused;
  if (scope.has(kFused, ".weight"))
    fused = scope.take_linear(kFused, q_width + 2 * kv_width, scope.hidden(), Presence::as_stored);
  const auto part = [&](Use use, const Name& name, int64_t first, int64_t width) {
    // The tensor is taken first, so that a width that no file has is never allocated.
    const StoredLinear all = fused ? *fused : scope.take_linear(name, width, scope.hidden(), s.qkv_bias);
    if (use.stage != Stage::v_proj) use.rows = pair_order(s, width);
    Linear linear = scope.rows(use, all, fused ? first : 0, width);
    if (fused && !fused->bias) linear.bias = scope.bias(use, name, width, s.qkv_bias);
    return linear;
  };
  mixer.q = part({Stage::q_proj, "q"}, {"q_proj", "attn_q"}, 0, q_width);
  mixer.k = part({Stage::k_proj, "k"}, {"k_proj", "attn_k"}, q_width, kv_width);
  mixer.v = part({Stage::v_proj, "v"}, {"v_proj", "attn_v"}, q_width + kv_width, kv_width);
}

}  // namespace

AttentionSettings read_heads(Loader& m, bool hybrid) {
  AttentionSettings settings = m.is_gguf() ? read_gguf_heads(m, hybrid) : read_hf_heads(m);
  m.legacy.head_size = settings.head_size;
  return settings;
}

std::vector<bool> read_gguf_attention_layers(const Loader& m) {
  const std::vector<int> heads = m.config.per_layer(kGgufKvHeads, m.layer_count());
  return {heads.begin(), heads.end()};
}

HeadMap read_gguf_head_map(const Settings& keys, int heads) {
  const HeadMap map{heads, keys.uniform_size(kGgufKvHeads, heads)};
  keys.require_multiple("attention.head_count", heads, kGgufKvHeads, map.sources);
  return map;
}

RopeSettings read_rope(Loader& m, int head_size, const RopeRule& rule) {
  const RopeSettings rope =
      m.is_gguf() ? read_gguf_rope(m, head_size, rule) : read_hf_rope(m, head_size, rule);
  m.legacy.rotary_width = rope.width;
  m.legacy.theta = rope.theta;
  m.legacy.interleaved = rope.interleaved;
  if (const auto& s = rope.llama3)
    m.legacy.llama3 = {s->factor, s->low_frequency_factor, s->high_frequency_factor, s->original_context};
  return rope;
}

RopeSettings read_rope_object(const Loader& m, const Settings& rope, int head_size, const RopeRule& rule) {
  const Settings& config = m.config;
  RopeSettings result{.theta = rope.has("rope_theta") ? rope.positive("rope_theta")
                                                      : config.positive(rule.theta_key, rule.theta)};
  read_scaling(config, rope, rule, result);

  // In transformers a null takes the place of the family's default, and then the whole head turns.
  const Settings& of_fraction = rope.has(kRotaryFraction) ? rope : config;
  const double fraction =
      of_fraction.positive(kRotaryFraction, config.is_null(kRotaryFraction) ? 1 : rule.fraction);
  if (fraction > 1) of_fraction.fail(kRotaryFraction, "must be at most 1");
  if (fraction != 1 && rule.fraction == 1)
    of_fraction.refuse(kRotaryFraction, fmt::format("partial rotation in {}", m.family.name));
  result.width = static_cast<int>(head_size * fraction);
  if (result.width == 0 || result.width % 2 != 0) {
    config.fail("head_dim", fmt::format("({}) gives a rotary width of {}, which must be even and positive",
                                        head_size, result.width));
  }

  // The three position axes of mrope are equal for text. The rest tune a scaling that is not in force.
  constexpr std::string_view kInertInRope[] = {"mrope_section", "mrope_interleaved", "type",
                                               "factor",        kOriginalContext,    "beta_fast",
                                               "beta_slow",     "truncate",          "attention_factor"};
  if (rope.positive("attention_factor", 1) != 1) rope.refuse("attention_factor", "scaled rotary embeddings");
  for (const std::string& key : rope.unread_keys()) {
    if (std::ranges::count(kInertInRope, key) == 0) rope.refuse(key, "an unknown rotary setting");
  }
  return result;
}

std::vector<int> read_windows(Loader& m, const std::function<bool(int)>& slides) {
  std::vector<int> windows(m.layer_count());
  if (m.is_gguf()) return windows;
  const std::vector<std::string> types = m.layer_types({"sliding_attention"});
  for (int i = 0; i < std::ssize(windows); ++i) {
    if (types.empty() ? !slides(i) : types[i] != "sliding_attention") continue;
    if (m.config.is_null("sliding_window"))
      m.config.fail("sliding_window", fmt::format("is null, but layer {} slides", i));
    windows[i] = m.config.integer("sliding_window", 1, INT_MAX);
  }
  return windows;
}

std::vector<int> read_switched_windows(Loader& m) {
  const Settings& config = m.config;
  const bool on =
      !m.is_gguf() && config.flag("use_sliding_window", false) && !config.is_null("sliding_window");
  const std::vector<int> windows = read_windows(
      m, [&](int layer) { return on && layer >= config.integer("max_window_layers", 0, INT_MAX, 28); });
  if (!on && std::ranges::max(windows) > 0)
    config.fail("layer_types", "has 'sliding_attention', but use_sliding_window is not true");
  return without_idle_windows(m, windows);
}

std::vector<int> without_idle_windows(const Loader& m, std::vector<int> windows) {
  for (int& window : windows) {
    if (window > 0 && window >= m.config.integer("max_position_embeddings", 1, INT_MAX, INT_MAX)) window = 0;
  }
  return windows;
}

Attention bind_attention(const Scope& layer, const AttentionSettings& settings) {
  const Scope scope = layer.in("attention", {settings.module});
  const int64_t d = settings.head_size;
  Attention mixer{.map = settings.map,
                  .head_size = settings.head_size,
                  .gated = settings.gated,
                  .scale = settings.scale.value_or(1 / std::sqrt(d)),
                  .window = settings.window};
  scope.heads(mixer.map);
  scope.setting("scale", mixer.scale);
  scope.optional_setting("window", mixer.window, 0);
  bind_qkv(scope, settings, mixer);
  mixer.out = scope.linear({Stage::mixer_out, "out", WeightKind::output}, settings.out, scope.hidden(),
                           mixer.map.heads * d, settings.out_bias);
  if (settings.qk_norm) {
    mixer.q_norm = scope.norm({Stage::q_norm, "q_norm"}, settings.q_norm, {d}, scope.loader().norm_style());
    mixer.k_norm = scope.norm({Stage::k_norm, "k_norm"}, settings.k_norm, {d}, scope.loader().norm_style());
  }
  mixer.rope = bind_rope(scope, settings.rope);
  return mixer;
}

void bind_plain_layers(Loader& m, AttentionSettings attention, const std::vector<int>& windows,
                       const MlpSettings& mlp) {
  m.bind({}, [&](LayerBuilder& layer) {
    attention.window = windows[layer.index()];
    layer.begin_mixer();
    layer.add(bind_attention(layer, attention));
    layer.begin_mlp();
    layer.add(bind_mlp(layer, mlp));
  });
}

}  // namespace firstdiff::loader
