// Turns a replay into scores.
#pragma once

#include "harness/judge/comparison.h"
#include "harness/judge/replay.h"

namespace firstdiff {

// The part of a check that belongs to one node.
struct NodeRows {
  const Check& check;
  int node;
  Index first, rows;

  auto engine() const { return check.engine->middleRows(first, rows); }
  auto exact() const { return check.exact.middleRows(first, rows); }
  auto variance() const { return check.variance.middleRows(first, rows); }
  Matrix z() const;  // (engine - exact) / σ; NaN where σ is not finite
};

std::vector<NodeRows> split_by_node(const Case& c, const Replay& replayed);

// By noise alone: the larger of the worst RMS of z over one token's row or head, and max|z| / 4.
Comparison compare_noise(const Case& c, const NodeRows& part);

// Also by the rules for copies and for states that are narrower than declared.
Comparison compare(const Case& c, const NodeRows& part);

// Whether rounding to the type would change nothing.
bool fits(DType type, const Matrix& values);

}  // namespace firstdiff
