// In bf16, a mistake of a few tenths of a percent is within the noise of every element. But rounding takes no
// side, and a mistake does. So the errors of many rows are regressed on the shapes that small mistakes have.
#pragma once

#include "harness/judge/score.h"

namespace firstdiff {

double last_place_in_bf16(double x);         // 0 for 0
void cut_to_bf16(std::span<double> values);  // towards zero, which is the commonest way to lean

// A shape that a tensor's errors follow, beyond what rounding can do.
struct Leaning {
  Matrix direction;  // zero in the rows that were not pooled
  int node = 0;      // the first that was
  double score = 0;
  std::string note;
};

// For a check with its variance. It is nothing unless the tensor is in bf16, and its inputs are traced.
std::optional<Leaning> leaning_of(const Case& c, const Check& check);

// Fails the first step of each tensor that leans, unless one of its steps has diverged already.
void apply_pooled_test(const Case& c, std::span<const NodeRows> parts, std::span<Comparison> results);

}  // namespace firstdiff
