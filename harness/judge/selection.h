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

  RowsByNode rows;           // cut only at multiples of row_grain()
  std::vector<bool> blocks;  // the embedding, each layer, and the head
};

// A prefill kernel works in chunks, whose noise is not that of their parts. So a step is cut only at
// multiples of this many rows. A PyTorch reference takes each step whole.
int row_grain(const Evidence& evidence);

// The place of a tensor's block in Selection::blocks.
int block_of(const Schema& schema, TensorId id);

// What a block starts from: the residual stream, and then any other tensors of earlier blocks.
std::vector<TensorId> inputs_of_block(const Schema& schema, int block);

// Whether the trace has this cache with a row for each position, as the step's own tokens saw it. Its first
// rows are then the cache as it was at any point of the step.
bool is_whole_cache(const Evidence& evidence, int node, const StageInfo& stage);

// Whether the steps after a node can start from the trace's state, without a replay of that node.
bool can_start_from(const Evidence& evidence, int node, const StageInfo& state);

// By block: the selected rows, and all others that make something which they start from and the trace lacks.
std::vector<RowsByNode> rows_to_replay(const Evidence& evidence, const Selection& selection);

}  // namespace firstdiff
