#pragma once

#include "optimized/kernels/math.cuh"
#include "optimized/kernels/projection.h"
#include "optimized/kernels/views.cuh"

namespace firstdiff::gpu {

// Everything that follows the product. Returns `out`.
__device__ __forceinline__ float finish(const Projection& p, int row, int column, float value) {
  if (p.bias) value += p.bias[column];
  if (p.activation == Activation::tanh) value = tanhf(value);
  if (p.activation == Activation::negative_exp) value = -expf(value);
  value = emit(p.out, row, column, value);
  if (p.addend.data) emit(p.sum, row, column, load(p.addend, row, column) + value);
  return value;
}

}  // namespace firstdiff::gpu
