#include "optimized/kernels/rope.h"

#include "optimized/kernels/rms_norm.cuh"

namespace firstdiff::gpu {
namespace {

// One warp for each row and head: the query heads, then the key heads.
__global__ void rope_and_cache(const RopeAndCache p) {
  const int row = static_cast<int>(blockIdx.x), d = p.head_size;
  const bool is_key = static_cast<int>(blockIdx.y) >= p.q.count;
  const int head = static_cast<int>(blockIdx.y) - (is_key ? p.q.count : 0);
  const RopeHeads& heads = is_key ? p.k : p.q;
  const BatchRow token = p.batch.row[row];

  float* x = dynamic_shared<float>();
  for (int i = lane_index(); i < d; i += kLanes) x[i] = load(heads.x, row, head * heads.head_stride + i);
  if (heads.norm.weight) {
    const float factor = inverse_rms(x, heads.norm);  // each lane reads only what it wrote
    for (int i = lane_index(); i < d; i += kLanes) {
      x[i] =
          emit(heads.normed, row, head * d + i, x[i] * factor * (heads.norm.offset + heads.norm.weight[i]));
    }
  }
  __syncthreads();

  for (int m = lane_index(); m < p.pairs; m += kLanes) {
    float sine = 0, cosine = 0;
    sincosf(static_cast<float>(token.position + p.position_offset) * p.frequencies[m], &sine, &cosine);
    float* pair = x + m * p.pair_stride;
    const float a = pair[0], b = pair[p.partner];
    pair[0] = a * cosine - b * sine;
    pair[p.partner] = a * sine + b * cosine;
  }
  __syncthreads();

  const int cache_row = token.position + p.cache_offset;
  const bool cached = is_key && cache_row >= 0 && cache_row < p.k_cache.count;
  for (int i = lane_index(); i < d; i += kLanes) {
    const float rotated = emit(heads.rotated, row, head * d + i, x[i]);
    if (!cached) continue;
    const int column = head * p.cache_head_stride + i;
    store(in_slot(p.k_cache, token.slot), cache_row, column, rotated);
    store(in_slot(p.v_cache, token.slot), cache_row, column, load(p.v, row, head * d + i));
  }
}

}  // namespace

void enqueue(const RopeAndCache& params, const Device& device) {
  launch(rope_and_cache, dim3(params.batch.rows, params.q.count + params.k.count), dim3(kLanes),
         params.head_size * sizeof(float), stream_of(device), params);
}

}  // namespace firstdiff::gpu
