#pragma once

#include "optimized/kernels/argmax.cuh"
#include "optimized/kernels/conv.cuh"
#include "optimized/kernels/sequel.h"

namespace firstdiff::gpu {

inline size_t sequel_shared_bytes(const Sequel& p, int threads) {
  return p.argmax.tally ? sizeof(Rank) * (threads / kLanes) : 0;
}

__device__ __forceinline__ void prefetch_sequel(const Sequel& p) {
  prefetch_vector(p.conv.weight, p.conv.width * p.conv.taps);
  prefetch_vector(p.conv.bias, p.conv.width);
}

// The whole block calls this last, with the columns that it has written. It may use all shared memory.
__device__ __forceinline__ void run_sequel(const Sequel& p, int projection, int first, int columns) {
  if (projection != p.projection) return;
  __syncthreads();
  if (p.argmax.tally) return tally_columns(p.argmax, first, columns, dynamic_shared<Rank>());
  const Conv& conv = p.conv;
#pragma unroll 1
  for (int column = first + thread_index(); column < first + columns; column += thread_count()) {
    convolve<1>(conv, 0, column, load_pack<1>(conv.bias, column), [&](int tap) {
      return load_pack<1>(conv.weight + column * conv.channel_stride + tap * conv.tap_stride);
    });
  }
}

}  // namespace firstdiff::gpu
