#pragma once

#include "optimized/kernels/cache.cuh"
#include "optimized/kernels/rms_norm.cuh"
#include "optimized/kernels/rope.h"

namespace firstdiff::gpu {

inline bool is_packable(const RopeHeads& heads) {
  return is_packable(heads.x) && is_packable(heads.head_stride) && is_packable(heads.normed) &&
         is_packable(heads.rotated);
}

inline bool is_packable(const RopeAndCache& p) {
  return is_packable(p.head_size) && is_packable(p.q) && is_packable(p.k) && is_packable(p.v) &&
         is_packable(p.k_cache) && is_packable(p.v_cache) && is_packable(p.cache_head_stride);
}

__device__ __forceinline__ void prefetch_rope(const RopeAndCache& p) {
  prefetch_norm(p.q.norm);
  prefetch_norm(p.k.norm);
  prefetch_vector(p.frequencies, p.pairs);
}

// A whole warp takes one head, and leaves it in `x`, which is shared, turned but not yet rounded. Where
// several warps take the same head of q, only one may `publish` its stages.
template <int N>
__device__ __forceinline__ void rope_head(const RopeAndCache& p, int row, bool is_key, int head, float* x,
                                          bool publish) {
  const RopeHeads& heads = is_key ? p.k : p.q;
  const NormWeights& norm = heads.norm;
  const int d = p.head_size;
  const BatchRow token = p.batch.row[row];
  const int cache_row = row_of(p.k_cache, token.position + p.cache_offset);
  const int cache_column = head * p.cache_head_stride;
  const bool cached = is_key && cache_row >= 0 && cache_row < p.k_cache.count;
  const bool coded = p.k_cache.coding.kind != CacheCoding::none;
  const int first = lane_index() * N, step = kLanes * N;
  const auto stage = [&](const Output& out, int at, const Pack<N>& y) {
    return publish ? emit(out, row, head * d + at, y) : rounded(out.precision, y);
  };
  float squares = 0;
  for (int at = first; at < d; at += step) {
    const Fetched<N> input = fetch<N>(heads.x, row, head * heads.head_stride + at);
    const Fetched<N> v = fetch<N>(is_key ? p.v : Rows{}, row, head * d + at);
    const Pack<N> weight = load_pack<N>(norm.weight, at), y = input.values();
    unrolled<N>([&](int i) { squares += y[i] * y[i]; });
    store(x + at, norm.weight ? pack_of<N>([&](int i) { return y[i] * (norm.offset + weight[i]); }) : y);
    if (cached && !coded) store(in_slot(p.v_cache, token.slot), cache_row, cache_column + at, v.values());
  }
  if (norm.weight) {
    const float factor = 1.0f / sqrtf(warp_sum(squares) / static_cast<float>(d) + norm.eps);
    for (int at = first; at < d; at += step) {
      const Pack<N> y = load_pack<N>(x + at);
      store(x + at, stage(heads.normed, at, pack_of<N>([&](int i) { return y[i] * factor; })));
    }
  }
  __syncwarp();

  for (int m = lane_index(); m < p.pairs; m += kLanes) {
    float sine = 0, cosine = 0;
    sincosf(static_cast<float>(token.position + p.position_offset) * p.frequencies[m], &sine, &cosine);
    sine *= p.amplitude;
    cosine *= p.amplitude;
    float* pair = x + p.first_channel + m * p.pair_stride;
    const float a = pair[0], b = pair[p.partner];
    pair[0] = a * cosine - b * sine;
    pair[p.partner] = a * sine + b * cosine;
  }
  __syncwarp();

  for (int at = first; at < d; at += step) {
    const Pack<N> rotated = stage(heads.rotated, at, load_pack<N>(x + at));
    if (cached && !coded) store(in_slot(p.k_cache, token.slot), cache_row, cache_column + at, rotated);
  }
  for (int at = lane_index(); cached && coded && at < d; at += kLanes) {
    store_coded(p.k_cache, token.slot, cache_row, cache_column + at, rounded(heads.rotated.precision, x[at]));
    if (p.v.data)
      store_coded(p.v_cache, token.slot, cache_row, cache_column + at, load(p.v, row, head * d + at));
  }
}

}  // namespace firstdiff::gpu
