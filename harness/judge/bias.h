// Each step is replayed from the engine's own state, which hides an error that is small at every step but
// always has the same sign, and so compounds. This pools one layer's signed error over decode steps.
#pragma once

#include <set>

#include "harness/judge/score.h"

namespace firstdiff {

// How far an accumulated state's error points along the state itself. It is zero for other tensors.
struct Lean {
  double in_noise = 0;  // summed over the heads, in units of that sum's noise
  double relative = 0;  // as a share of the state
};

Lean lean_of(const NodeRows& part);

class BiasTest {
 public:
  // Takes every comparison of the layer, in the order of the nodes, and may raise its score.
  void add(const Evidence& evidence, const NodeRows& part, Comparison& result);

 private:
  std::set<int32_t> tokens_;
  double sum_ = 0;       // of each step's signed error, in units of its noise
  double relative_ = 0;  // of the same, as a share of the state
};

}  // namespace firstdiff
