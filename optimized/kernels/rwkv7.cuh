// The formulas of rwkv7.h that the general and the tuned kernels share.
#pragma once

#include "optimized/kernels/math.cuh"
#include "optimized/kernels/rwkv7.h"

namespace firstdiff::gpu {

__device__ __forceinline__ float modified_key(float k, float a, float k_a) { return k * (1 + (a - 1) * k_a); }

__device__ __forceinline__ float mixed_value(float v, float first_v, float share) {
  return v + (first_v - v) * share;
}

// What makes κ of k ⊙ k_k, whose sum of squares is given.
__device__ __forceinline__ float unit_factor(float squares, float floor) {
  return 1.0f / fmaxf(sqrtf(squares), floor);
}

}  // namespace firstdiff::gpu
