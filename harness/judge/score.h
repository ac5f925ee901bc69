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

  Index position() const { return check.offset + first; }  // of a cache's first row
  auto engine() const { return check.engine->middleRows(first, rows); }
  auto exact() const { return check.exact.middleRows(first, rows); }
  auto variance() const { return check.variance.middleRows(first, rows); }
  Matrix z() const;  // (engine - exact) / σ; NaN where σ is not finite
};

std::vector<NodeRows> split_by_node(const Case& c, const Check& check);
std::vector<NodeRows> split_by_node(const Case& c, const Replay& replayed);

// By noise alone: the larger of the worst RMS of z over one token's row or head, and max|z| / 4.
Comparison compare_noise(const Case& c, const NodeRows& part);

// Completes the result of compare_noise: by the rules for copies, for choices and for states that are
// narrower than declared, and with the plain errors. It reads no file.
void apply_exact_rules(const Case& c, const NodeRows& part, Comparison& result);

// A rollback may simply keep the first rows of a cache, and those have been judged.
bool is_truncated_cache(const Evidence& evidence, const NodeRows& part);

// Whether rounding to the type would change nothing.
bool fits(DType type, const reference::Block& values);

}  // namespace firstdiff
