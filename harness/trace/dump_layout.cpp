#include "harness/trace/dump_layout.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/formats/stored_array.h"
#include "harness/trace/trace.h"

namespace firstdiff {
namespace {

// Whether `coarse` is `fine` with some neighbouring axes joined. Both have the same number of elements.
bool joins(const Shape& coarse, const Shape& fine) {
  int64_t wanted = 1, reached = 1;
  auto next = fine.begin();
  for (const int64_t size : coarse) {
    wanted *= size;
    while (reached < wanted && next != fine.end()) reached *= *next++;
    if (reached != wanted) return false;
  }
  return true;
}

Shape permuted(const Shape& sizes, const AxisOrder& order) {
  Shape shape;
  for (const int axis : order) shape.push_back(sizes[axis]);
  return shape;
}

std::vector<std::string_view> axis_names(const StageInfo& stage, const AxisOrder& order) {
  std::vector<std::string_view> names;
  for (const int axis : order) names.emplace_back(stage.axes[axis]);
  return names;
}

// The first order that would explain `stored`, as the user would write it.
std::string advice(const StageInfo& stage, const Shape& stored, const Shape& sizes, AxisOrder order) {
  do {
    if (joins(stored, permuted(sizes, order))) {
      return fmt::format(R"(; give the order of its axes in {}, such as "axes": {{"{}": ["{}"]}})",
                         Mapping::kFile, name_of(stage.id.stage),
                         fmt::join(axis_names(stage, order), R"(", ")"));
    }
  } while (std::ranges::next_permutation(order).found);
  return {};
}

}  // namespace

Layout::Layout(const StageInfo& stage, const Shape& stored, int tokens, const AxisOrder& declared)
    : sizes_(stage.row), order_(declared) {
  const int64_t count = element_count(stored);
  spare_row_ = stage.id.stage == Stage::conv_state && count == (stage.rows + 1) * stage.width();
  // checked_rows would refuse a state whose axes are in another order, which a mapping may explain.
  const bool whole_state = stage.is_state() && count % stage.width() == 0 &&
                           (stage.kind == StageKind::cache || count / stage.width() == stage.rows);
  sizes_.insert(sizes_.begin(), spare_row_    ? stage.rows + 1
                                : whole_state ? count / stage.width()
                                              : checked_rows(stage, stored, tokens));

  if (declared.empty()) {
    order_.resize(sizes_.size());
    std::iota(order_.begin(), order_.end(), 0);
  }
  if (count == 0) return;
  if (declared.empty() && spare_row_) {
    // Engines with a spare input disagree on the order, so only the shape can tell.
    const Shape axes = without_ones(stored);
    const bool taps_first = axes == sizes_, channels_first = axes == Shape{sizes_[1], sizes_[0]};
    if (channels_first) order_ = {1, 0};
    if (taps_first != channels_first) return;
    throw InputError(fmt::format("{} has shape {}, which may be [tap, channel] or [channel, tap]{}",
                                 name_of(stage.id), to_string(stored), advice(stage, {}, sizes_, order_)));
  }
  if (declared.empty() ? plausible(stage, stored) : joins(stored, in_stored_order())) return;
  throw InputError(fmt::format("{} has shape {}, where [{}] = {} is expected{}", name_of(stage.id),
                               to_string(stored), fmt::join(axis_names(stage, order_), ", "),
                               to_string(in_stored_order()),
                               declared.empty() ? advice(stage, stored, sizes_, order_)
                                                : fmt::format(" from \"axes\" in {}", Mapping::kFile)));
}

// Whether `stored` can be taken to be in the stage's own order.
bool Layout::plausible(const StageInfo& stage, const Shape& stored) const {
  if (joins(stored, sizes_)) return true;
  const Shape axes = without_ones(stored);
  const bool rows_first = sizes_[0] == 1 || axes[0] == sizes_[0];
  if (stage.is_state()) return rows_first && joins(sizes_, stored);
  // An activation may have any shape, but one whose token axis lies further in has not been flattened.
  return rows_first || std::ranges::count(axes, sizes_[0]) == 0;
}

Shape Layout::in_stored_order() const { return permuted(sizes_, order_); }

Shape Layout::shape() const {
  Shape shape = sizes_;
  if (spare_row_) --shape[0];
  return shape;
}

int64_t Layout::width() const { return element_count({sizes_.begin() + 1, sizes_.end()}); }

bool Layout::keeps_rows() const { return order_[0] == 0 && !spare_row_; }

// For each index of the axes that are stored outside the rows' own, the rows are one run of values.
Tensor Layout::arrange(const Values& stored, int64_t first, int64_t rows) const {
  std::vector<int> inverse(order_.size());
  for (size_t i = 0; i < order_.size(); ++i) inverse[order_[i]] = static_cast<int>(i);
  Tensor part{.shape = in_stored_order()};
  const auto axis = part.shape.begin() + inverse[0];
  int64_t runs = element_count({part.shape.begin(), axis}),
          inner = element_count({axis + 1, part.shape.end()});
  *axis = rows;
  if (rows == sizes_[0]) inner *= std::exchange(runs, 1);  // they all touch
  if (spare_row_) ++first;
  for (int64_t run = 0; run < runs; ++run) {
    const TensorView values = stored((run * sizes_[0] + first) * inner, rows * inner);
    part.dtype = values.dtype;
    part.bytes.reserve(runs * values.bytes.size());
    part.bytes.insert(part.bytes.end(), values.bytes.begin(), values.bytes.end());
  }
  return transposed(std::move(part), inverse);
}

}  // namespace firstdiff
