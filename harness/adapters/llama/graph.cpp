#include "harness/adapters/llama/graph.h"

#include <ggml.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <span>

namespace firstdiff::llama {
namespace {

// The stage that a weight's product makes, and then its bias.
const std::map<std::string_view, Stage> kByWeight{
    {"attn_norm", Stage::mixer_norm},
    {"attn_q", Stage::q_proj},
    {"attn_k", Stage::k_proj},
    {"attn_v", Stage::v_proj},
    {"attn_q_norm", Stage::q_norm},
    {"attn_k_norm", Stage::k_norm},
    {"attn_output", Stage::mixer_out},
    {"attn_gate", Stage::z_proj},
    {"ssm_beta", Stage::b_proj},
    {"ssm_alpha", Stage::a_proj},
    {"ssm_out", Stage::mixer_out},
    {"shortconv.in_proj", Stage::in_proj},
    {"shortconv.out_proj", Stage::mixer_out},
    {"time_mix_receptance", Stage::r_proj},
    {"time_mix_key", Stage::k_proj},
    {"time_mix_value", Stage::v_proj},
    {"time_mix_gate", Stage::gate_proj},
    {"time_mix_g2", Stage::gate_proj},
    {"time_mix_a0", Stage::a_proj},
    {"time_mix_output", Stage::mixer_out},
    {"ffn_norm", Stage::mlp_norm},
    {"post_attention_norm", Stage::mlp_norm},
    {"attn_norm_2", Stage::mlp_norm},
    {"ffn_gate", Stage::mlp_gate},
    {"ffn_up", Stage::mlp_up},
    {"ffn_down", Stage::mlp_out},
    {"channel_mix_key", Stage::mlp_up},
    {"channel_mix_value", Stage::mlp_out},
    {"ffn_gate_inp", Stage::router},
    {"ffn_gate_shexp", Stage::mlp_gate},
    {"ffn_up_shexp", Stage::mlp_up},
    {"ffn_down_shexp", Stage::shared_out},
};

// The stages that a stacked weight's product has side by side in each row, of those that the layer has.
const std::map<std::string_view, std::vector<Stage>> kByStackedWeight{
    {"attn_qkv", {Stage::qkv_proj, Stage::q_proj, Stage::k_proj, Stage::v_proj}},
    {"attn_qkv_gate", {Stage::qkv_proj, Stage::z_proj}},
    {"ssm_beta_alpha", {Stage::b_proj, Stage::a_proj}},
    {"ssm_in", {Stage::z_proj, Stage::conv_in, Stage::dt_proj}},
};

// Without the layer's suffix. Of several nodes with one name, the last has the stage.
const std::map<std::string_view, Stage>
    kByName{
        {"kqv_out", Stage::attn},          {"attn_pregate", Stage::attn},
        {"attn_gated", Stage::attn_gated}, {"conv_output_silu", Stage::conv},
        {"attn_output", Stage::scan},  // in an attention layer it means another tensor, but there is no scan
        {"mamba2_y_add_d", Stage::scan},   {"ffn_moe_out", Stage::experts_out},
        {"l_out", Stage::output},          {"h_pre_norm", Stage::output},
    };

struct Weight {
  int layer;
  std::string_view name;  // "attn_q"
};

// From "blk.3.attn_q.weight", which the scheduler wraps in more text when it copies it to another device.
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
  return Weight{layer, rest.substr(0, std::min(rest.find(".weight"), rest.find(".bias")))};
}

std::optional<Weight> weight_applied(const ggml_tensor& node) {
  if (node.op == GGML_OP_MUL_MAT || node.op == GGML_OP_MUL_MAT_ID) return layer_weight(node.src[0]);
  // A stacked weight's separate biases are joined first.
  if (node.op == GGML_OP_ADD && node.src[1]->op == GGML_OP_CONCAT && layer_weight(node.src[1]->src[1]))
    return weight_applied(*node.src[0]);
  if (node.op == GGML_OP_MUL || node.op == GGML_OP_ADD) return layer_weight(node.src[1]);
  return std::nullopt;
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

// The stages that one node shows. Some may not be in this layer's table.
struct Finder {
  const Schema& table;
  const ggml_tensor& node;
  int layer;
  std::vector<Tap>& taps;

  void add(Stage stage, const ggml_tensor* tensor, Tap::Form form = Tap::rows) const {
    taps.push_back({{layer, stage}, tensor, form});
  }
  std::string_view name() const {
    const std::string_view whole = node.name;
    const std::string suffix = "-" + std::to_string(layer);
    return whole.substr(0, whole.size() - (whole.ends_with(suffix) ? suffix.size() : 0));
  }
  bool applies(std::string_view weight) const {
    const auto applied = weight_applied(node);
    return applied && applied->name == weight;
  }

  void by_stacked_weight(std::string_view weight) const {
    const auto found = kByStackedWeight.find(weight);
    if (found == kByStackedWeight.end()) return;
    const size_t first = taps.size();
    int64_t width = 0;
    for (const Stage stage : found->second) {
      const StageInfo* part = table.find({layer, stage});
      if (!part) continue;
      taps.push_back({part->id, &node, Tap::columns, width});
      width += part->width();
    }
    for (Tap& tap : std::span(taps).subspan(first)) tap.row_width = width;
  }
  // A norm's input is the residual stream. That keeps its memory until it is added to, so a graph that drops
  // the sum may have written the norm over it.
  void residual_before(Stage stage) const {
    const ggml_tensor &norm = *node.src[0], *residual = norm.src[0];
    if (share_memory(*residual, norm) || share_memory(*residual, node)) return;
    if (stage == Stage::mixer_norm) add(Stage::input, residual);
    if (stage == Stage::mixer_norm && layer == 0) taps.push_back({{kNoLayer, Stage::embed}, residual});
    if (stage == Stage::mlp_norm) add(Stage::mixer_residual, residual);
  }
  void by_weight(std::string_view weight) const {
    by_stacked_weight(weight);
    const auto found = kByWeight.find(weight);
    if (found == kByWeight.end()) return;
    const Stage stage = found->second;
    add(stage, &node);

    const ggml_op before = node.src[0]->op;
    if (node.op == GGML_OP_MUL && (before == GGML_OP_RMS_NORM || before == GGML_OP_NORM))
      residual_before(stage);
    if (node.op != GGML_OP_MUL_MAT) return;
    if (stage == Stage::mlp_out || stage == Stage::shared_out) add(Stage::mlp_act, node.src[1]);
    if (stage == Stage::mixer_out) {
      for (const Stage gated : {Stage::scan_gated, Stage::conv_gated}) add(gated, node.src[1]);
    }
  }
  void by_name() const {
    if (name() == "result_norm") taps.push_back({{kNoLayer, Stage::final_norm}, &node});
    if (name() == "result_output") taps.push_back({{kNoLayer, Stage::logits}, &node});
    if (const auto found = kByName.find(name()); found != kByName.end()) add(found->second, &node);
  }

  // A rotation is known by the last weight before it. Of a stacked weight's product, q is the first part.
  void operator()(const Attention&) const {
    if (node.op != GGML_OP_ROPE) return;
    std::optional<Weight> last;
    bool first_part = true;
    for (const ggml_tensor* at = node.src[0]; at && !last; at = at->src[0]) {
      last = weight_applied(*at);
      first_part = first_part && at->view_offs == 0;
    }
    if (!last) return;
    if (last->name == "attn_qkv") add(first_part ? Stage::q_rope : Stage::k_rope, &node);
    if (last->name == "attn_q" || last->name == "attn_q_norm") add(Stage::q_rope, &node);
    if (last->name == "attn_k" || last->name == "attn_k_norm") add(Stage::k_rope, &node);
  }
  template <class Other>
  void operator()(const Other&) const {}
  void operator()(const Rwkv6&) const {
    if (is_unary(node, GGML_UNARY_OP_NEG)) add(Stage::log_decay, &node);  // the decay is exp(-exp(x))
    if (node.op == GGML_OP_GATED_LINEAR_ATTN) add(Stage::scan, &node, Tap::rows_then_state);
  }
  void operator()(const Mamba2&) const {
    if (is_unary(node, GGML_UNARY_OP_SILU)) add(Stage::conv, &node);
  }
  void operator()(const ShortConv&) const {
    if (node.op == GGML_OP_MUL && node.src[0]->op == GGML_OP_VIEW && node.src[1]->op == GGML_OP_VIEW)
      add(Stage::conv_in, &node);  // two thirds of in_proj
    if (node.op == GGML_OP_SSM_CONV) add(Stage::conv, &node);
  }
  void operator()(const Rwkv7&) const {
    if (node.op == GGML_OP_SCALE && is_unary(*node.src[0], GGML_UNARY_OP_SIGMOID))
      add(Stage::log_decay, &node);
    if (node.op != GGML_OP_RWKV_WKV7) return;
    add(Stage::v_mixed, node.src[3]);  // after r, w and k
    add(Stage::scan, &node, Tap::rows_then_state);
  }

  // The choice and the weights are read where they are used, so they are those that made the result.
  void experts() const {
    if (node.op == GGML_OP_MUL_MAT_ID && applies("ffn_down_exps"))
      add(Stage::expert_weights, node.src[2], Tap::experts);
    if (node.op == GGML_OP_MUL && name() == "ffn_moe_weighted")
      add(Stage::expert_weights, node.src[1], Tap::expert_weights);
    if (name() == "ffn_out") add(Stage::mlp_out, &node);
  }
};

}  // namespace

bool runs(const ggml_tensor& node) { return (node.flags & GGML_TENSOR_FLAG_COMPUTE) != 0; }

std::vector<Tap> GraphReader::taps_at(const ggml_tensor& node) {
  if (is_lookup(node)) return {{{}, node.src[1], Tap::tokens}};
  const auto weight = weight_applied(node);
  if (weight) layer_ = weight->layer;

  std::vector<Tap> taps;
  const Finder finder{table_, node, layer_, taps};
  if (weight) finder.by_weight(weight->name);
  finder.by_name();
  if (layer_ >= 0 && layer_ < std::ssize(model_.layers)) {
    const Layer& layer = model_.layers[layer_];
    std::visit(finder, layer.sublayers[0].branches[0].operation);
    if (layer.find<Experts>() != nullptr) finder.experts();
  }
  std::erase_if(taps, [&](const Tap& tap) { return table_.find(tap.id) == nullptr; });
  return taps;
}

}  // namespace firstdiff::llama
