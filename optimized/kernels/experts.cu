#include "optimized/kernels/experts.h"

#include <vector>

#include "optimized/kernels/gather.h"
#include "optimized/kernels/matmul.h"
#include "optimized/kernels/projection.cuh"
#include "optimized/kernels/swiglu.h"

namespace firstdiff::gpu {
namespace {

// One block for each row. An expert's rank is the number of experts that come before it.
__global__ void route(const Route p) {
  const int row = static_cast<int>(blockIdx.x), used = p.picks.used;
  float* logits = dynamic_shared<float>();
  float* best = logits + p.experts;
  int* ranks = reinterpret_cast<int*>(best + used);
  await_inputs();
  // NaN counts as infinite: the picks stay a valid choice, and their weights become NaN.
  for (int e = thread_index(); e < p.experts; e += thread_count()) {
    logits[e] = fminf(load(p.logits, row, e), INFINITY);
  }
  __syncthreads();
  for (int e = thread_index(); e < p.experts; e += thread_count()) {
    const float mine = logits[e];
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < p.experts; ++other) {
      rank += (other < e ? logits[other] >= mine : logits[other] > mine) ? 1 : 0;
    }
    ranks[e] = rank;
    if (rank < used) best[rank] = mine;
  }
  __syncthreads();
  for (int e = thread_index(); e < p.experts; e += thread_count()) {
    if (ranks[e] >= used) {
      emit(p.dense, row, e, 0.0f);
      continue;
    }
    float total = 0;
    for (int i = 0; i < used; ++i) total += expf(best[i] - best[0]);
    const int64_t pick = static_cast<int64_t>(row) * used + ranks[e];
    p.picks.experts[pick] = e;
    p.picks.weights[pick] = emit(p.dense, row, e, expf(logits[e] - best[0]) / total);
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
        products[j] = fetch<N>(p.products, p.places ? p.places[pick] : pick, column);
        weights[j] = p.picks.weights[pick];
      });
      unrolled<kAtOnce>([&](int j) {
        const Pack<N> y = products[j].values();
        if (first + j < used) sum = pack_of<N>([&](int i) { return sum[i] + weights[j] * y[i]; });
      });
    }
    const Pack<N> routed = emit(p.routed, row, column, sum), own = shared.values();
    const float share = sigmoid(gate.value());
    finish(p.result, row, column, pack_of<N>([&](int i) { return routed[i] + share * own[i]; }));
  });
}

// Sorts the picks by expert. Returns the first place of each expert, and then the end.
std::vector<int> group_picks(const GroupedExperts& p, const Device& device) {
  const int count = p.picks.rows * p.picks.used;
  std::vector<int> experts(count), starts(p.experts + 1), places(count);
  device.download(experts.data(), p.picks.experts, count * sizeof(int));
  for (const int expert : experts) ++starts.at(expert + 1);
  for (int e = 0; e < p.experts; ++e) starts[e + 1] += starts[e];

  std::vector<int> next = starts;
  std::vector<BatchRow> sources(count);
  for (int pick = 0; pick < count; ++pick) {
    places[pick] = next[experts[pick]]++;
    sources[places[pick]].token = pick / p.picks.used;
  }
  device.start_upload(p.places, places.data(), count * sizeof(int));
  device.start_upload(p.sources, sources.data(), count * sizeof(BatchRow));
  return starts;
}

}  // namespace

void enqueue(const Route& params, const Device& device) {
  launch_overlapped(route, dim3(params.picks.rows), dim3(threads_for(params.experts, 1)),
                    (2 * params.experts + params.picks.used) * sizeof(float), device, params);
}

void enqueue(const GroupedExperts& params, const Device& device) {
  const std::vector<int> starts = group_picks(params, device);
  const DType type = params.x.type;
  const auto multiply = [&](const Matrix& stack, const Rows& from, const Rows& to) {
    for (int e = 0; e < params.experts; ++e) {
      Projection product{
          .weight = stack, .input = from.from(starts[e], 0), .out = {type, to.from(starts[e], 0)}};
      product.weight.data += e * (stack.rows * stack.row_bytes);
      const int rows = starts[e + 1] - starts[e];
      if (rows > 0) enqueue(MatMul{rows, product, {params.converted, stack.columns, type}}, device);
    }
  };
  // The inputs wait in the rows that the results will replace.
  const Matrix inputs{params.x.data, byte_size(type, params.x.stride), params.picks.rows, params.gate.columns,
                      type};
  enqueue(Gather{{.row = params.sources, .rows = starts.back()}, inputs, {type, params.products}}, device);
  multiply(params.gate, params.products, params.gates);
  multiply(params.up, params.products, params.ups);
  enqueue(SwiGlu{starts.back(), params.gate.rows, params.gates, params.ups, {type, params.gates}}, device);
  multiply(params.down, params.gates, params.products);
}

void enqueue(const MixExperts& params, const Device& device) {
  const bool packed = takes_packs(device, params.width, params.products, params.routed, params.shared) &&
                      can_finish_packs(params.result);
  launch_packs(packed, mix_experts<kPack>, mix_experts<1>, params.picks.rows, params.width, device, params);
}

}  // namespace firstdiff::gpu
