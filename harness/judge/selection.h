// The part of a trace that is to be judged, and what must be replayed to get there.
#pragma once

#include <optional>
#include <vector>

#include "harness/judge/evidence.h"

namespace firstdiff {

// Rows of one node. A node that evaluates no tokens has the range [0, 0).
struct RowRange {
  int first = 0, end = 0;

  bool operator==(const RowRange&) const = default;
};

using RowsByNode = std::vector<std::optional<RowRange>>;

// The chosen rows are judged in each of the chosen blocks. A state is judged with its node's last row, except
// that a cache which the trace has whole is judged row by row.
struct Selection {
  static Selection all(const Evidence& evidence);

  RowsByNode rows;           // each range starts at a multiple of row_grain()
  std::vector<bool> blocks;  // the embedding, each layer, and the head
};

// A prefill kernel works in chunks, whose noise is not that of their parts. So a step is cut only at
// multiples of this many rows.
int row_grain(const Evidence& evidence);

// By block: the selected rows, and all others that make something which they start from and the trace lacks.
std::vector<RowsByNode> rows_to_replay(const Evidence& evidence, const Selection& selection);

}  // namespace firstdiff
