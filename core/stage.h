// The names and shapes of the tensors that an engine may expose.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/model.h"

namespace firstdiff {

// Only the names are ever stored or exchanged. The model's own stages come first, and `output` is the last.
// clang-format off
enum class Stage {
  embed, final_norm, logits,
  input, mixer_norm,
  q_proj, k_proj, v_proj, q_norm, k_norm, q_rope, k_rope, k_cache, v_cache, attn, attn_gated,
  qkv_proj, z_proj, b_proj, a_proj, conv, conv_state, scan, recurrent_state, scan_gated,
  shift_state, r_proj, gate_proj, log_decay, v_mixed,
  in_proj, dt_proj, conv_in, conv_gated,
  mixer_out, mixer_residual, mlp_norm,
  mlp_shift_state, router, expert_weights, experts_out, mlp_gate, mlp_up, mlp_act, shared_out,
  mlp_out, output,
};
// clang-format on

std::string_view name_of(Stage stage);  // the text is followed by a NUL
std::optional<Stage> parse_stage(std::string_view name);

constexpr int kNoLayer = -1;

struct TensorId {
  int layer = kNoLayer;
  Stage stage = Stage::embed;

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 takes the generated comparison with 0 for a pointer
  auto operator<=>(const TensorId&) const = default;
};

std::string name_of(TensorId id);  // "logits", "layers.3.k_cache"
std::optional<TensorId> parse_tensor_name(std::string_view name);

enum class StageKind {
  activation,   // one row per token
  cache,        // state: a copy of `source` for every token so far
  window,       // state: a copy of `source` for the last `rows` tokens, oldest first, zero before the start
  accumulated,  // state: `rows` heads, each a running sum
};

struct StageInfo {
  TensorId id;
  StageKind kind = StageKind::activation;
  Shape row;                           // the shape of one row
  std::vector<std::string_view> axes;  // the name of the row axis, then those of `row`
  int rows = 0;                        // for a window or an accumulated state
  std::optional<TensorId> source;      // the tensor that this one merely copies
  std::vector<TensorId> inputs;        // the tensors that it is computed from
  bool read_later = false;             // later layers read it, beside the residual stream
  int chosen = 0;                      // for a choice among a row's channels: so many are not zero

  bool is_state() const { return kind != StageKind::activation; }
  int64_t width() const { return element_count(row); }
  // The run of channels that is one head, or the whole row where there are no heads.
  int64_t head_width() const { return axes[1] == "head" ? width() / row[0] : width(); }
};

// Every tensor of a model, in dataflow order: embed, the stages of each layer, final_norm, logits.
class StageTable {
 public:
  explicit StageTable(const Model& model);

  const std::vector<StageInfo>& all() const { return stages_; }
  std::span<const StageInfo> layer(int index) const;
  const StageInfo* find(TensorId id) const;
  const StageInfo& at(TensorId id) const;
  int order(TensorId id) const { return static_cast<int>(&at(id) - stages_.data()); }

 private:
  std::vector<StageInfo> stages_;
  std::vector<size_t> layer_starts_;  // one more than there are layers
};

std::string_view mixer_name(const Mixer& mixer);  // "attention", "gated delta net", "RWKV6", ...

}  // namespace firstdiff
