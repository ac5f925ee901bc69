// Attention: its heads, its window and its weights.
#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <cmath>

#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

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
    std::vector<int> counts = m.per_layer(kGgufKvHeads);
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

// Channels m and m + R/2 of a head are stored as 2m and 2m + 1. Where nothing turns, the whole head is
// shuffled.
Order pair_order(const AttentionSettings& s, int64_t channels) {
  if (!s.rope.permuted) return {};
  const int d = s.head_size, pairs = s.rope.rope.frequencies.empty()
                                         ? d / 2
                                         : static_cast<int>(s.rope.rope.frequencies.size());
  Order order(channels);
  for (int c = 0; c < channels; ++c) {
    const int own = c % d;
    order[c] = own < 2 * pairs ? c - own + own % pairs * 2 + own / pairs : c;
  }
  return order;
}

// A file may hold the three as one matrix, in this order. Their biases are then one vector, or three.
void bind_qkv(const Scope& scope, const AttentionSettings& s, int64_t value_size, Attention& mixer) {
  const int64_t q_width = int64_t{s.map.heads} * s.head_size * (s.gated ? 2 : 1);
  const int64_t k_width = int64_t{s.map.sources} * s.head_size, v_width = s.map.sources * value_size;
  std::optional<StoredLinear> fused;
  if (scope.is_gguf() ? scope.has(s.qkv, ".weight") : scope.knows(s.qkv))
    fused = scope.take_linear(s.qkv, q_width + k_width + v_width, scope.hidden(), Presence::as_stored);
  const auto part = [&](Use use, const Name& name, int64_t first, int64_t width) {
    // The tensor is taken first, so that a width that no file has is never allocated.
    const StoredLinear all = fused ? *fused : scope.take_linear(name, width, scope.hidden(), s.qkv_bias);
    if (use.stage != Stage::v_proj) use.rows = pair_order(s, width);
    use.input_scale = s.input_scale;
    Linear linear = scope.rows(use, all, fused ? first : 0, width);
    if (fused && !fused->bias) linear.bias = scope.bias(use, name, width, s.qkv_bias);
    return linear;
  };
  mixer.q = part({Stage::q_proj, "q"}, {"q_proj", "attn_q"}, 0, q_width);
  if (s.lender) return;
  mixer.k = part({.stage = Stage::k_proj, .name = "k", .scale = {s.key_scale}}, {"k_proj", "attn_k"}, q_width,
                 k_width);
  if (!s.values_from_keys)
    mixer.v = part({.stage = Stage::v_proj, .name = "v", .scale = {s.value_weight_scale}},
                   {"v_proj", "attn_v"}, q_width + k_width, v_width);
}

// A layer that borrows its keys has no norm for them, but it says which of the lender's stages they are.
void bind_head_norms(const Scope& scope, const AttentionSettings& s, Attention& mixer) {
  const auto bind = [&](const Use& use, const Name& name, int64_t heads) {
    if (s.qk_norm == AttentionSettings::weightless || (s.lender && use.stage == Stage::k_norm))
      return scope.weightless_norm(use.name, s.head_size);
    return scope.norm(use, name, {(s.qk_norm == AttentionSettings::whole ? heads : 1) * s.head_size},
                      scope.loader().norm_style());
  };
  if (s.qk_norm != AttentionSettings::none) {
    mixer.q_norm = bind({Stage::q_norm, "q_norm"}, s.q_norm, s.map.heads);
    mixer.k_norm = bind({Stage::k_norm, "k_norm"}, s.k_norm, s.map.sources);
  }
  mixer.norms_follow_rope = s.qk_norm == AttentionSettings::weightless;
  if (s.v_norm) mixer.v_norm = scope.weightless_norm("v_norm", mixer.value_size());
}

// A whole number stands for the period, as all_but_every takes it.
std::vector<int> read_gguf_windows(const Loader& m, const LayerTest& slides) {
  constexpr std::string_view kPattern = "attention.sliding_window_pattern";
  const Settings& keys = m.config;
  const int window = keys.integer("attention.sliding_window", 0, INT_MAX, 0);
  LayerTest test = slides;
  if (keys.is_list(kPattern)) {
    test = [flags = m.flags_per_layer(kPattern)](int layer) -> bool { return flags[layer]; };
  } else if (keys.has(kPattern)) {
    test = all_but_every(keys.size(kPattern));
  }
  std::vector<int> windows(m.layer_count());
  for (int i = 0; i < std::ssize(windows); ++i) windows[i] = test(i) ? window : 0;
  return windows;
}

}  // namespace

AttentionSettings read_heads(Loader& m, bool hybrid) {
  AttentionSettings settings = m.is_gguf() ? read_gguf_heads(m, hybrid) : read_hf_heads(m);
  m.legacy.head_size = settings.head_size;
  return settings;
}

AttentionSettings read_attention(Loader& m, const RopeRule& rule, bool hybrid) {
  AttentionSettings settings = read_heads(m, hybrid);
  settings.rope = read_rope(m, settings.head_size, rule);
  settings.qkv_bias = settings.out_bias = m.bias("attention_bias");
  return settings;
}

