// The text model of Gemma 4. Its global layers have wider heads, and may take their values from the keys.
// The small releases have per-layer embeddings, and last layers that borrow earlier ones' caches. One has
// experts beside its MLP.
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "core/formats/limits.h"
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

struct Gemma4 {
  std::vector<AttentionSettings> attention;  // by layer, without `rope`
  std::vector<MlpSettings> mlp;              // by layer
  std::optional<ExpertsSettings> experts;
  TwoRopes ropes;
  int embedding_size = 0;  // P
};

// per_layer_config has an object for each layer that differs, under the layer's number.
void apply_layer_overrides(const Loader& m, std::vector<AttentionSettings>& layers) {
  const Settings all = m.config.object("per_layer_config");
  for (const std::string& key : all.unread_keys()) {
    size_t index = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), index);
    if (error != std::errc() || end != key.data() + key.size() || index >= layers.size())
      all.unsupported(key, "is not the number of a layer");
    const Settings own = all.object(key);
    AttentionSettings& layer = layers[index];
    layer.head_size = own.size("head_dim", layer.head_size);
    layer.map = checked_head_map(m, "per_layer_config", layer.map.heads,
                                 own.size("num_key_value_heads", layer.map.sources));
    for (const std::string& other : own.unread_keys())
      own.refuse(other, "a setting that differs between layers");
  }
}

std::vector<AttentionSettings> read_hf_gemma4_heads(Loader& m, const std::vector<int>& windows) {
  constexpr std::string_view kGlobalKvHeads = "num_global_key_value_heads";
  const Settings& config = m.config;
  const bool values_from_keys = config.is_on("attention_k_eq_v"), listed = config.has("per_layer_config");
  std::vector<AttentionSettings> layers(windows.size(), read_heads(m));
  for (size_t i = 0; i < layers.size(); ++i) {
    AttentionSettings& own = layers[i];
    own.qkv_bias = own.out_bias = m.bias("attention_bias");
    if (windows[i] > 0) continue;
    own.values_from_keys = values_from_keys;
    if (listed) continue;
    own.head_size = config.size("global_head_dim", 512);
    if (values_from_keys)
      own.map =
          checked_head_map(m, kGlobalKvHeads, own.map.heads, config.size(kGlobalKvHeads, own.map.sources));
  }
  apply_layer_overrides(m, layers);
  return layers;
}

std::vector<AttentionSettings> read_gguf_gemma4_heads(const Loader& m, const std::vector<int>& windows) {
  m.config.ignore({"attention.value_length", "attention.value_length_swa", "attention.key_length_swa"});
  std::vector<AttentionSettings> layers;
  for (const HeadMap& map : read_gguf_head_maps(m)) {
    const size_t i = layers.size();
    layers.push_back(
        {.map = map,
         .head_size = m.config.size(windows[i] > 0 ? "attention.key_length_swa" : "attention.key_length"),
         .values_from_keys = !m.weights.has(fmt::format("blk.{}.attn_v.weight", i)) &&
                             !m.weights.has(fmt::format("blk.{}.attn_qkv.weight", i))});
  }
  return layers;
}

std::vector<AttentionSettings> read_gemma4_attention(Loader& m) {
  const std::string_view shared_key = m.key({"num_kv_shared_layers", "attention.shared_kv_layers"});
  std::vector<int> windows = read_windows(m, all_but_every(6));
  if (!m.is_gguf()) windows.back() = 0;  // as transformers has it, whatever layer_types says
  std::vector<AttentionSettings> layers =
      m.is_gguf() ? read_gguf_gemma4_heads(m, windows) : read_hf_gemma4_heads(m, windows);
  const int count = m.layer_count(), first_borrower = count - m.config.integer(shared_key, 0, count - 1, 0);
  std::map<bool, int> lenders, sizes;  // by whether they slide
  for (int i = 0; i < count; ++i) {
    AttentionSettings& own = layers[i];
    const bool slides = windows[i] > 0;
    if (sizes.emplace(slides, own.head_size).first->second != own.head_size)
      m.config.refuse("per_layer_config", "head sizes that differ between layers of one type");
    own.window = windows[i];
    own.scale = 1;
    own.qk_norm = AttentionSettings::by_head;
    own.v_norm = true;
    if (i < first_borrower) {
      lenders[slides] = i;
      continue;
    }
    if (!lenders.contains(slides))
      m.config.fail(shared_key, fmt::format("leaves layer {} no earlier one of its kind to borrow from", i));
    own.lender = lenders[slides];
    own.map = checked_head_map(m, shared_key, own.map.heads, layers[*own.lender].map.sources);
  }
  return layers;
}

