#pragma once

#include "optimized/kernels/projection.h"

namespace firstdiff::gpu {

// A projection of prefill, in the type of its input. It goes through cuBLAS, unless the weight has another
// type and there is nowhere to convert it. Then it is a FewRows.
struct MatMul {
  int rows = 0;
  Projection projection;
  Rows converted;  // scratch for the weight
  Rows products;   // f32 scratch, unless the projection is plain
};

void enqueue(const MatMul& params, const Device& device);

}  // namespace firstdiff::gpu
