// Which rank of a parallel engine is at fault.
#pragma once

#include <set>

#include "harness/judge/judge.h"
#include "harness/result/report.h"
#include "harness/trace/ranks.h"

namespace firstdiff {

// The event and the place in dataflow order.
using FlowPlace = std::pair<int, int>;

// How the ranks' copies of the same values compare, bit for bit.
struct Replicas {
  std::set<int> distinct;        // the ranks that have anything of their own to judge, beside rank 0
  std::optional<Finding> first;  // difference, which names the ranks that are outvoted, or else all
  FlowPlace place;
};

Replicas compare_replicas(const Ranks& ranks, const Evidence& evidence);

// Fills in the ranks of a diverging tensor, and its cause where the ranks' shares show that. The evidence is
// a view of these ranks.
void blame_ranks(const Ranks& ranks, const Evidence& evidence, const Scene& scene, Finding& finding);

}  // namespace firstdiff
