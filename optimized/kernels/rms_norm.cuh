#pragma once

#include "optimized/kernels/math.cuh"
#include "optimized/kernels/rms_norm.h"
#include "optimized/kernels/views.cuh"

namespace firstdiff::gpu {

// The row, then one factor for each run. Throws if that is more than a block may have.
size_t norm_shared_bytes(const RmsNorm& params);

// 1 / sqrt(mean(x²) + eps), for every lane. The whole warp calls it.
__device__ __forceinline__ float inverse_rms(const float* x, const NormWeights& norm) {
  return 1.0f / sqrtf(warp_sum_of_squares(x, norm.size) / static_cast<float>(norm.size) + norm.eps);
}

// The whole block normalises a row into `shared`, which is ready on return. Where several blocks take the
// same row, only one may `publish` it to global memory.
__device__ __forceinline__ void normalise_row(const RmsNorm& p, int row, float* shared, bool publish) {
  const int size = p.norm.size;
  float* factors = shared + p.width;
  for (int i = thread_index(); i < p.width; i += thread_count()) {
    shared[i] = load(p.x, row, i);
    if (publish) store(p.x_tap, row, i, shared[i]);
  }
  __syncthreads();
  for (int run = warp_index(); run < p.width / size; run += warp_count()) {
    const float factor = inverse_rms(shared + run * size, p.norm);
    if (lane_index() == 0) factors[run] = factor;
  }
  __syncthreads();
  for (int i = thread_index(); i < p.width; i += thread_count()) {
    float y = shared[i] * factors[i / size] * (p.norm.offset + p.norm.weight[i % size]);
    if (p.gate.data) y *= silu(load(p.gate, row, i));
    shared[i] = publish ? emit(p.out, row, i, y) : rounded(p.out.precision, y);
  }
  __syncthreads();
}

}  // namespace firstdiff::gpu
