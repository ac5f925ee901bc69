#include "optimized/kernels/experts.h"

#include "optimized/kernels/projection.cuh"

namespace firstdiff::gpu {
namespace {

// How many of the values come before number `mine`: the larger ones, and the earlier among equals.
__device__ __forceinline__ int rank_among(const float* values, int count, int mine) {
  const float value = values[mine];
  int rank = 0;
#pragma unroll 8
  for (int other = 0; other < count; ++other) {
    rank += (other < mine ? values[other] >= value : values[other] > value) ? 1 : 0;
  }
  return rank;
}

// A NaN counts as infinite: the picks stay a valid choice, and their weights become NaN.
__device__ __forceinline__ float comparable(float x) { return fminf(x, INFINITY); }

// Fills `scores`, and returns what they are still to be divided by.
__device__ __forceinline__ float find_scores(const Route& p, int row, float* scores) {
  float top = -INFINITY;
  if (!p.sigmoid) {
    for (int e = lane_index(); e < p.experts; e += kLanes) top = fmaxf(top, load(p.logits, row, e));
    top = warp_max(top);
  }
  for (int e = thread_index(); e < p.experts; e += thread_count()) {
    const float logit = load(p.logits, row, e);
    scores[e] = p.sigmoid ? sigmoid(logit) : expf(logit - top);
  }
  __syncthreads();
  if (p.sigmoid) return 1;
  float sum = 0;
  for (int e = lane_index(); e < p.experts; e += kLanes) sum += scores[e];
  return warp_sum(sum);
}

// Gives the experts outside the best groups the least merit. It ends with a barrier.
__device__ __forceinline__ void keep_best_groups(const Route& p, float* merits, float* of_groups) {
  const int size = p.experts / p.groups;
  for (int g = thread_index(); g < p.groups; g += thread_count()) {
    float first = -INFINITY, second = -INFINITY;
    for (int e = g * size; e < (g + 1) * size; ++e) {
      second = fmaxf(second, fminf(first, merits[e]));
      first = fmaxf(first, merits[e]);
    }
    of_groups[g] = comparable(size > 1 ? first + second : first);
  }
  __syncthreads();
  for (int e = thread_index(); e < p.experts; e += thread_count()) {
    if (rank_among(of_groups, p.groups, e / size) >= p.used_groups) merits[e] = -INFINITY;
  }
  __syncthreads();
}

// One block for each row. The experts are ranked by their merits, which are the logits wherever those give
// the same order, since scores can underflow or saturate.
__global__ void route(const Route p) {
  const int row = static_cast<int>(blockIdx.x), used = p.picks.used;
  float* scores = dynamic_shared<float>();
  float* merits = scores + p.experts;
  float* of_groups = merits + p.experts;
  float* best = of_groups + p.groups;
  int* ranks = reinterpret_cast<int*>(best + used);
  await_inputs();
  const float whole = find_scores(p, row, scores);
  const bool grouped = p.used_groups < p.groups;
  for (int e = thread_index(); e < p.experts; e += thread_count()) {
    const float biased = scores[e] / whole + (p.bias ? p.bias[e] : 0.0f);
    emit(p.biased, row, e, biased);
    merits[e] = comparable(p.bias || grouped ? biased : load(p.logits, row, e));
  }
  __syncthreads();
  if (grouped) keep_best_groups(p, merits, of_groups);
  for (int e = thread_index(); e < p.experts; e += thread_count()) {
    ranks[e] = rank_among(merits, p.experts, e);
    if (ranks[e] < used) best[ranks[e]] = scores[e];
  }
  __syncthreads();
  for (int e = thread_index(); e < p.experts; e += thread_count()) {
    if (ranks[e] >= used) {
      emit(p.dense, row, e, 0.0f);
      continue;
    }
    float total = 0;
    for (int i = 0; i < used; ++i) total += best[i];
    total = p.normalise ? total + p.sum_offset * whole : whole;
    const int64_t pick = static_cast<int64_t>(row) * used + ranks[e];
    p.picks.experts[pick] = e;
    p.picks.weights[pick] = emit(p.dense, row, e, total == 0 ? 0.0f : p.scale * (scores[e] / total));
  }
}

template <int N>
__global__ void mix_experts(const MixExperts p) {
  constexpr int kAtOnce = 4;
  for_each_pack<N>(p.width, [&](int row, int column) {
    const Fetched<N> shared = fetch<N>(p.shared, row, column);
    const Fetched<1> gate = fetch<1>(p.shared_gate, row, 0);
    const int used = p.picks.used;
    Pack<N> sum{};
    for (int first = 0; first < used; first += kAtOnce) {
      Fetched<N> products[kAtOnce];
      float weights[kAtOnce];
      unrolled<kAtOnce>([&](int j) {
        const int64_t pick = static_cast<int64_t>(row) * used + min(first + j, used - 1);
        products[j] = fetch<N>(p.products, pick, column);
        weights[j] = p.picks.weights[pick];
      });
      unrolled<kAtOnce>([&](int j) {
        const Pack<N> y = products[j].values();
        if (first + j < used) sum = pack_of<N>([&](int i) { return sum[i] + weights[j] * y[i]; });
      });
    }
    const Pack<N> routed = emit(p.routed, row, column, sum), own = shared.values();
    const float share = p.shared_gate.data ? sigmoid(gate.value()) : 1.0f;
    finish(p.result, row, column, pack_of<N>([&](int i) { return routed[i] + share * own[i]; }));
  });
}

constexpr int kMostSortThreads = 1024;

// A counting sort, by one block.
__global__ void __launch_bounds__(kMostSortThreads) sort_picks(const SortPicks p) {
  constexpr int kTile = PickTile::kMostPicks;
  const int picks = p.sorted.picks, experts = p.sorted.experts;
  int* counts = dynamic_shared<int>();
  int* next = counts + experts;  // each expert's next place in the order
  for (int e = thread_index(); e < experts; e += thread_count()) counts[e] = 0;
  await_inputs();
  for (int i = thread_index(); i < p.sorted.count; i += thread_count()) p.sorted.tiles[i] = {};
  __syncthreads();
  for (int i = thread_index(); i < picks; i += thread_count()) atomicAdd(&counts[p.picks.experts[i]], 1);
  __syncthreads();
  for (int e = thread_index(); e < experts; e += thread_count()) {
    int first = 0, tile = 0;
    for (int earlier = 0; earlier < e; ++earlier) {
      first += counts[earlier];
      tile += ceil_div(counts[earlier], kTile);
    }
    next[e] = first;
    for (int done = 0; done < counts[e]; done += kTile)
      p.sorted.tiles[tile++] = {e, first + done, min(counts[e] - done, int{kTile})};
  }
  __syncthreads();
  for (int i = thread_index(); i < picks; i += thread_count())
    p.sorted.order[atomicAdd(&next[p.picks.experts[i]], 1)] = i;
}

}  // namespace

void enqueue(const Route& params, const Device& device) {
  launch_overlapped(route, dim3(params.picks.rows), dim3(threads_for(params.experts, 1)),
                    (3 * params.experts + params.groups + params.picks.used) * sizeof(float), device, params);
}

void enqueue(const SortPicks& params, const Device& device) {
  const int most = std::max(params.sorted.picks, params.sorted.experts);
  launch_overlapped(sort_picks, dim3(1), dim3(threads_for(most, 1, kMostSortThreads)),
                    2 * params.sorted.experts * sizeof(int), device, params);
}

void enqueue(const MixExperts& params, const Device& device) {
  const bool packed = takes_packs(device, params.width, params.products, params.routed, params.shared) &&
                      can_finish_packs(params.result);
  launch_packs(packed, mix_experts<kPack>, mix_experts<1>, params.picks.rows, params.width, device, params);
}

}  // namespace firstdiff::gpu
