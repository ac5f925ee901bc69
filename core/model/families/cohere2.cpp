// Command A and Cohere's MoE. Attention and the MLP take the same input, after a LayerNorm without a bias.
// Only sliding layers rotate, and the first dense ones of the MoE.
#include <fmt/format.h>

#include <utility>

#include "core/formats/limits.h"
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

Decoder read_cohere(Loader& m) {
  Decoder d{read_attention(m, {.pairs = RopeRule::interleaved}), {read_mlp(m)}};
  d.sliding_rope = std::exchange(d.attention.rope, {});
  d.frame = {.eps_key = {"layer_norm_eps", "attention.layer_norm_epsilon"},
             .centred_norms = true,
             .logit_scale = m.config.positive("logit_scale", m.is_gguf() ? 1 : 0.0625)};
  return d;
}

void bind_parallel_layers(Loader& m, const Decoder& d, double experts_scale = 1) {
  m.bind(d.frame, [&](LayerBuilder& layer) {
    layer.setting("centred_norm", d.frame.centred_norms ? 1 : 0);
    layer.begin_mixer();
    layer.add(bind_attention(layer, d.attention_of(layer)));
    layer.begin_parallel_mlp();
    layer.add(bind_feed_forward(layer, d.feed_forward),
              has_experts(layer, d.feed_forward) ? experts_scale : 1);
  });
}

void load_cohere2(Loader& m) {
  Decoder d = read_cohere(m);
  d.windows = read_windows(m, all_but_every(m.config.size("sliding_window_pattern", 4)));
  bind_parallel_layers(m, d);
}

// One of two texts; the first by default.
bool is_second(const Settings& config, std::string_view key, std::string_view first,
               std::string_view second) {
  const std::string text = config.text(key, first);
  if (text != first && text != second)
    config.refuse(key, fmt::format("anything but {} or {}", first, second));
  return text == second;
}

void load_cohere2_moe(Loader& m) {
  const Settings& config = m.config;
  if (const Settings scaling = config.object("rope_scaling");
      scaling.text(scaling.either("rope_type", "type"), "default") != "default")
    config.refuse("rope_scaling", "transformers ignores it in this family; call it rope_parameters");
  Decoder d = read_cohere(m);
  if (const std::string_view key = m.key(Frame().eps_key); config.number(key, 0) != 0) {
    d.frame.eps_key = Frame().eps_key;
    d.frame.centred_norms = false;
  }
  MlpSettings& mlp = d.feed_forward.mlp;
  ExpertsSettings& experts =
      d.feed_forward.experts.emplace(read_experts(m, mlp, "num_experts", {RoutingRule::sigmoid, {}, false}));
  bool averages = true;
  if (!m.is_gguf()) {
    if (!is_second(config, "expert_selection_fn", "softmax", "sigmoid"))
      experts.rule.scores = RoutingRule::softmax;
    experts.rule.normalise = config.is_on("norm_topk_prob") || experts.rule.scores == RoutingRule::softmax;
    if (const int64_t shared = config.integer("num_shared_experts", 0, limits::kSize, 0); shared > 0)
      experts.shared = shared_expert(mlp, shared * mlp.width);
    averages = !is_second(config, "shared_expert_combination_strategy", "average", "sum");
    mlp.width = config.size("prefix_dense_intermediate_size", mlp.width);
  }
  d.feed_forward.is_sparse = read_sparse_layers(m);
  const int dense = config.integer("first_k_dense_replace", 0, limits::kLayers, 0),
            dense_period = config.size("prefix_dense_sliding_window_pattern", 1),
            period = config.size("sliding_window_pattern", 4);
  d.windows = read_windows(m, [&](int i) {
    return m.is_gguf() ? i % period != 0
           : i < dense ? all_but_every(dense_period)(i)
                       : all_but_every(period)(i - dense);
  });
  d.adjust = [&](const Scope& layer, AttentionSettings& own) {
    if (dense_period == 1 && !has_experts(layer, d.feed_forward)) own.rope = d.sliding_rope.value();
  };
  bind_parallel_layers(m, d, experts.shared && averages ? 0.5 : 1);
}

}  // namespace

Family cohere2() {
  return {.name = "cohere2",
          .architectures = {"cohere2"},
          .defaults = R"({"layer_norm_eps": 1e-5, "tie_word_embeddings": true, "sliding_window": 4096})",
          .load = load_cohere2};
}

Family cohere2_moe() {
  return {.name = "cohere2_moe",
          .architectures = {"cohere2moe"},
          .defaults = R"({"head_dim": 128, "layer_norm_eps": 1e-5, "tie_word_embeddings": true,
                          "sliding_window": 4096, "num_experts": 8, "num_experts_per_tok": 2,
                          "norm_topk_prob": true, "first_k_dense_replace": 0})",
          .load = load_cohere2_moe};
}

}  // namespace firstdiff::loader
