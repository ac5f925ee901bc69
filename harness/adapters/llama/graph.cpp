#include "harness/adapters/llama/graph.h"

#include <fmt/format.h>
#include <ggml.h>

#include <algorithm>
#include <charconv>
#include <initializer_list>

namespace firstdiff::llama {
namespace {

using enum Stage;

struct Weight {
  int layer;
  std::string_view name;  // "attn_q"
};

// From "blk.3.attn_q.weight", which the scheduler wraps in "CUDA0#" and "#0" when it copies it to another
// device. A view of it has a name that starts alike.
std::optional<Weight> layer_weight(const ggml_tensor* tensor) {
  constexpr std::string_view kPrefix = "blk.";
  const std::string_view text = tensor ? tensor->name : "";
  const size_t start = text.find(kPrefix);
  if (start == std::string_view::npos) return std::nullopt;
  int layer = 0;
  const char* end = text.data() + text.size();
  const auto [dot, error] = std::from_chars(text.data() + start + kPrefix.size(), end, layer);
  if (error != std::errc() || dot == end) return std::nullopt;
  const std::string_view rest(dot + 1, end);
  return Weight{
      layer, rest.substr(0, std::min({rest.find(".weight"), rest.find(".bias"), rest.find_first_of("# ")}))};
}

bool is_weight(const ggml_tensor* tensor, std::string_view name) {
  const auto weight = layer_weight(tensor);
  return weight && weight->name == name;
}

// A tensor of one value may be the scale of a weight, which multiplies its product. Or it is that of a cache,
// which may be another layer's.
std::optional<Weight> factor_applied(const ggml_tensor& factor) {
  constexpr std::string_view kScale = ".scale";
  std::optional<Weight> weight = layer_weight(&factor);
  if (!weight || ggml_nelements(&factor) != 1) return weight;
  if (weight->name.ends_with(".k_scale") || weight->name.ends_with(".v_scale")) return std::nullopt;
  if (weight->name.ends_with(kScale)) weight->name.remove_suffix(kScale.size());
  return weight;
}

std::optional<Weight> weight_applied(const ggml_tensor& node) {
  if (node.op == GGML_OP_MUL_MAT || node.op == GGML_OP_MUL_MAT_ID) return layer_weight(node.src[0]);
  // A stacked weight's separate biases are joined first.
  if (node.op == GGML_OP_ADD && node.src[1]->op == GGML_OP_CONCAT && layer_weight(node.src[1]->src[1]))
    return weight_applied(*node.src[0]);
  if (node.op == GGML_OP_MUL) return factor_applied(*node.src[1]);
  return node.op == GGML_OP_ADD ? layer_weight(node.src[1]) : std::nullopt;
}

bool is_unary(const ggml_tensor& node, ggml_unary_op op) {
  return node.op == GGML_OP_UNARY && ggml_get_unary_op(&node) == op;
}

bool is_lookup(const ggml_tensor& node) {
  return node.op == GGML_OP_GET_ROWS && std::string_view(node.src[0]->name).starts_with("token_embd.weight");
}

bool share_memory(const ggml_tensor& a, const ggml_tensor& b) {
  const auto start = [](const ggml_tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data); };
  return a.buffer == b.buffer && start(a) < start(b) + ggml_nbytes(&b) &&
         start(b) < start(a) + ggml_nbytes(&a);
}

// What a RoPE node turns.
struct Turned {
  std::string_view weight;  // the last one before it; empty for any other node
  bool first_part = true;   // of that weight's product
};

Turned turned_by(const ggml_tensor& node) {
  Turned turned;
  if (node.op != GGML_OP_ROPE) return turned;
  for (const ggml_tensor* at = node.src[0]; at && turned.weight.empty(); at = at->src[0]) {
    if (const auto weight = weight_applied(*at)) turned.weight = weight->name;
    turned.first_part = turned.first_part && at->view_offs == 0;
  }
  return turned;
}

// The convolution of which this node is the SiLU, perhaps after a bias or a change of shape; or null.
const ggml_tensor* activated_convolution(const ggml_tensor& node) {
  if (!is_unary(node, GGML_UNARY_OP_SILU)) return nullptr;
  const ggml_tensor* at = node.src[0];
  while (at->op == GGML_OP_ADD || at->op == GGML_OP_RESHAPE) at = at->src[0];
  return at->op == GGML_OP_SSM_CONV ? at : nullptr;
}

// Older releases have no branches in a graph, and no such flag.
template <class Flag = ggml_tensor_flag>
bool is_computed(const ggml_tensor& node) {
  if constexpr (requires { Flag::GGML_TENSOR_FLAG_COMPUTE; }) {
    return (node.flags & Flag::GGML_TENSOR_FLAG_COMPUTE) != 0;
  } else {
    return true;
  }
}

// The stages that one node shows. One name of llama.cpp's means different things in different kinds of layer,
// so each operation has its own rules. They may give stages that are not in the table.
class Finder {
 public:
  Finder(const Schema& table, const ggml_tensor& node, GraphReader::Progress& progress)
      : table_(table), node_(node), progress_(progress), layer_(progress.layer), name_(node.name) {
    if (const auto weight = weight_applied(node)) weight_ = weight->name;
    if (const std::string suffix = "-" + std::to_string(layer_); name_.ends_with(suffix))
      name_.remove_suffix(suffix.size());
  }

