// The ways in which a kernel may unpack quantised values wrongly. They are the same for weights and caches,
// and for every format, since they go by levels, scales and offsets.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "harness/trace/cause.h"

namespace firstdiff {

struct Misreading {
  Cause cause;
  std::string how;  // follows "… are read"
  // What such a kernel sees in a quantised matrix. Nothing is decoded before it is asked for.
  std::function<TensorView(const TensorView&)> view;
};

// Those that can happen to a matrix in this form.
std::vector<Misreading> misreadings_of(const Quantisation& form);

}  // namespace firstdiff
