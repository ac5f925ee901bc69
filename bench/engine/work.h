// The least that an operation of a plan must move and compute, whatever its kernel does.
#pragma once

#include "optimized/plan/plan.h"

namespace firstdiff::bench {

struct Work {
  double weights = 0, state = 0, activations = 0;  // bytes, read or written
  double flops = 0;
  double converted = 0;  // bytes of weights in another type, written and read again, which bytes() leaves out

  double bytes() const { return weights + state + activations; }
  Work& operator+=(const Work& other);
};

// For one sequence that has `position` tokens before the pass. Throws for an operation that it does not know.
Work work_of(const gpu::Operation& operation, int position);
Work work_of(const gpu::Plan& plan, int position);

}  // namespace firstdiff::bench