  std::vector<Tap> taps;

  void outside_layers() {
    if (name_ == "inp_per_layer") taps.push_back({{kNoLayer, own_stage("layer_embeddings")}, &node_});
    if (name_ == "result_norm") taps.push_back({{kNoLayer, final_norm}, &node_});
    if (name_ == "result_output") taps.push_back({{kNoLayer, logits}, &node_});
  }

  void in(const Layer& layer) {
    norms(layer);
    residuals(layer);
    for (const Sublayer& sublayer : layer.sublayers) {
      for (size_t i = 0; i < sublayer.branches.size(); ++i) {
        std::visit([&](const auto& m) { read(m, result_of(sublayer, i)); }, sublayer.branches[i].operation);
      }
      if (sublayer.branches.size() > 1)
        named(sublayer.kind == Sublayer::mixer ? "layer_out" : "ffn_moe_combined", result_of(sublayer));
    }
  }

 private:
  bool has(Stage stage) const { return table_.find({layer_, stage}) != nullptr; }
  int64_t width(Stage stage) const { return table_.at({layer_, stage}).width(); }
  bool is_product(std::string_view weight) const { return weight_ == weight && node_.op == GGML_OP_MUL_MAT; }

  void add(Stage stage, const ggml_tensor* tensor, Tap::Form form = Tap::rows) {
    taps.push_back({{layer_, stage}, tensor, form});
  }
  void add(Stage stage, Part part) { taps.push_back({{layer_, stage}, &node_, Tap::rows, part}); }
  // The node is the stage's channels from `target` on.
  void add_piece(Stage stage, int64_t target, int64_t count) { add(stage, Part{count, 0, count, target}); }
  void add_input(const ggml_tensor* stream) {
    add(input, stream);
    if (layer_ == 0) taps.push_back({{kNoLayer, embed}, stream});
  }

  // Of several nodes with one name, the last has the stage.
  void named(std::string_view name, Stage stage) {
    if (name_ == name) add(stage, &node_);
  }
  // The weight's product makes the stage, and then its bias does.
  void weighted(std::string_view weight, Stage stage) {
    if (weight_ == weight) add(stage, &node_);
  }
  // The same, for a product that takes the stage `from`.
  void weighted(std::string_view weight, Stage from, Stage stage) {
    weighted(weight, stage);
    if (is_product(weight)) add(from, node_.src[1]);
  }
  // The product has these stages side by side in each row.
  void stacked(std::string_view weight, std::initializer_list<Stage> stages) {
    if (weight_ != weight || !std::ranges::all_of(stages, [&](Stage stage) { return has(stage); })) return;
    int64_t period = 0, first = 0;
    for (const Stage stage : stages) period += width(stage);
    for (const Stage stage : stages) {
      add(stage, Part{period, first, width(stage)});
      first += width(stage);
    }
  }

