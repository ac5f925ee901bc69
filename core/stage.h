// The names of the tensors that an engine may expose. A stage is a tensor's name within its layer, such as
// k_cache. Any well-formed name can be one; a model's Schema says which it has.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace firstdiff {

enum class StageKind {
  activation,   // one row per token
  cache,        // state: a copy of `source` for every token so far
  window,       // state: a copy of `source` for the last `rows` tokens, oldest first, zero before the start
  accumulated,  // state: `rows` heads, each a running sum
  opaque,       // any number of rows, whose meaning is not known; only `diff` can compare it
};

// What a tensor is to the judge and the diagnosis, which go by this and never by its name.
enum class Role {
  none,
  residual,     // the residual stream
  norm,         // of the residual stream, on the way into a sublayer
  term,         // what a sublayer adds to the residual stream
  rotation,     // a result of RoPE
  attention,    // products of activations with each other, which round both factors
  scan,         // the output of a recurrence, which prefill computes as matrix products
  token_shift,  // a window that has the previous token's input
};

// The common names, which mean the same in every model. They are in an order that fits the dataflow of most
// built-in layers. Their kinds and roles serve for traces that have no schema of their own.
// clang-format off
#define FIRSTDIFF_COMMON_STAGES(X) \
  X(embed, activation, residual) X(input, activation, residual) X(mixer_norm, activation, norm) \
  X(shift_state, window, token_shift) \
  X(q_a_proj, activation, none) X(q_a_norm, activation, none) \
  X(kv_a_proj, activation, none) X(kv_a_norm, activation, none) X(rope_key, activation, rotation) \
  X(latent_cache, cache, none) X(rope_cache, cache, none) X(z_down, activation, none) X(a_down, activation, none) \
  X(in_proj, activation, none) X(qkv_proj, activation, none) X(z_proj, activation, none) \
  X(conv_in, activation, none) X(dt_proj, activation, none) X(q_proj, activation, none) \
  X(r_proj, activation, none) X(k_proj, activation, none) X(v_proj, activation, none) \
  X(b_proj, activation, none) X(a_proj, activation, none) X(gate_proj, activation, none) \
  X(log_decay, activation, none) X(v_mixed, activation, none) \
  X(q_norm, activation, none) X(k_norm, activation, none) X(v_norm, activation, none) \
  X(q_rope, activation, rotation) X(k_rope, activation, rotation) X(k_cache, cache, none) X(v_cache, cache, none) \
  X(attn, activation, attention) X(attn_gated, activation, none) \
  X(conv, activation, none) X(conv_state, window, none) X(conv_gated, activation, none) \
  X(x_proj, activation, none) X(x_norm, activation, none) \
  X(scan, activation, scan) X(recurrent_state, accumulated, none) X(scan_gated, activation, none) \
  X(mixer_out, activation, none) X(mixer_post_norm, activation, none) X(mixer_residual, activation, residual) \
  X(mlp_norm, activation, norm) X(mlp_shift_state, window, token_shift) \
  X(router_norm, activation, none) X(router, activation, none) X(router_scores, activation, none) X(expert_weights, activation, none) \
  X(experts_in, activation, none) X(experts_out, activation, none) X(routed_out, activation, none) \
  X(mlp_gate, activation, none) X(mlp_up, activation, none) X(mlp_act, activation, none) \
  X(shared_out, activation, none) X(mlp_out, activation, none) X(mlp_post_norm, activation, none) \
  X(mlp_residual, activation, residual) X(ple_gate, activation, none) X(ple_act, activation, none) \
  X(ple_out, activation, none) X(ple_post_norm, activation, none) \
  X(output, activation, residual) X(final_norm, activation, none) X(logits, activation, none)
// clang-format on

// Only the names are ever stored or exchanged. The value of any other name is a hash of it, so stages have
// the same order in every process.
enum class Stage : uint64_t {
#define FIRSTDIFF_ENUMERATOR(name, kind, role) name,
  FIRSTDIFF_COMMON_STAGES(FIRSTDIFF_ENUMERATOR)
#undef FIRSTDIFF_ENUMERATOR
};

inline bool is_common(Stage stage) { return stage <= Stage::logits; }
std::vector<Stage> common_stages();
StageKind common_kind(Stage stage);  // opaque for any other name
Role common_role(Stage stage);

std::string_view name_of(Stage stage);  // the text is followed by a NUL

// Nothing unless the name has 1 to 128 letters, digits, dots, hyphens and underscores, and starts with a
// letter or an underscore.
std::optional<Stage> parse_stage(std::string_view name);

// For a name in the source, such as an operation's own. Throws std::invalid_argument if it is not well
// formed.
Stage own_stage(std::string_view name);

constexpr int kNoLayer = -1;

struct TensorId {
  int layer = kNoLayer;
  Stage stage = Stage::embed;

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 takes the generated comparison with 0 for a pointer
  auto operator<=>(const TensorId&) const = default;
};

std::string name_of(TensorId id);  // "logits", "layers.3.k_cache"
// Nothing for a name that is not well formed, or a common stage in the wrong place, as in layers.0.logits.
std::optional<TensorId> parse_tensor_name(std::string_view name);

// The scales that a checkpoint gives for keeping a cache in 8-bit floats: one, or one for each head.
using CacheScales = std::map<TensorId, std::vector<double>>;

}  // namespace firstdiff
