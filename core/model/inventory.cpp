#include "core/model/inventory.h"

#include <algorithm>

namespace firstdiff {

std::vector<double> Weight::values(int64_t first, int64_t count) const {
  const bool is_decoded = !small.empty();
  if (!is_decoded && scale.empty() && row_order.empty() && column_order.empty())
    return matrix.slice_rows(first, count).values();
  const int64_t width = element_count(shape) / rows();
  std::vector<double> all;
  all.reserve(count * width);
  for (int64_t r = first; r < first + count; ++r) {
    const int64_t at = row_order.empty() ? r : row_order[r];
    std::vector<double> row(width);
    if (is_decoded) {
      std::copy_n(small.begin() + at * width, width, row.begin());
    } else {
      matrix.decode(at, 0, row);
    }
    const double factor = scale.empty() ? 1 : scale[at % scale.size()];
    for (int64_t c = 0; c < width; ++c)
      all.push_back(factor * row[column_order.empty() ? c : column_order[c]]);
  }
  return all;
}

}  // namespace firstdiff