  // A norm's input is the residual stream. That keeps its memory until it is added to, so a graph that drops
  // the sum may have written the norm over it. Null then, and for a node that is not a norm's weighting.
  const ggml_tensor* normalised_stream() const {
    if (node_.op != GGML_OP_MUL) return nullptr;
    const ggml_tensor& norm = *node_.src[0];
    if (norm.op != GGML_OP_RMS_NORM && norm.op != GGML_OP_NORM) return nullptr;
    return share_memory(*norm.src[0], norm) || share_memory(*norm.src[0], node_) ? nullptr : norm.src[0];
  }

  void norms(const Layer& layer) {
    const ggml_tensor* stream = normalised_stream();
    if (weight_ == "attn_norm") {  // also in a layer that has an MLP alone
      add(layer.sublayers[0].kind == Sublayer::mixer ? mixer_norm : mlp_norm, &node_);
      if (stream) add_input(stream);
    }
    const bool follows_mixer = has(mixer_post_norm);
    if (weight_ == "ffn_norm" || weight_ == "attn_norm_2" ||
        (weight_ == "post_attention_norm" && !follows_mixer)) {
      add(mlp_norm, &node_);
      if (stream) add(mixer_residual, stream);
    }
    weighted("post_attention_norm", mixer_post_norm);
    weighted("post_ffw_norm", mlp_post_norm);
    weighted("post_norm", ple_post_norm);
    if (weight_ == "post_ffw_norm_1") add(own_stage("mlp_post_norm_0"), &node_);
    if (weight_ == "post_ffw_norm_2") add(own_stage("mlp_post_norm_1"), &node_);
  }

  void residuals(const Layer& layer) {
    // Without a norm before it, a sublayer's products take the residual stream itself.
    for (const Sublayer& sublayer : layer.sublayers) {
      if (sublayer.before || sublayer.shares_input || sublayer.branches.size() > 1) continue;
      if (sublayer.kind == Sublayer::mixer && (is_product("attn_q") || is_product("attn_qkv")))
        add_input(node_.src[1]);
      if (sublayer.kind == Sublayer::mlp && is_product("ffn_up")) add(mixer_residual, node_.src[1]);
    }
    // In Nemotron-H's layers of an MLP alone, l_out is the MLP's result, before the sum.
    if (layer.sublayers[0].kind == Sublayer::mixer) named("l_out", output);
    named("nemotron_h_block_out", output);
    // The last layer's is renamed for a draft model. Most families give h_nextn to the final norm instead.
    named("h_pre_norm", output);
    if (node_.op == GGML_OP_ADD && node_.src[1]->op != GGML_OP_NONE) named("h_nextn", output);
  }

  // With a rotated cache, the node of that name is a sum of rotated values, and a later one turns it back.
  void attention_result() {
    named("kqv_out", attn);
    if (node_.op == GGML_OP_RESHAPE && rotation_in(*node_.src[0]) &&
        std::string_view(node_.src[0]->src[1]->name).starts_with("kqv_out"))
      add(attn, &node_);
  }

  void read(const Attention& m, Stage out) {
    weighted("attn_q", q_proj);
    weighted("attn_k", k_proj);
    weighted("attn_v", v_proj);
    stacked("attn_qkv", {q_proj, k_proj, v_proj});
    weighted("attn_gate", gate_proj);
    weighted("attn_q_norm", q_norm);
    weighted("attn_k_norm", k_norm);
    if (node_.op == GGML_OP_RMS_NORM) {  // those without a weight
      named("Qcur_normed", q_norm);
      named("Kcur_normed", k_norm);
      named("Vcur_normed", v_norm);
    }
    const auto [turned, first_part] = turned_by(node_);
    if (turned == "attn_qkv") add(first_part ? q_rope : k_rope, &node_);
    if (turned == "attn_q" || turned == "attn_q_norm") add(q_rope, &node_);
    if (turned == "attn_k" || turned == "attn_k_norm") add(k_rope, &node_);

    attention_result();
    named("attn_pregate", attn);
    // Elsewhere attn_out is a product, or the residual stream.
    if (m.gate && (node_.op == GGML_OP_RESHAPE || node_.op == GGML_OP_CONT)) named("attn_out", attn);
    named("attn_gated", attn_gated);
    if (m.out.scale.empty()) {
      weighted("attn_output", out);
    } else {
      named("attn_out_scaled", out);
    }
  }

