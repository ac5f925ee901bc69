#include "core/model/inventory.h"

namespace firstdiff {

std::vector<double> Weight::values(int64_t first, int64_t count) const {
  const bool is_decoded = !small.empty();
  if (!is_decoded && row_order.empty() && column_order.empty())
    return matrix.slice_rows(first, count).values();
  const int64_t width = element_count(shape) / rows();
  std::vector<double> all;
  all.reserve(count * width);
  for (int64_t r = first; r < first + count; ++r) {
    const int64_t at = row_order.empty() ? r : row_order[r];
    const std::vector<double> row =
        is_decoded ? Parameters(small.begin() + at * width, small.begin() + (at + 1) * width)
                   : matrix.slice_rows(at, 1).values();
    for (int64_t c = 0; c < width; ++c) all.push_back(row[column_order.empty() ? c : column_order[c]]);
  }
  return all;
}

}  // namespace firstdiff
