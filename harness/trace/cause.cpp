#include "harness/trace/cause.h"

#include <algorithm>
#include <array>

namespace firstdiff {
namespace {

// clang-format off
constexpr auto kNames = std::to_array<std::string_view>({
  "term_dropped", "state_not_written", "state_not_read", "state_stale", "state_leaked", "cache_offset", "mask",
  "rope_position", "rope_layout", "head_mapping", "layout", "norm_offset", "norm_eps", "norm_axis",
  "activation", "update_order", "scale", "zero_point", "block_scale", "saturation", "wrong_weight",
  "wrong_row", "padding",
  "precision", "non_finite", "nondeterministic", "unexplained",
  "undiagnosed",
  "crash", "hang", "no_progress", "engine_error", "wrong_tokens", "tokenizer",
});
// clang-format on
static_assert(kNames.size() == static_cast<size_t>(Cause::tokenizer) + 1);

}  // namespace

std::string_view name_of(Cause cause) { return kNames[static_cast<size_t>(cause)]; }

std::optional<Cause> parse_cause(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<Cause>(found - kNames.begin());
}

}  // namespace firstdiff
