// A panel is 64 channels of a chunk's tokens, in f32 in shared memory. Four neighbouring threads share a row.
#pragma once

#include "optimized/tuned/chunks.cuh"

namespace firstdiff::gpu {

constexpr int kSlices = 4;  // the threads of a row
constexpr int kEights = kTileRows / kSlices / 8;

// A thread's channels of a panel are runs of eight, which keeps a row's threads in different banks.
__device__ __forceinline__ int eight_at(int n) { return (n * kSlices + thread_index() % kSlices) * 8; }

__device__ __forceinline__ Sums shared_eight(const Square& square, int row, int n) {
  const auto* quads = reinterpret_cast<const float4*>(&square.x[row][eight_at(n)]);
  const float4 a = quads[0], b = quads[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

__device__ __forceinline__ void share_eight(Square& square, int row, int n, const Sums& eight) {
  auto* quads = reinterpret_cast<float4*>(&square.x[row][eight_at(n)]);
  quads[0] = make_float4(eight.x[0], eight.x[1], eight.x[2], eight.x[3]);
  quads[1] = make_float4(eight.x[4], eight.x[5], eight.x[6], eight.x[7]);
}

__device__ __forceinline__ void scale_eight(Sums& eight, const Sums& by) {
#pragma unroll
  for (int e = 0; e < 8; ++e) eight.x[e] *= by.x[e];
}

// For each of a row's threads. The whole warp calls it.
__device__ __forceinline__ float sum_of_slices(float sum) {
  sum += __shfl_xor_sync(~0U, sum, 1);
  return sum + __shfl_xor_sync(~0U, sum, 2);
}

}  // namespace firstdiff::gpu