  // llama.cpp absorbs the keys' and values' matrices into the attention, unless the file is an old one that
  // has the two as attn_kv_b.
  void read(const LatentAttention& m, Stage out) {
    const int64_t own = m.own_size(), rotary = m.rotary_size(), value = m.value_size(), heads = m.heads;
    weighted("attn_q_a", q_a_proj);
    weighted("attn_q_a_norm", q_a_norm);
    if (weight_ == "attn_q" || weight_ == "attn_q_b") {
      add(q_proj, &node_);
      add(q_rope, Part{own + rotary, 0, own, 0, heads, own + rotary});  // the channels that do not turn
    }
    weighted("attn_kv_a_mqa", kv_a_proj);
    weighted("attn_kv_a_norm", kv_a_norm);
    if (weight_ == "attn_kv_a_mqa" && !m.rotates()) add(rope_key, Part{m.rank() + rotary, m.rank(), rotary});
    if (weight_ == "attn_kv_b") {
      add(k_proj, Part{own + value, 0, own, 0, heads, own});
      add(v_proj, Part{own + value, own, value, 0, heads, value});
    }
    const std::string_view turned = turned_by(node_).weight;
    if (turned == "attn_kv_a_mqa") add(rope_key, &node_);
    if (turned == "attn_q" || turned == "attn_q_b") {
      const int64_t head = node_.ne[0];  // the whole head, or its rotary channels
      if (head >= rotary) add(q_rope, Part{head, head - rotary, rotary, own, heads, own + rotary});
    }
    attention_result();
    weighted("attn_output", out);
  }

  void read(const GatedDeltaNet& m, Stage out) {
    weighted("attn_qkv", qkv_proj);
    weighted("attn_gate", z_proj);
    stacked("attn_qkv_gate", {qkv_proj, z_proj});
    weighted("ssm_beta", b_proj);
    weighted("ssm_alpha", a_proj);
    stacked("ssm_beta_alpha", {b_proj, a_proj});
    const int64_t keys = int64_t{m.map.sources} * m.key_size, values = int64_t{m.map.heads} * m.value_size;
    if (weight_ == "ssm_in") {  // in old files of Qwen3-Next. By key head: q, k, its value heads' v, their z
      const int64_t runs = m.map.sources, k = m.key_size, v = values / runs, period = 2 * (k + v);
      add(qkv_proj, Part{period, 0, k, 0, runs, k});
      add(qkv_proj, Part{period, k, k, keys, runs, k});
      add(qkv_proj, Part{period, 2 * k, v, 2 * keys, runs, v});
      add(z_proj, Part{period, 2 * k + v, v, 0, runs, v});
    }
    if (weight_ == "ssm_ba") {  // by key head: the b of its value heads, then their a
      const int64_t count = m.map.heads / m.map.sources;
      add(b_proj, Part{2 * count, 0, count, 0, m.map.sources, count});
      add(a_proj, Part{2 * count, count, count, 0, m.map.sources, count});
    }
    named("conv_output_silu", conv);
    named("attn_output", scan);
    weighted("ssm_out", scan_gated, out);

    // Kimi's has a matrix and a convolution for each of q, k and v.
    const ggml_tensor* convolution = activated_convolution(node_);
    const auto third = [&](std::string_view matrix, std::string_view kernel, int64_t target, int64_t count) {
      if (weight_ == matrix) add_piece(qkv_proj, target, count);
      if (convolution && is_weight(convolution->src[1], kernel)) add_piece(conv, target, count);
    };
    third("attn_q", "ssm_conv1d_q", 0, keys);
    third("attn_k", "ssm_conv1d_k", keys, keys);
    third("attn_v", "ssm_conv1d_v", 2 * keys, values);
    weighted("ssm_f_a", a_down);
    weighted("ssm_f_b", a_proj);
    weighted("ssm_g_a", z_down);
    weighted("ssm_g_b", z_proj);
    weighted("attn_output", scan_gated, out);
  }

