// A head's state in registers.
//
// The columns of S evolve apart, so the grid is [piece, head, 32 columns]. In a block, a lane has one column
// and a warp has 32 of its keys. Keys past the head's size hold zero.
#pragma once

#include "core/error.h"
#include "optimized/gpu/overlap.cuh"
#include "optimized/kernels/math.cuh"
#include "optimized/kernels/scan.h"
#include "optimized/kernels/views.cuh"

namespace firstdiff::gpu {

struct StateTile {
  static constexpr int kKeys = kLanes;  // so that thread t can fetch entry t of a key vector

  float s[kKeys];

  static __device__ __forceinline__ int head() { return static_cast<int>(blockIdx.y); }
  static __device__ __forceinline__ int column() {
    return static_cast<int>(blockIdx.z) * kLanes + lane_index();
  }
  static __device__ __forceinline__ int first_key() { return warp_index() * kKeys; }

  static __device__ __forceinline__ float* find(const Scan& p, const RecurrentState& state, int slot, int i) {
    const int key = first_key() + i;
    if (!state.data || key >= p.key_size || column() >= p.value_size) return nullptr;
    return state.data + slot * state.slot_stride + head() * state.head_stride +
           (key * state.key_stride + column() * state.value_stride);
  }
  __device__ __forceinline__ void read(const Scan& p, int slot) {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const float* element = find(p, p.before, slot, i);
      s[i] = element ? *element : 0.0f;
    }
  }
  __device__ __forceinline__ void write(const Scan& p, int slot) const {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      if (float* element = find(p, p.after, slot, i)) *element = s[i];
    }
  }

  // (Sᵀx)[column], for every thread. `x` and `parts` are shared, one float per thread. It has one barrier,
  // and another must come before `parts` is used again.
  __device__ __forceinline__ float project(const float* x, float* parts) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) sum += s[i] * x[first_key() + i];
    parts[thread_index()] = sum;
    __syncthreads();
    sum = 0;
    for (int warp = 0; warp < warp_count(); ++warp) sum += parts[warp * kLanes + lane_index()];
    return sum;
  }
};

constexpr int kMostScanThreads = 512;  // leaves each thread 128 registers

// The kernel gets `vectors` shared vectors of one float per thread, and must call await_inputs.
template <class Params>
void launch_scan(void (*kernel)(Params), const Device& device, const Params& params, int vectors = 4) {
  const Scan& scan = params.scan;
  const int threads = ceil_div(scan.key_size, kLanes) * kLanes;
  if (threads > kMostScanThreads) {
    throw InputError("the CUDA engine takes recurrent keys of up to " + std::to_string(kMostScanThreads) +
                     " channels, not " + std::to_string(scan.key_size));
  }
  launch_overlapped(kernel, dim3(scan.batch.pieces, scan.map.heads, ceil_div(scan.value_size, kLanes)),
                    dim3(threads), vectors * threads * sizeof(float), device, params);
}

}  // namespace firstdiff::gpu
