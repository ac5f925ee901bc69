#include "optimized/kernels/argmax.h"

#include "optimized/kernels/math.cuh"
#include "optimized/kernels/views.cuh"

namespace firstdiff::gpu {
namespace {

constexpr int kMostThreads = 1024;

struct Candidate {
  float value;
  int32_t column;

  // NaN fails both comparisons.
  __device__ __forceinline__ void consider(const Candidate& other) {
    if (other.value > value || (other.value == value && other.column < column)) *this = other;
  }
};

__global__ void __launch_bounds__(kMostThreads) argmax(const Argmax p) {
  const int row = static_cast<int>(blockIdx.x);
  Candidate best{-INFINITY, p.width};
#pragma unroll 4
  for (int i = thread_index(); i < p.width; i += thread_count()) best.consider({load(p.x, row, i), i});

  auto* shared = dynamic_shared<Candidate>();
  shared[thread_index()] = best;
  __syncthreads();
  if (warp_index() == 0) {
    for (int i = lane_index(); i < thread_count(); i += kLanes) best.consider(shared[i]);
    shared[lane_index()] = best;
  }
  __syncthreads();
  if (thread_index() != 0) return;
  for (int i = 0; i < kLanes; ++i) best.consider(shared[i]);
  p.chosen[row] = best.column < p.width ? best.column : kNoToken;
}

}  // namespace

void enqueue(const Argmax& params, const Device& device) {
  const int threads = threads_for(params.width, 8, kMostThreads);
  launch(argmax, dim3(params.rows), dim3(threads), threads * sizeof(Candidate), stream_of(device), params);
}

}  // namespace firstdiff::gpu