TwoRopes read_gemma4_ropes(Loader& m, const std::vector<AttentionSettings>& layers) {
  const auto head_size = [&](bool slides) {
    if (m.is_gguf()) return m.config.size(slides ? "attention.key_length_swa" : "attention.key_length");
    const auto found =
        std::ranges::find(layers, slides, [](const AttentionSettings& each) { return each.window > 0; });
    return (found == layers.end() ? layers.back() : *found).head_size;
  };
  return read_two_ropes(m, head_size(false), {.theta = 1e6}, head_size(true),
                        {.theta_key = "rope_local_base_freq"});
}

Gemma4 read_gemma4(Loader& m) {
  const Settings& config = m.config;
  if (!m.is_gguf() && !config.holds("use_bidirectional_attention", R"("vision")"))
    m.require({{"use_bidirectional_attention", "false", "attention to later tokens"}});
  config.ignore({"hidden_act", "num_experts", "moe_intermediate_size"});
  Gemma4 g{read_gemma4_attention(m)};
  g.ropes = read_gemma4_ropes(m, g.attention);
  MlpSettings mlp{.activation = Activation::gelu_tanh};
  if (config.has("hidden_activation")) read_activation(config, "hidden_activation", mlp);
  const std::string_view width_key = m.key({"intermediate_size", "feed_forward_length"});
  for (const int width : m.per_layer(width_key)) {
    if (width == 0) config.fail(width_key, "must be positive");
    const bool doubled = g.attention[g.mlp.size()].lender && config.is_on("use_double_wide_mlp");
    g.mlp.emplace_back(mlp).width = doubled ? 2 * width : width;
  }
  if (m.is_gguf() ? config.integer("expert_count", 0, limits::kSize, 0) > 0
                  : config.is_on("enable_moe_block")) {
    ExpertsSettings& experts = g.experts.emplace(read_experts(m, mlp, "num_experts", {}, "top_k_experts"));
    experts.module = "";
    experts.router.hf = "router.proj";
    experts.storage = ExpertsSettings::stacked;
  }
  g.embedding_size = config.integer(
      m.key({"hidden_size_per_layer_input", "embedding_length_per_layer_input"}), 0, limits::kSize, 0);
  return g;
}

LayerEmbeddings bind_layer_embeddings(const Scope& body, int size, int64_t vocab) {
  const Loader& m = body.loader();
  const Scope scope = body.in("layer_embeddings");
  const int64_t width = int64_t{m.layer_count()} * size,
                rows = m.is_gguf() ? vocab : m.config.size("vocab_size_per_layer_input");
  if (rows < vocab) m.config.refuse("vocab_size_per_layer_input", "tokens without per-layer embeddings");
  const Stage stage = own_stage("layer_embeddings");
  return {
      scope.linear({Stage::embed, "table"}, {"embed_tokens_per_layer", "per_layer_token_embd"}, rows, width)
          .weight,
      scope.linear({stage, "projection"}, {"per_layer_model_projection", "per_layer_model_proj"}, width,
                   m.hidden),
      scope.norm({stage, "norm"}, {"per_layer_projection_norm", "per_layer_proj_norm"}, {size},
                 m.norm_style())};
}

