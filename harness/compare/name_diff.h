// One tensor name through both traces. Names do not depend on each other, so any thread can take one.
#pragma once

#include <variant>

#include "harness/compare/diff.h"

namespace firstdiff {

struct NameDiff {
  // Both traces must have the name somewhere.
  static NameDiff of(const Side& a, const Side& b, const Alignment& alignment, const StageInfo& stage,
                     const DiffOptions& options);

  struct Divergence {
    int node;
    std::variant<DiffTally, PairedTensor::ShapeMismatch> how;
  };

  std::vector<Measured> tensors;  // in the order of B's nodes
  std::optional<Divergence> first;
  std::vector<std::pair<int, LogitShift>> shifts;  // for logits: each row's, with its node
  std::vector<std::pair<Measured, Detail>>
      details;  // of the first values that diverge, and the worst that pass
};

}  // namespace firstdiff
