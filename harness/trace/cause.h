// Why an engine diverged. docs/reports.md defines each.
#pragma once

#include <optional>
#include <string_view>

namespace firstdiff {

// clang-format off
enum class Cause {
  term_dropped, state_not_written, state_not_read, state_stale, state_leaked, cache_offset, mask,
  rope_position, rope_layout, head_mapping, layout, norm_offset, norm_eps, norm_axis,
  activation, update_order, scale, zero_point, block_scale, saturation, wrong_weight,
  wrong_row, padding,
  precision, non_finite, nondeterministic, unexplained,
  undiagnosed,
  crash, hang, no_progress, engine_error, wrong_tokens, tokenizer,
};
// clang-format on

std::string_view name_of(Cause cause);
std::optional<Cause> parse_cause(std::string_view name);

}  // namespace firstdiff
