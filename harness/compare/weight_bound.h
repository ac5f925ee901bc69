// How far apart two stored forms of one weight may be. docs/commands.md states the bounds.
#pragma once

#include <functional>

#include "core/model/inventory.h"

namespace firstdiff {

// Rows of a weight, as Weight::values gives them.
using WeightRows = std::function<std::vector<double>(int64_t first_row, int64_t count)>;

inline int64_t columns_of(const Weight& weight) { return element_count(weight.shape) / weight.rows(); }
bool is_norm_weight(const Weight& weight);

// The error that storing one weight may have made, in steps: the spacing of a quantiser's levels, or the
// roundoff of a floating-point type.
class StorageError {
 public:
  explicit StorageError(const Weight& weight);

  // The step at each element of one row. A quantiser's steps follow from `sizes`, the magnitudes that it
  // was given as far as they are known. Taking them from `row` would let a wrong block set its own allowance.
  void steps(std::span<const double> row, std::span<const double> sizes, std::span<double> out) const;
  double underflow() const;  // what may be lost however small the values are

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
  double factor = 1;       // the c for which c × expected is nearest
  std::string worst_part;  // such as "column 7"; empty where the whole tensor scores highest

  bool passes() const { return score <= 1; }
};

// The first `rows` rows of `actual` against `expected`, which were made from the values of `source`.
WeightGap weight_gap(const Weight& actual, const WeightRows& expected, const Weight& source, int64_t rows);
WeightGap weight_gap(const Weight& actual, const Weight& expected);

}  // namespace firstdiff
