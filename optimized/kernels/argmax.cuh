#pragma once

#include "optimized/kernels/argmax.h"
#include "optimized/kernels/pack.cuh"

namespace firstdiff::gpu {

__device__ __forceinline__ void choose_token(const Argmax& p, int row, int32_t token) {
  p.chosen[row] = token;
  if (p.next && token != kNoToken) {
    p.next[row].token = token;
    ++p.next[row].position;
  }
}

// A value and its column as one number, which is greatest for the first largest value, and 0 for NaN.
using Rank = decltype(ArgmaxTally::best);

__device__ __forceinline__ Rank rank_of(float value, int column) {
  constexpr uint32_t kSign = 1U << 31;
  if (value != value) return 0;
  const uint32_t bits = value == 0 ? 0 : __float_as_uint(value);  // -0 ties with +0
  return Rank{bits & kSign ? ~bits : bits | kSign} << 32 | ~static_cast<uint32_t>(column);
}

__device__ __forceinline__ Rank higher(Rank a, Rank b) { return a > b ? a : b; }

// An argmax of one row that many blocks share. The whole block looks at its own columns, with a Rank of
// `shared` for each warp. The block that completes the row chooses the token.
__device__ __forceinline__ void tally_columns(const Argmax& p, int first, int columns, Rank* shared) {
  Rank best = 0;
#pragma unroll 4
  for (int i = thread_index(); i < columns; i += thread_count()) {
    best = higher(best, rank_of(fetch<1>(p.x, 0, first + i).value(), first + i));
  }
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) best = higher(best, __shfl_xor_sync(~0U, best, step));
  if (lane_index() == 0) shared[warp_index()] = best;
  __syncthreads();
  if (thread_index() != 0) return;
  for (int warp = 1; warp < warp_count(); ++warp) best = higher(best, shared[warp]);
  atomicMax(&p.tally->best, best);
  __threadfence();
  if (atomicAdd(&p.tally->columns, columns) + columns < p.width) return;
  __threadfence();
  p.tally->columns = 0;
  best = atomicExch(&p.tally->best, Rank{0});
  choose_token(p, 0, best == 0 ? kNoToken : static_cast<int32_t>(~static_cast<uint32_t>(best)));
}

}  // namespace firstdiff::gpu
