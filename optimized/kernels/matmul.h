#pragma once

#include "optimized/kernels/projection.h"

namespace firstdiff::gpu {

// A projection of prefill, through cuBLAS, in the type of its input.
struct MatMul {
  int rows = 0;
  Projection projection;
  Rows converted;  // scratch for the weight, if its type is another
  Rows products;   // f32 scratch, unless the projection is plain
};

void enqueue(const MatMul& params, const Device& device);

}  // namespace firstdiff::gpu
