// The usual layer, a mixer and then an MLP or experts, and the usual model of such layers.
#include <fmt/format.h>

#include <algorithm>

#include "core/formats/limits.h"
#include "core/model/parts.h"
#include "core/text.h"

namespace firstdiff::loader {

bool has_experts(const Scope& layer, const FeedForward& settings) {
  if (!settings.experts) return false;
  if (layer.is_gguf() && settings.mlp.width > 0) return layer.has(settings.experts->router, ".weight");
  return layer.is_gguf() || !settings.is_sparse || settings.is_sparse(layer.index());
}

Operation bind_feed_forward(const Scope& layer, const FeedForward& settings) {
  if (settings.experts && has_experts(layer, settings)) return bind_experts(layer, *settings.experts);
  return bind_mlp(layer, settings.mlp);
}

LayerTest read_sparse_layers(const Loader& m, std::string_view dense_key) {
  constexpr std::string_view kTypes = "mlp_layer_types";
  const Settings& config = m.config;
  if (m.is_gguf()) return {};
  if (!config.has(kTypes))
    return [dense = config.integer(dense_key, 0, limits::kLayers, 1)](int layer) { return layer >= dense; };
  const std::vector<std::string> types = config.texts(kTypes);
  for (const std::string& type : types) {
    if (type != "dense" && type != "sparse")
      config.unsupported(kTypes,
                         fmt::format("has {}, which is not supported in {}", quote(type), m.family.name));
  }
  if (std::ssize(types) != m.layer_count())
    config.fail(kTypes,
                fmt::format("has {} entries, but num_hidden_layers is {}", types.size(), m.layer_count()));
  return [types](int layer) { return types[layer] == "sparse"; };
}

FeedForward read_qwen_experts(const Loader& m, const MlpSettings& mlp) {
  const Settings& config = m.config;
  FeedForward result{mlp, read_experts(m, mlp, "num_experts")};
  if (m.is_gguf()) return result;
  result.experts->rule.normalise = config.is_on("norm_topk_prob");
  const std::vector<int> dense = config.has("mlp_only_layers")
                                     ? config.integers("mlp_only_layers", 0, limits::kLayers)
                                     : std::vector<int>();
  result.is_sparse = [dense, step = config.size("decoder_sparse_step", 1)](int layer) {
    return std::ranges::count(dense, layer) == 0 && (layer + 1) % step == 0;
  };
  return result;
}

void bind_layer(LayerBuilder& layer, const std::function<Operation()>& bind_mixer,
                const FeedForward& feed_forward, const LayerNorms& norms, double residual_scale) {
  layer.begin_mixer(norms.before_mixer);
  layer.add(bind_mixer(), residual_scale);
  layer.norm_after(norms.after_mixer);
  layer.begin_mlp(norms.before_mlp);
  layer.add(bind_feed_forward(layer, feed_forward), residual_scale);
  layer.norm_after(norms.after_mlp);
}

AttentionSettings Decoder::attention_of(const Scope& layer) const {
  AttentionSettings own = attention;
  if (!windows.empty()) own.window = windows[layer.index()];
  if (own.window > 0 && sliding_rope) own.rope = *sliding_rope;
  if (adjust) adjust(layer, own);
  return own;
}

double read_softcap(const Loader& m, const Name& key) {
  const std::string_view own = m.key(key);
  return m.config.is_set(own) && m.config.number(own) != 0 ? m.config.positive(own) : 0;
}

void bind_decoder(Loader& m, const Decoder& d) {
  m.bind(d.frame, [&](LayerBuilder& layer) {
    const auto bind_mixer = [&] { return bind_attention(layer, d.attention_of(layer)); };
    bind_layer(layer, bind_mixer, d.feed_forward, d.norms, d.residual_scale);
  });
}

}  // namespace firstdiff::loader
