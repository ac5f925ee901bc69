// The text model of Gemma 3. Most layers slide, and have a RoPE of their own. Every sublayer has a norm on
// both sides.
#include <cmath>

#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

struct GemmaRopes {
  RopeSettings global, sliding;
};

// Newer configs have an object for each type of layer. Older ones have two bases, and a rope_scaling that
// only the global layers take.
GemmaRopes read_gemma_ropes(const Loader& m, int head_size) {
  const Settings both = m.config.object("rope_parameters"), scaling = m.config.object("rope_scaling");
  const RopeRule global_rule{.theta = 1e6, .takes_linear_scaling = true};
  const RopeRule sliding_rule{
      .theta = 1e4, .theta_key = "rope_local_base_freq", .takes_linear_scaling = true};
  GemmaRopes ropes{read_rope_object(m, both.object("full_attention"), head_size, global_rule),
                   read_rope_object(m, both.object("sliding_attention"), head_size, sliding_rule)};
  for (const std::string& key : both.unread_keys())
    both.refuse(key, "a rotary setting that names no type of layer");
  if (scaling.unread_keys().empty()) return ropes;

  const RopeSettings scaled = read_rope_object(m, scaling, head_size, global_rule);
  if (!scaling.has("rope_type") && scaling.text("type", "default") != "default")
    scaling.refuse("type", "transformers ignores it in this family; call it rope_type");
  if (both.has("full_attention") && scaled != ropes.global)
    m.config.refuse("rope_scaling", "rope_parameters gives other frequencies; delete one of the two");
  ropes.global = scaled;
  return ropes;
}

void load_gemma3(Loader& m) {
  const Settings& config = m.config;
  AttentionSettings attention = read_heads(m);
  attention.qkv_bias = attention.out_bias = m.bias("attention_bias");
  attention.qk_norm = true;
  attention.scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar"));
  const GemmaRopes ropes = read_gemma_ropes(m, attention.head_size);
  const std::vector<int> windows =
      read_windows(m, [&](int layer) { return (layer + 1) % config.size("sliding_window_pattern") != 0; });
  MlpSettings mlp{.width = read_mlp_width(m)};
  read_activation(config, "hidden_activation", mlp);

  const Frame frame{.norm_offset = 1,
                    .embedding_scale = std::sqrt(m.hidden),
                    .skipped = {"vision_tower.", "multi_modal_projector.", "model.vision_tower.",
                                "model.multi_modal_projector."}};
  m.bind(frame, [&](LayerBuilder& layer) {
    attention.window = windows[layer.index()];
    attention.rope = attention.window > 0 ? ropes.sliding : ropes.global;
    layer.begin_mixer();
    layer.add(bind_attention(layer, attention));
    layer.norm_after({"post_attention_layernorm"});
    layer.begin_mlp({"pre_feedforward_layernorm"});
    layer.add(bind_mlp(layer, mlp));
    layer.norm_after({"post_feedforward_layernorm"});
  });
}

}  // namespace

// The releases with vision leave most of these defaults out of their text_config.
Family gemma3() {
  return {.name = "gemma3",
          .text_type = "gemma3_text",
          .architectures = {"gemma3"},
          .formats = Family::folder_only,
          .defaults = R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
                          "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
                          "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
                          "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6})",
          // transformers ignores hidden_act.
          .own_keys = {"query_pre_attn_scalar", "hidden_activation", "hidden_act"},
          .load = load_gemma3};
}

}  // namespace firstdiff::loader