// The MLP and the experts each have their own norms, and the router has one more.
void add_mlp_beside_experts(LayerBuilder& layer, const MlpSettings& mlp, const ExpertsSettings& settings) {
  const auto norm = [&](Stage stage, const char* name, const Name& stored) {
    return layer.norm({stage, name}, stored, {layer.hidden()}, layer.loader().norm_style());
  };
  layer.begin_mlp({});
  Branch& dense = layer.add(bind_mlp(layer, mlp));
  dense.before = norm(Stage::mlp_norm, "mlp_norm", kNormsOnBothSides.before_mlp);
  dense.after = norm(Stage::mlp_out, "dense_post_norm", {"post_feedforward_layernorm_1", "post_ffw_norm_1"});

  Experts experts = bind_experts(layer, settings);
  Norm& of_router =
      experts.router_norm.emplace(layer.weightless_norm("router_norm", static_cast<int>(layer.hidden())));
  of_router.weight = layer.parameters({Stage::router_norm, "router_norm.scale", WeightKind::factor},
                                      {"router.scale", "ffn_gate_inp.scale"}, {layer.hidden()});
  for (double& factor : of_router.weight) factor /= std::sqrt(layer.hidden());
  if (constexpr Name kFactors{"router.per_expert_scale", "ffn_down_exps.scale"};
      !layer.is_gguf() || layer.has(kFactors))
    experts.rule.factors = layer.parameters({Stage::experts_out, "expert_factors", WeightKind::factor},
                                            kFactors, {settings.count});
  experts.input_norm =
      norm(Stage::experts_in, "experts_norm", {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"});
  layer.add(std::move(experts)).after =
      norm(Stage::mlp_out, "experts_post_norm", {"post_feedforward_layernorm_2", "post_ffw_norm_2"});
}

void bind_gemma4_layer(LayerBuilder& layer, const Gemma4& g) {
  AttentionSettings attention = g.attention[layer.index()];
  attention.rope = attention.window > 0 ? g.ropes.sliding : g.ropes.global;
  const MlpSettings& mlp = g.mlp[layer.index()];
  layer.begin_mixer();
  layer.add(bind_attention(layer, attention));
  layer.norm_after(kNormsAfter.after_mixer);
  for (const Name& unused : {Name{"self_attn.k_proj", "attn_k"},
                             {"self_attn.v_proj", "attn_v"},
                             {"self_attn.k_norm", "attn_k_norm"}}) {
    if (attention.lender) layer.loader().weights.skip(layer.full(unused) + ".weight");
  }

  if (g.experts) {
    add_mlp_beside_experts(layer, mlp, *g.experts);
  } else {
    layer.begin_mlp(kNormsOnBothSides.before_mlp);
    layer.add(bind_mlp(layer, mlp));
  }
  layer.norm_after(kNormsAfter.after_mlp);

  if (const int size = g.embedding_size; size > 0) {
    layer.begin_ple();
    layer.add(EmbeddingGate{layer.index(),
                            layer.linear({Stage::ple_gate, "ple.gate"}, {"per_layer_input_gate", "inp_gate"},
                                         size, layer.hidden()),
                            layer.linear({Stage::ple_out, "ple.out", WeightKind::output},
                                         {"per_layer_projection", "proj"}, layer.hidden(), size),
                            mlp.activation});
    layer.norm_after({"post_per_layer_input_norm", "post_norm"});
  }
  if (constexpr Name kScale{"layer_scalar", "layer_output_scale.weight"};
      !layer.is_gguf() || layer.has(kScale))
    layer.scale_output(layer.parameters({Stage::output, "scale", WeightKind::factor}, kScale, {1})[0]);
}

void load_gemma4(Loader& m) {
  const Gemma4 g = read_gemma4(m);
  Frame frame{.embedding_scale = std::sqrt(m.hidden),
              .logit_softcap = read_softcap(m, {"final_logit_softcapping", "final_logit_softcapping"})};
  frame.before_layers = [&](const Scope& body, Model& model) {
    if (g.embedding_size > 0)
      model.layer_embeddings = bind_layer_embeddings(body, g.embedding_size, model.vocab);
  };
  m.bind(frame, [&](LayerBuilder& layer) { bind_gemma4_layer(layer, g); });
}

}  // namespace

Family gemma4() {
  return {.name = "gemma4",
          .text_type = "gemma4_text",
          .architectures = {"gemma4"},
          .defaults = R"({"vocab_size": 262144, "num_hidden_layers": 30, "hidden_size": 2304,
                          "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
                          "head_dim": 256, "tie_word_embeddings": true, "sliding_window": 512,
                          "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
                          "gemma4.final_logit_softcapping": 30,
                          "rope_parameters": {"full_attention": {"rope_type": "proportional",
                          "partial_rotary_factor": 0.25, "rope_theta": 1000000.0},
                          "sliding_attention": {"rope_theta": 10000.0}}})",
          .load = load_gemma4};
}

Family gemma4_unified() {
  return {.name = "gemma4_unified",
          .text_type = "gemma4_unified_text",
          .defaults = R"({"vocab_size": 262144, "num_hidden_layers": 30, "hidden_size": 2304,
                          "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
                          "head_dim": 256, "tie_word_embeddings": true, "sliding_window": 1024,
                          "rope_parameters": {"full_attention": {"rope_type": "proportional",
                          "partial_rotary_factor": 0.25, "rope_theta": 1000000.0},
                          "sliding_attention": {"rope_theta": 10000.0}}})",
          .load = load_gemma4};
}

}  // namespace firstdiff::loader
