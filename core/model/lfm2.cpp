// LFM2: a gated short convolution, and settings with names of their own.
#include <fmt/core.h>

#include <cmath>

#include "core/formats/limits.h"
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

// The configured width is that of an MLP without a gate, which has two matrices where this one has three.
int adjusted_width(const Settings& config) {
  constexpr std::string_view kFactor = "block_ffn_dim_multiplier";
  const int stated = config.size(config.has("block_ff_dim") ? "block_ff_dim" : "intermediate_size");
  if (!config.flag("block_auto_adjust_ff_dim", true)) return stated;
  const int thirds = 2 * stated / 3;
  double width = thirds;
  if (!config.is_null(kFactor)) {
    const int step = config.size("block_multiple_of", 256);
    width = step * std::ceil(std::floor(config.positive(kFactor, 1) * width) / step);
  }
  if (width < 1 || width > limits::kSize)
    config.fail(kFactor, fmt::format("gives the MLP a width of {}", width));
  return static_cast<int>(width);
}

}  // namespace

void read_hf_lfm2(const Settings& config, Spec& spec) {
  if (!config.has("layer_types")) {
    const bool listed = config.has("full_attn_idxs");
    spec.layers.assign(spec.layers.size(), listed ? MixerKind::short_conv : MixerKind::attention);
    if (listed) {
      for (const int i : config.integers("full_attn_idxs", 0, static_cast<int>(spec.layers.size()) - 1))
        spec.layers[i] = MixerKind::attention;
    }
  }
  spec.feed_forward = adjusted_width(config);
  spec.eps = config.positive("norm_eps", 1e-5);
  spec.own_head = presence(!config.flag("tie_embedding", config.flag("tie_word_embeddings", true)));
  spec.short_conv_taps = config.integer("conv_L_cache", 2, limits::kSize, 3);
  spec.conv_bias = spec.mixer_bias = presence(config.flag("conv_bias", false));
}

void read_gguf_lfm2(const Settings& keys, Spec& spec) {
  spec.short_conv_taps = keys.integer("shortconv.l_cache", 2, limits::kSize);
}

Operation bind_short_conv(const Spec& spec, const Scope& layer) {
  const Names::ShortConv& names = spec.family->names.short_conv;
  const int64_t hidden = spec.hidden;
  return ShortConv{layer.linear(names.in, 3 * hidden, hidden, spec.mixer_bias),
                   layer.convolution(names.conv, hidden, spec.short_conv_taps, spec.conv_bias),
                   layer.linear(names.out, hidden, hidden, spec.mixer_bias)};
}

}  // namespace firstdiff::loader