HeadMap checked_head_map(const Loader& m, std::string_view key, int heads, int sources) {
  if (heads == 0 || sources == 0 || heads % sources != 0)
    m.config.fail(key, fmt::format("gives a layer {} query heads over {} key heads", heads, sources));
  return {heads, sources};
}

std::vector<HeadMap> read_gguf_head_maps(const Loader& m) {
  const std::vector<int> heads = m.per_layer("attention.head_count"), sources = m.per_layer(kGgufKvHeads);
  std::vector<HeadMap> maps(heads.size());
  for (size_t i = 0; i < maps.size(); ++i) maps[i] = checked_head_map(m, kGgufKvHeads, heads[i], sources[i]);
  return maps;
}

std::vector<bool> read_gguf_attention_layers(const Loader& m) {
  const std::vector<int> heads = m.per_layer(kGgufKvHeads);
  return {heads.begin(), heads.end()};
}

HeadMap read_gguf_head_map(const Settings& keys, int heads) {
  const HeadMap map{heads, keys.uniform_size(kGgufKvHeads, heads)};
  keys.require_multiple("attention.head_count", heads, kGgufKvHeads, map.sources);
  return map;
}

LayerTest all_but_every(int period) {
  return [period](int layer) { return (layer + 1) % period != 0; };
}

std::vector<int> read_windows(Loader& m, const LayerTest& slides) {
  if (m.is_gguf()) return read_gguf_windows(m, slides);
  std::vector<int> windows(m.layer_count());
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
  if (m.is_gguf()) return {};
  const bool on = config.flag("use_sliding_window", false) && !config.is_null("sliding_window");
  const std::vector<int> windows = read_windows(
      m, [&](int layer) { return on && layer >= config.integer("max_window_layers", 0, INT_MAX, 28); });
  if (!on && std::ranges::max(windows) > 0)
    config.fail("layer_types", "has 'sliding_attention', but use_sliding_window is not true");
  return without_idle_windows(m, windows);
}

std::vector<int> read_uniform_windows(Loader& m) {
  return read_windows(m, [&](int) { return m.is_gguf() || m.config.is_set("sliding_window"); });
}

std::vector<int> without_idle_windows(const Loader& m, std::vector<int> windows) {
  if (m.legacy.is_newer) return windows;  // its RoPE is scaled, to reach past that context
  for (int& window : windows) {
    if (window > 0 && window >= m.config.integer("max_position_embeddings", 1, INT_MAX, INT_MAX)) window = 0;
  }
  return windows;
}

std::vector<bool> read_rotating_layers(const Loader& m) {
  const std::string_view key = m.key({"no_rope_layers", "attention.rope_pattern"});
  if (m.config.has(key) && !m.config.holds(key, "[]")) return m.flags_per_layer(key);
  const LayerTest rotates = all_but_every(m.is_gguf() ? 4 : m.config.size("no_rope_layer_interval", 4));
  std::vector<bool> flags(m.layer_count());
  for (int i = 0; i < std::ssize(flags); ++i) flags[i] = rotates(i);
  return flags;
}

Attention bind_attention(const Scope& layer, const AttentionSettings& s) {
  const Scope scope = layer.in("attention", {s.module});
  const int64_t heads = s.map.heads, value_size = s.value_size > 0 ? s.value_size : s.head_size;
  Attention mixer{.map = s.map,
                  .head_size = s.head_size,
                  .gated = s.gated,
                  .scale = s.scale.value_or(1 / std::sqrt(s.head_size)),
                  .window = s.window,
                  .chunked = s.chunked,
                  .softcap = s.softcap,
                  .growth = s.growth,
                  .values_from_keys = s.values_from_keys,
                  .lender = s.lender,
                  .gate_activation = s.gate_activation};
  scope.heads(mixer.map);
  scope.setting("scale", mixer.scale);
  scope.optional_setting(s.chunked ? "chunk" : "window", mixer.window, 0);
  scope.optional_setting("softcap", mixer.softcap, 0);
  scope.optional_setting("lender", s.lender.value_or(-1), -1);
  scope.optional_setting("value_scale", s.value_scale, 1);
  scope.growth(mixer.growth);
  bind_qkv(scope, s, value_size, mixer);
  mixer.out = scope.linear({Stage::mixer_out, "out", WeightKind::output, {}, {}, {s.output_scale}}, s.out,
                           scope.hidden(), heads * value_size, s.out_bias);
  // llama.cpp applies this factor after the last projection, which has no bias in such a model.
  if (Linear& scaled = scope.is_gguf() ? mixer.out : mixer.v; s.value_scale != 1)
    scaled.scale.assign(scaled.outputs(), s.value_scale);
  bind_head_norms(scope, s, mixer);
  if (scope.knows(s.gate))
    mixer.gate = scope.linear({Stage::gate_proj, "gate"}, s.gate, heads * (s.gate_by_head ? 1 : value_size),
                              scope.hidden());
  if (scope.knows(s.sinks))
    mixer.sinks = scope.parameters({Stage::attn, "sinks", WeightKind::bias}, s.sinks, {heads});
  mixer.rope = bind_rope(scope, s.rope);
  return mixer;
}

}  // namespace firstdiff::loader
