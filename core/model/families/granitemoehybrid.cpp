// Granite 4 hybrid, without experts: Mamba-2, attention that need not rotate, and four multipliers.
#include "core/formats/limits.h"
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

struct Granite {
  Frame frame;
  std::vector<bool> attends;
  AttentionSettings attention;
  Mamba2Settings mamba;
  MlpSettings mlp;
  double residual_scale = 1;
};

Granite read_hf_granite(Loader& m) {
  const Settings& config = m.config;
  m.require({{"time_step_limit", R"([0, {"__float__": "Infinity"}])", "a clamped time step"},
             {"normalization_function", R"("rmsnorm")", "another norm"}});
  if (!config.has("num_local_experts"))
    config.unsupported("num_local_experts", "must be 0: its default asks for experts");

  Granite g;
  for (const std::string& type :
       m.layer_types({"mamba", "linear_attention"}, config.either("layers_block_type", "layer_types")))
    g.attends.push_back(type == "full_attention");
  g.attends.resize(m.layer_count());

  g.attention = read_heads(m);
  const std::string positions = config.text("position_embedding_type", "nope");
  if (positions == "rope") {
    g.attention.rope = read_rope(m, g.attention.head_size);
  } else if (positions != "nope") {
    config.refuse("position_embedding_type", "positions other than rope or nope");
  }
  // transformers hands a null on to PyTorch, which then scales by 1/√d.
  const double scale = config.positive("attention_multiplier", 1);
  if (!config.is_null("attention_multiplier")) g.attention.scale = scale;
  m.legacy.first_attention_scale = scale;
  g.frame.embedding_scale = config.positive("embedding_multiplier", 1);
  g.residual_scale = config.positive("residual_multiplier", 1);
  g.frame.logit_scale = 1 / config.positive("logits_scaling", 1);
  g.mlp = {.width = config.size("shared_intermediate_size", 1024),
           .module = "shared_mlp.",
           .down = {"output_linear"},
           .gate_up = {"input_linear"}};

  const HeadMap map = read_head_map(config, "mamba_n_heads", "mamba_n_groups");
  const int inner = config.integer("mamba_expand", 1, limits::kSize / m.hidden, 2) * m.hidden;
  config.require_multiple("mamba_expand * hidden_size", inner, "mamba_n_heads", map.heads);
  g.mamba = {
      .sizes = {map, config.size("mamba_d_state", 256), inner / map.heads, config.taps("mamba_d_conv", 4)},
      .conv_bias = m.bias("mamba_conv_bias"),
      .bias = m.bias("mamba_proj_bias")};
  return g;
}

// llama.cpp's converter gives a Granite that has no Mamba layer the architecture "granite".
Granite read_gguf_granite(Loader& m) {
  const Settings& keys = m.config;
  const bool hybrid = m.root.text("general.architecture") == "granitehybrid";
  Granite g;
  g.attends = hybrid ? read_gguf_attention_layers(m) : std::vector(m.layer_count(), true);
  g.mlp.width = read_mlp_width(m);
  g.attention = read_heads(m, hybrid);
  g.attention.rope = read_rope(m, g.attention.head_size, {.gguf_interleaves = true});
  // This is llama.cpp's switch for rotation.
  if (!keys.flag("rope.scaling.finetuned", true)) g.attention.rope.width = m.legacy.rotary_width = 0;

  // To llama.cpp, a multiplier of 0 is one that is not set.
  const auto is_set = [&](std::string_view key) { return keys.has(key) && !keys.holds(key, "0"); };
  const auto multiplier = [&](std::string_view key) { return is_set(key) ? keys.positive(key) : 1; };
  if (is_set("attention.scale")) g.attention.scale = keys.positive("attention.scale");
  g.frame.embedding_scale = multiplier("embedding_scale");
  g.residual_scale = multiplier("residual_scale");
  g.frame.logit_scale = 1 / multiplier("logit_scale");
  if (hybrid) {
    g.mamba = {.sizes = read_gguf_scan(keys), .conv_bias = Presence::as_stored};
  } else {  // the converter writes the sizes of Mamba-2 even if no layer has it
    for (const char* key :
         {"ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank"})
      keys.has(key);
  }
  return g;
}

void load_granite(Loader& m) {
  Granite g = m.is_gguf() ? read_gguf_granite(m) : read_hf_granite(m);
  g.attention.qkv_bias = g.attention.out_bias = m.bias("attention_bias");
  m.legacy.mamba_groups = g.mamba.sizes.map.sources;
  m.legacy.attention_scale = g.attention.scale.value_or(0);

  m.bind(g.frame, [&](LayerBuilder& layer) {
    layer.begin_mixer();
    if (g.attends[layer.index()]) {
      layer.add(bind_attention(layer, g.attention), g.residual_scale);
    } else {
      layer.add(bind_mamba2(layer, g.mamba), g.residual_scale);
    }
    layer.begin_mlp();
    layer.add(bind_mlp(layer, g.mlp), g.residual_scale);
  });
}

}  // namespace

Family granitemoehybrid() {
  return {.name = "granitemoehybrid",
          .architectures = {"granitehybrid", "granite"},
          .defaults = R"({"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_conv_bias": true})",
          // Without experts, the number that would be used means nothing.
          .own_keys = {"attention_multiplier", "embedding_multiplier", "residual_multiplier",
                       "logits_scaling", "attention.scale", "embedding_scale", "residual_scale",
                       "logit_scale", "num_experts_per_tok"},
          .load = load_granite};
}

}  // namespace firstdiff::loader
