// With coarse taps, a divergence shows some way after its cause.
#pragma once

#include "harness/judge/evidence.h"

namespace firstdiff {

// The untraced tensors that lead to a traced one with no tap between, in dataflow order.
std::vector<TensorId> untapped_sources(const Evidence& evidence, int node, TensorId id);

// Which of those to tap next: layer outputs while they span several layers, and then all of them.
std::vector<TensorId> next_taps(const std::vector<TensorId>& sources);

// Whether nothing is computed between the taps and this tensor. A mere copy need not be tapped.
bool inputs_are_tapped(const Evidence& evidence, int node, TensorId id);

}  // namespace firstdiff
