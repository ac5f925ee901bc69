// Finds the operations that lead to a tensor, and collects the rivals for them.
#pragma once

#include "harness/diagnose/rival.h"

namespace firstdiff {

struct Survey {
  std::vector<Rival> usual, further;
};

// `stage` is the tensor that the operations lead to. It is the target's own, unless that lies in a later
// block. The further rivals are made only if asked for.
Survey survey(const Case& first_span, const Case& whole, const NodeRows& target, Stage stage, bool further);

}  // namespace firstdiff
