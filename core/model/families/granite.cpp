// Granite has four multipliers, and may have experts. Granite 4 hybrid puts Mamba-2 in most layers, and its
// attention need not rotate. Granite SWA has sliding layers and sinks.
#include <algorithm>

#include "core/formats/limits.h"
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

// To llama.cpp, a multiplier of 0 is one that is not set.
double read_multiplier(const Loader& m, const Name& key) {
  return m.is_gguf() && m.config.holds(key.gguf, "0") ? 1 : m.config.positive(m.key(key), 1);
}

// All but RoPE and the MLP
Decoder read_granite(Loader& m, bool hybrid = false) {
  const Settings& config = m.config;
  Decoder d{.attention = read_heads(m, hybrid),
            .residual_scale = read_multiplier(m, {"residual_multiplier", "residual_scale"})};
  d.attention.qkv_bias = d.attention.out_bias = m.bias("attention_bias");
  d.frame.embedding_scale = read_multiplier(m, {"embedding_multiplier", "embedding_scale"});
  d.frame.logit_scale = 1 / read_multiplier(m, {"logits_scaling", "logit_scale"});
  // transformers hands a null on to PyTorch, which then scales by 1/√d.
  const double scale = read_multiplier(m, {"attention_multiplier", "attention.scale"});
  if (m.is_gguf() ? config.number("attention.scale", 0) != 0 : !config.is_null("attention_multiplier"))
    d.attention.scale = scale;
  if (!m.is_gguf()) m.legacy.first_attention_scale = scale;
  m.legacy.attention_scale = d.attention.scale.value_or(0);
  return d;
}

ExpertsSettings read_granite_experts(const Loader& m, const MlpSettings& mlp) {
  ExpertsSettings experts = read_experts(m, mlp, "num_local_experts");
  experts.module = "block_sparse_moe.";
  experts.router.hf = "router.layer|router";
  experts.storage = ExpertsSettings::stacked;
  experts.gate_up_stack.hf = "input_linear.weight|experts.gate_up_proj";
  experts.down_stack.hf = "output_linear.weight|experts.down_proj";
  return experts;
}

Decoder read_plain_granite(Loader& m) {
  Decoder d = read_granite(m);
  d.attention.rope = read_rope(m, d.attention.head_size, {.pairs = RopeRule::permuted_in_gguf});
  d.feed_forward.mlp = read_mlp(m);
  d.feed_forward.mlp.bias = m.bias("mlp_bias");
  return d;
}

void load_granite(Loader& m) { bind_decoder(m, read_plain_granite(m)); }

void load_granitemoe(Loader& m) {
  Decoder d = read_plain_granite(m);
  d.feed_forward.experts = read_granite_experts(m, d.feed_forward.mlp);
  bind_decoder(m, d);
}

// A layer's θ of 0 stands for no RoPE.
void load_granite_swa(Loader& m) {
  constexpr std::string_view kThetas = "layer_rope_theta", kRotates = "attention.rope_pattern";
  const Settings& config = m.config;
  Decoder d = read_plain_granite(m);
  d.attention.sinks = kSinks;
  d.windows = read_windows(m, [](int layer) { return layer % 4 != 0; });
  const std::vector<bool> rotates =
      config.has(kRotates) ? m.flags_per_layer(kRotates) : std::vector(m.layer_count(), true);
  const Parameters thetas = config.has(kThetas) ? config.numbers(kThetas) : Parameters();
  if (config.has(kThetas) && (std::ssize(thetas) != m.layer_count() || std::ranges::min(thetas) < 0))
    config.fail(kThetas, "must have a base, or 0, for each layer");
  d.adjust = [&](const Scope& layer, AttentionSettings& own) {
    if (!rotates[layer.index()] || (!thetas.empty() && thetas[layer.index()] == 0)) {
      own.rope.rope = {};
    } else if (!thetas.empty()) {
      own.rope = read_rope(m, own.head_size, {.forced_theta = thetas[layer.index()]});
    }
  };
  bind_decoder(m, d);
}

struct GraniteHybrid {
  Decoder decoder;
  std::vector<bool> attends;
  Mamba2Settings mamba;
};

