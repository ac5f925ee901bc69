#include "harness/adapters/llama/graph.h"

#include <ggml.h>

#include <charconv>
#include <map>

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
    {"attn_qkv", Stage::qkv_proj},
    {"attn_gate", Stage::z_proj},
    {"ssm_beta", Stage::b_proj},
    {"ssm_alpha", Stage::a_proj},
    {"ssm_out", Stage::mixer_out},
    {"time_mix_receptance", Stage::r_proj},
    {"time_mix_key", Stage::k_proj},
    {"time_mix_value", Stage::v_proj},
    {"time_mix_gate", Stage::gate_proj},
    {"time_mix_output", Stage::mixer_out},
    {"ffn_norm", Stage::mlp_norm},
    {"post_attention_norm", Stage::mlp_norm},
    {"ffn_gate", Stage::mlp_gate},
    {"ffn_up", Stage::mlp_up},
    {"ffn_down", Stage::mlp_out},
};

// Without the layer's suffix. Of several nodes with one name, the last has the stage.
const std::map<std::string_view, Stage> kByName{
    {"Qcur", Stage::q_rope},
    {"Kcur", Stage::k_rope},
    {"kqv_out", Stage::attn},
    {"attn_pregate", Stage::attn},
    {"attn_gated", Stage::attn_gated},
    {"conv_output_silu", Stage::conv},
    {"attn_output", Stage::scan},  // in an attention layer it means another tensor, but there is no scan
    {"ffn_inp", Stage::mixer_residual},
    {"attn_residual", Stage::mixer_residual},
    {"ffn_swiglu", Stage::mlp_act},
    {"l_out", Stage::output},
    {"h_pre_norm", Stage::output},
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
  return Weight{layer, rest.substr(0, rest.find('.'))};
}

bool is_lookup(const ggml_tensor& node) {
  return node.op == GGML_OP_GET_ROWS && std::string_view(node.src[0]->name).starts_with("token_embd.weight");
}

}  // namespace

void GraphReader::by_weight(const ggml_tensor& node, std::vector<Tap>& taps) {
  const bool product = node.op == GGML_OP_MUL_MAT;
  if (!product && node.op != GGML_OP_MUL && node.op != GGML_OP_ADD) return;
  const auto weight = layer_weight(node.src[product ? 0 : 1]);
  if (!weight) return;
  layer_ = weight->layer;
  const auto found = kByWeight.find(weight->name);
  if (found == kByWeight.end()) return;

  const Stage stage = found->second;
  taps.push_back({{layer_, stage}, &node});
  // The residual outlives its norm, since it is added to later.
  if (stage == Stage::mixer_norm && node.src[0]->op == GGML_OP_RMS_NORM)
    taps.push_back({{layer_, Stage::input}, node.src[0]->src[0]});
  if (stage == Stage::mixer_out && product) taps.push_back({{layer_, Stage::scan_gated}, node.src[1]});
}

void GraphReader::by_name(const ggml_tensor& node, std::vector<Tap>& taps) const {
  const std::string_view name = node.name;
  if (name == "result_norm") taps.push_back({{kNoLayer, Stage::final_norm}, &node});
  if (name == "result_output") taps.push_back({{kNoLayer, Stage::logits}, &node});

  const std::string suffix = "-" + std::to_string(layer_);
  const auto found = kByName.find(name.substr(0, name.size() - (name.ends_with(suffix) ? suffix.size() : 0)));
  if (found == kByName.end()) return;
  const bool rotated = found->second == Stage::q_rope || found->second == Stage::k_rope;
  if (!rotated || node.op == GGML_OP_ROPE) taps.push_back({{layer_, found->second}, &node});
}

std::vector<Tap> GraphReader::taps_at(const ggml_tensor& node) {
  if (is_lookup(node)) return {{{kNoLayer, Stage::embed}, &node}};
  std::vector<Tap> taps;
  by_weight(node, taps);
  by_name(node, taps);
  // Nothing inside RWKV6's mixer has a name. Its decay is exp(-exp(x)).
  if (node.op == GGML_OP_UNARY && ggml_get_unary_op(&node) == GGML_UNARY_OP_NEG)
    taps.push_back({{layer_, Stage::log_decay}, &node});
  if (node.op == GGML_OP_GATED_LINEAR_ATTN) taps.push_back({{layer_, Stage::scan}, &node, true});
  std::erase_if(taps, [&](const Tap& tap) { return table_.find(tap.id) == nullptr; });
  return taps;
}

}  // namespace firstdiff::llama
