#include "core/stage_facts.h"

#include <algorithm>
#include <array>

namespace firstdiff {

StageKind kind_of(Stage stage) {
  using enum Stage;
  if (stage == k_cache || stage == v_cache) return StageKind::cache;
  if (stage == conv_state || stage == shift_state || stage == mlp_shift_state) return StageKind::window;
  return stage == recurrent_state ? StageKind::accumulated : StageKind::activation;
}

int dataflow_rank(Stage stage) {
  using enum Stage;
  // clang-format off
  static constexpr std::array kOrder{
    embed, input, mixer_norm, shift_state,
    in_proj, qkv_proj, z_proj, conv_in, dt_proj, q_proj, r_proj, k_proj, v_proj, b_proj, a_proj, gate_proj,
    log_decay, v_mixed, q_norm, k_norm, q_rope, k_rope, k_cache, v_cache, attn, attn_gated,
    conv, conv_state, conv_gated, scan, recurrent_state, scan_gated,
    mixer_out, mixer_residual, mlp_norm,
    mlp_shift_state, router, expert_weights, experts_out, mlp_gate, mlp_up, mlp_act, shared_out,
    mlp_out, output, final_norm, logits,
  };
  // clang-format on
  static_assert(kOrder.size() == static_cast<size_t>(output) + 1);
  return static_cast<int>(std::ranges::find(kOrder, stage) - kOrder.begin());
}

}  // namespace firstdiff