  void read(const Mamba1& m, Stage out) {
    stacked("ssm_in", {conv_in, z_proj});
    weighted("ssm_x", x_proj);
    const int64_t rank = m.dt.inputs();
    if (weight_ == "ssm_dt_norm") add_piece(x_norm, 0, rank);
    if (weight_ == "ssm_b_norm") add_piece(x_norm, rank, m.state_size);
    if (weight_ == "ssm_c_norm") add_piece(x_norm, rank + m.state_size, m.state_size);
    if (is_product("ssm_dt")) add(dt_proj, &node_);  // without its bias
    read_mamba(out);
  }

  void read(const Mamba2&, Stage out) {
    stacked("ssm_in", {z_proj, conv_in, dt_proj});
    read_mamba(out);
  }

  void read_mamba(Stage out) {
    if (activated_convolution(node_)) add(conv, &node_);
    if (node_.op == GGML_OP_ADD && node_.src[1]->op == GGML_OP_MUL &&
        is_weight(node_.src[1]->src[1], "ssm_d"))
      add(scan, &node_);
    weighted("ssm_out", scan_gated, out);
  }

  void read(const ShortConv&, Stage out) {
    weighted("shortconv.in_proj", in_proj);
    if (node_.op == GGML_OP_MUL && node_.src[0]->op == GGML_OP_VIEW && node_.src[1]->op == GGML_OP_VIEW)
      add(conv_in, &node_);  // two thirds of in_proj
    if (node_.op == GGML_OP_SSM_CONV) add(conv, &node_);
    weighted("shortconv.out_proj", conv_gated, out);
  }

  void read(const Rwkv6&, Stage out) {
    weighted("time_mix_gate", gate_proj);
    if (is_unary(node_, GGML_UNARY_OP_NEG)) add(log_decay, &node_);  // the decay is exp(-exp(x))
    if (node_.op == GGML_OP_GATED_LINEAR_ATTN) add(scan, &node_, Tap::rows_then_state);
    read_rwkv(out);
  }

  void read(const Rwkv7&, Stage out) {
    weighted("time_mix_g2", gate_proj);
    weighted("time_mix_a0", a_proj);
    if (node_.op == GGML_OP_SCALE && is_unary(*node_.src[0], GGML_UNARY_OP_SIGMOID)) add(log_decay, &node_);
    if (node_.op == GGML_OP_RWKV_WKV7) {
      add(v_mixed, node_.src[3]);  // after r, w and k
      add(scan, &node_, Tap::rows_then_state);
    }
    read_rwkv(out);
  }

  void read_rwkv(Stage out) {
    weighted("time_mix_receptance", r_proj);
    weighted("time_mix_key", k_proj);
    weighted("time_mix_value", v_proj);
    weighted("time_mix_output", scan_gated, out);
  }

  void read(const ChannelMix&, Stage out) {
    weighted("channel_mix_key", mlp_up);
    weighted("channel_mix_value", mlp_act, out);
  }

  void read(const Mlp& m, Stage out) { read_mlp(m, "ffn_gate", "ffn_up", "ffn_down", out); }

  void read_mlp(const Mlp& m, std::string_view gate, std::string_view up, std::string_view down, Stage out) {
    weighted(gate, mlp_gate);
    if (node_.ne[0] == m.up.outputs()) {
      weighted(up, mlp_up);
    } else {
      stacked(up, {mlp_gate, mlp_up});
    }
    weighted(down, mlp_act, out);
  }