GraniteHybrid read_hf_granite_hybrid(Loader& m) {
  const Settings& config = m.config;
  m.require({{"normalization_function", R"("rmsnorm")", "another norm"}});
  GraniteHybrid g{.decoder = read_granite(m), .mamba = read_mamba2(m)};
  for (const std::string& type :
       m.layer_types({"mamba", "linear_attention"}, config.either("layers_block_type", "layer_types")))
    g.attends.push_back(type == "full_attention");
  g.attends.resize(m.layer_count());

  const std::string positions = config.text("position_embedding_type", "nope");
  if (positions == "rope") {
    g.decoder.attention.rope = read_rope(m, g.decoder.attention.head_size);
  } else if (positions != "nope") {
    config.refuse("position_embedding_type", "positions other than rope or nope");
  }
  FeedForward& f = g.decoder.feed_forward;
  f.mlp = {.width = config.size("shared_intermediate_size", 1024),
           .module = "shared_mlp.",
           .down = {"output_linear"},
           .gate_up = {"input_linear"}};
  config.ignore({"num_experts_per_tok"});  // without experts, it means nothing
  if (config.holds("num_local_experts", "0")) {
    if (m.weights.is_from_mlx()) f.mlp = {.width = f.mlp.width};  // mlx-lm gives it the usual names
    return g;
  }
  f.experts = read_granite_experts(m, {.width = read_mlp_width(m)});
  f.experts->shared = f.mlp;
  f.experts->shared_beside = true;
  return g;
}

// Bamba's files are of this architecture too. A Granite that has no Mamba layer gets "granite" or
// "granitemoe".
GraniteHybrid read_gguf_granite(Loader& m) {
  const Settings& keys = m.config;
  const bool hybrid = m.root.text("general.architecture") == "granitehybrid";
  GraniteHybrid g{read_granite(m, hybrid),
                  hybrid ? read_gguf_attention_layers(m) : std::vector(m.layer_count(), true)};
  AttentionSettings& attention = g.decoder.attention;
  attention.rope = read_rope(m, attention.head_size, {.fraction = 1, .pairs = RopeRule::permuted_in_gguf});
  if (!keys.flag("rope.scaling.finetuned", true)) {  // llama.cpp's switch for rotation
    attention.rope.rope.frequencies.clear();
    m.legacy.rotary_width = 0;
  }
  FeedForward& f = g.decoder.feed_forward;
  f.mlp.width = read_mlp_width(m);
  keys.ignore({"expert_used_count"});
  if (keys.integer("expert_count", 0, limits::kSize, 0) > 0) f.experts = read_granite_experts(m, f.mlp);
  if (hybrid) g.mamba = read_mamba2(m);
  // The converter writes the sizes of Mamba-2 even if no layer has it.
  keys.ignore(
      {"ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank"});
  return g;
}

void load_granitemoehybrid(Loader& m) {
  const GraniteHybrid g = m.is_gguf() ? read_gguf_granite(m) : read_hf_granite_hybrid(m);
  const Decoder& d = g.decoder;
  m.legacy.mamba_groups = g.mamba.sizes.map.sources;
  m.legacy.is_newer = m.legacy.is_newer || d.feed_forward.experts;
  m.bind(d.frame, [&](LayerBuilder& layer) {
    const auto bind_mixer = [&]() -> Operation {
      if (g.attends[layer.index()]) return bind_attention(layer, d.attention);
      return bind_mamba2(layer, g.mamba);
    };
    bind_layer(layer, bind_mixer, d.feed_forward, {}, d.residual_scale);
  });
}

}  // namespace

Family granite() { return {.name = "granite", .load = load_granite}; }

Family granitemoe() {
  return {.name = "granitemoe",
          .defaults = R"({"num_local_experts": 8, "num_experts_per_tok": 2})",
          .load = load_granitemoe};
}

Family granite_swa() {
  return {.name = "granite_swa",
          .architectures = {"granite_swa"},
          .defaults = R"({"num_key_value_heads": 4, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
                          "sliding_window": 128})",
          .load = load_granite_swa};
}

Family granitemoehybrid() {
  return {.name = "granitemoehybrid",
          .architectures = {"granitehybrid", "granite", "granitemoe"},
          .defaults = R"({"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_conv_bias": true,
                          "num_local_experts": 8, "num_experts_per_tok": 2})",
          .load = load_granitemoehybrid};
}

}  // namespace firstdiff::loader
