// How far apart two stored forms of one weight may be. docs/commands.md states the bounds.
#pragma once

#include <functional>

#include "core/inventory.h"

namespace firstdiff {

// Rows of a weight, as Weight::values gives them.
using WeightRows = std::function<std::vector<double>(int64_t first_row, int64_t count)>;

inline int64_t columns_of(const Weight& weight) { return element_count(weight.shape) / weight.rows(); }
bool is_norm_weight(const Weight& weight);

// The error that storing one weight may have made.
class StorageError {
 public:
  explicit StorageError(const Weight& weight);

  // Adds to `bound` the most for each element of one row. `values` are that weight's own, or very like them.
  void add(std::span<const double> values, std::span<double> bound) const;
  double underflow() const;  // what a quantiser may lose however small the values are

 private:
  const Weight& weight_;
  double relative_ = 0;    // times |w|
  double around_one_ = 0;  // times |w - 1|
  double absolute_ = 0;
};

struct WeightGap {
  double score = 0;  // as a multiple of the bound, so 1 or less passes; NaN for a value that is not finite
  double max_abs = 0;
  double relative_l2 = 0;
  double factor = 1;  // the c for which c × expected is nearest

  bool passes() const { return score <= 1; }
};

// The first `rows` rows of `actual` against `expected`, which were made from the values of `source`.
WeightGap weight_gap(const Weight& actual, const WeightRows& expected, const Weight& source, int64_t rows);
WeightGap weight_gap(const Weight& actual, const Weight& expected);

}  // namespace firstdiff