  void read(const Experts& m, Stage out) {
    weighted("ffn_gate_inp.scale", router_norm);
    weighted("ffn_gate_inp", router);
    weighted("exp_probs_b", router_scores);
    if (m.rule.bias.empty() && m.rule.groups > 1) named("ffn_moe_probs", router_scores);
    weighted("pre_ffw_norm_2", experts_in);
    weighted("ffn_latent_down", experts_in);
    read_choice(m);
    if (m.shared) read_mlp(*m.shared, "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp", shared_out);

    // Without a shared expert, a family may rename the sum, whose terms are views of one tensor.
    const bool is_sum = name_ == "ffn_moe_out" ||
                        (name_ == "ffn_out" && node_.op == GGML_OP_ADD && node_.src[1]->op == GGML_OP_VIEW);
    if (is_sum) add(experts_out, &node_);
    weighted("ffn_latent_up", routed_out);
    const bool is_routed = m.latent_out ? weight_ == "ffn_latent_up" : is_sum;
    if (is_routed) progress_.routed = &node_;
    if (m.shared ? node_.op == GGML_OP_ADD && node_.src[0] == progress_.routed : is_routed) add(out, &node_);
  }

  // The choice and the weights are read where they are used, so they are those that made the result.
  void read_choice(const Experts& m) {
    if (node_.op == GGML_OP_MUL_MAT_ID && weight_ == "ffn_down_exps")
      add(expert_weights, node_.src[2], Tap::experts);
    if (node_.op != GGML_OP_MUL) return;
    const ggml_tensor* by = node_.src[1];
    // In other models, a tensor of that name is a part of the weights.
    if (!m.rule.factors.empty() && by->op == GGML_OP_GET_ROWS && by->src[0]->op == GGML_OP_REPEAT &&
        is_weight(by->src[0]->src[0], "ffn_down_exps.scale")) {
      add(expert_weights, by, Tap::expert_factors);
      progress_.factors = true;
    }
    if (name_ == "ffn_moe_weighted" && progress_.factors == !m.rule.factors.empty())
      add(expert_weights, by, Tap::expert_weights);
  }

  void read(const EmbeddingGate&, Stage out) {
    weighted("inp_gate", mlp_residual, ple_gate);
    weighted("proj", ple_act, out);
  }

  const Schema& table_;
  const ggml_tensor& node_;
  GraphReader::Progress& progress_;
  int layer_;
  std::string_view name_;    // without the layer's suffix
  std::string_view weight_;  // that the node applies, if any
};

}  // namespace

Stage result_of(const Sublayer& sublayer) {
  return sublayer.kind == Sublayer::mixer ? mixer_out : sublayer.kind == Sublayer::mlp ? mlp_out : ple_out;
}

Stage result_of(const Sublayer& sublayer, size_t branch) {
  const Stage sum = result_of(sublayer);
  return sublayer.branches.size() == 1 ? sum : own_stage(fmt::format("{}_{}", name_of(sum), branch));
}

bool runs(const ggml_tensor& node) { return is_computed(node); }

std::optional<Rotation> rotation_in(const ggml_tensor& node) {
  if (node.op != GGML_OP_MUL_MAT) return std::nullopt;
  const std::string_view matrix = node.src[0]->name;
  const auto size = static_cast<int>(node.src[0]->ne[0]);
  if (matrix.find("k_rot") != std::string_view::npos) return Rotation{k_cache, size};
  if (matrix.find("v_rot") != std::string_view::npos) return Rotation{v_cache, size};
  return std::nullopt;
}

std::vector<Tap> GraphReader::taps_at(const ggml_tensor& node) {
  if (is_lookup(node)) {
    progress_ = {};
    return {{{}, node.src[1], Tap::tokens}};
  }
  if (const auto weight = weight_applied(node); weight && weight->layer != progress_.layer)
    progress_ = {weight->layer};

  Finder finder(table_, node, progress_);
  finder.outside_layers();
  if (progress_.layer >= 0 && progress_.layer < std::ssize(model_.layers))
    finder.in(model_.layers[progress_.layer]);
  std::erase_if(finder.taps, [&](const Tap& tap) { return table_.find(tap.id) == nullptr; });
  return std::move(finder.taps);
}

}  // namespace firstdiff::llama
