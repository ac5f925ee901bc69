// The mask of attention, which the general and the tuned kernels share.
#pragma once

#include "optimized/kernels/attention.h"
#include "optimized/kernels/views.cuh"

namespace firstdiff::gpu {

// One past the last position that a token sees.
__device__ __forceinline__ int visible_end(const Attend& p, const BatchRow& token) {
  const int end = max(token.position + p.mask_offset + 1, 1);
  return p.k_cache.ring ? end : min(end, p.k_cache.count);
}

// The most positions that a token sees.
__device__ __forceinline__ int visible_count(const Attend& p) {
  return p.window > 0 ? min(p.window, p.k_cache.count) : p.k_cache.count;
}

__device__ __forceinline__ int visible_begin(const Attend& p, int end) {
  return max(end - visible_count(p), 0);
}

}  // namespace firstdiff::gpu
