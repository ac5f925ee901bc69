// The figures of one tensor of B against A, row by row.
#pragma once

#include "harness/compare/paired.h"
#include "harness/result/logit_shift.h"
#include "harness/result/measure.h"

namespace firstdiff {

// An element passes if |B - A| ≤ atol + rtol × |A|.
struct Bound {
  double atol = 0, rtol = 0;

  double of(double a) const { return atol + rtol * std::abs(a); }
};

struct DiffTally {
  bool add(const RowPair& pair, Bound bound);  // says whether the two have the same bits, and are finite
  bool diverged() const { return !(score <= 1); }

  ErrorSums sums;
  double score = 0;  // the largest error, as a multiple of its bound
  int64_t elements = 0, beyond = 0;
  int64_t worst_row = 0;
  RowRun wrong_rows;  // from the first that has an element beyond the bound, to the last
};

LogitShift logit_shift(const RowPair& pair);

// Of the rows around `worst_row` that fit in a bounded amount of memory.
Detail detail_around(PairedTensor& tensor, int b_node, StageKind kind, int64_t worst_row, Bound bound);

}  // namespace firstdiff
