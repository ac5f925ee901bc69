// Finds the operations that lead to a tensor, and collects the rivals for them.
#pragma once

#include "harness/diagnose/rival.h"

namespace firstdiff {

struct Survey {
  enum Part { only_usual, only_further, both };

  std::vector<Rival> usual, further;
};

// `stage` is the tensor that the operations lead to. It is the target's own, unless that lies in a later
// block.
Survey survey(const Case& first_span, const Case& whole, const NodeRows& target, Stage stage,
              Survey::Part part);

}  // namespace firstdiff
