#include "optimized/kernels/rope.h"

#include "optimized/kernels/cache.cuh"
#include "optimized/kernels/rms_norm.cuh"

namespace firstdiff::gpu {
namespace {

// One warp for each row and head: the query heads, then the key heads.
template <int N>
__global__ void rope_and_cache(const __grid_constant__ RopeAndCache p) {
  const int row = static_cast<int>(blockIdx.x), d = p.head_size;
  const bool is_key = static_cast<int>(blockIdx.y) >= p.q.count;
  const int head = static_cast<int>(blockIdx.y) - (is_key ? p.q.count : 0);
  const RopeHeads& heads = is_key ? p.k : p.q;
  const NormWeights& norm = heads.norm;
  prefetch_norm(p.q.norm);
  prefetch_norm(p.k.norm);
  prefetch_vector(p.frequencies, p.pairs);
  await_inputs();

  const BatchRow token = p.batch.row[row];
  const int cache_row = row_of(p.k_cache, token.position + p.cache_offset);
  const int cache_column = head * p.cache_head_stride;
  const bool cached = is_key && cache_row >= 0 && cache_row < p.k_cache.count;
  const bool coded = p.k_cache.coding.kind != CacheCoding::none;
  const int first = lane_index() * N, step = kLanes * N;
  float* x = dynamic_shared<float>();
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
      store(x + at, emit(heads.normed, row, head * d + at, pack_of<N>([&](int i) { return y[i] * factor; })));
    }
  }
  __syncthreads();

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
  __syncthreads();

  for (int at = first; at < d; at += step) {
    const Pack<N> rotated = emit(heads.rotated, row, head * d + at, load_pack<N>(x + at));
    if (cached && !coded) store(in_slot(p.k_cache, token.slot), cache_row, cache_column + at, rotated);
  }
  for (int at = lane_index(); cached && coded && at < d; at += kLanes) {
    store_coded(p.k_cache, token.slot, cache_row, cache_column + at, rounded(heads.rotated.precision, x[at]));
    if (p.v.data)
      store_coded(p.v_cache, token.slot, cache_row, cache_column + at, load(p.v, row, head * d + at));
  }
}

}  // namespace

void enqueue(const RopeAndCache& params, const Device& device) {
  bool packed = takes_packs(device, params.head_size, params.v, params.k_cache, params.v_cache,
                            params.cache_head_stride);
  for (const RopeHeads& heads : {params.q, params.k}) {
    packed = packed && takes_packs(device, heads.x, heads.head_stride, heads.normed, heads.rotated);
  }
  launch_overlapped(packed ? rope_and_cache<kPack> : rope_and_cache<1>,
                    dim3(params.batch.rows, params.q.count + params.k.count), dim3(kLanes),
                    params.head_size * sizeof(float), device, params);
}

}  // namespace firstdiff::gpu
