// How far apart two stored forms of one weight may be. docs/weights.md states the bounds.
#pragma once

#include "harness/compare/storage_error.h"

namespace firstdiff {

// A claim that one form is not the other, but row factor · column factor · other + offset.
struct Rescaling {
  struct Factor {
    double value = 1;
    double uncertainty = 0;  // as a share of it
  };
  using Factors = std::vector<Factor>;  // none, one for all, or one for each

  Factors rows, columns;
  double offset = 0;

  static Factor at(const Factors& factors, int64_t i) {
    return factors.empty() ? Factor() : factors[i % factors.size()];
  }
};

// How the coarser form was made, as far as its format and its values show. Each has its own bounds.
enum class Rounding {
  plain,     // each element is within a step
  nearest,   // each element has the nearest level under its stored scale
  searched,  // the scales were fitted after the levels were chosen
  feedback,  // errors were passed on to later columns
  lattice,
};
std::string_view name_of(Rounding rounding);

struct WeightGap {
  double score = 0;  // as a multiple of the bound, so 1 or less passes; NaN for a value that is not finite
  double max_abs = 0;
  double relative_l2 = 0;  // as a share of the finer form
  double factor = 1;       // the c for which c × expected is nearest
  std::string worst_part;  // such as "column 7"; empty where the whole tensor scores highest

  Rounding rounding = Rounding::plain;
  // The blocks, rows and columns that are within the bound, though as unlike their source as ruined ones.
  int64_t doubtful = 0;
  std::string most_doubtful;
  // The same, where they are so small that rounding alone can do that.
  int64_t too_small = 0;

  bool passes() const { return score <= 1; }
};

// `actual` against `expected`, rescaled. With `rows`, only that many of their first rows.
WeightGap weight_gap(const Weight& actual, const Weight& expected, const Rescaling& rescaling = {},
                     std::optional<int64_t> rows = {});

}  // namespace firstdiff
