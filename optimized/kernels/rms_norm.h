#pragma once

#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

// y = (offset + weight) ⊙ x / sqrt(mean(x²) + eps)
struct NormWeights {
  const float* weight = nullptr;  // [size]; null for no norm
  int size = 0;
  float offset = 0;
  float eps = 0;
};

// Normalises each run of norm.size channels, then multiplies by silu(gate) if there is a gate. It is a launch
// of its own in prefill, and the first part of a matrix-vector kernel in decode.
struct RmsNorm {
  int rows = 0;
  int width = 0;
  Rows x;
  Rows x_tap;  // x as it was read
  NormWeights norm;
  Rows gate;
  Output out;
};

void enqueue(const RmsNorm& params, const Device& device);

}  // namespace firstdiff::gpu
