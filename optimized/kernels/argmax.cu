#include "optimized/kernels/argmax.cuh"

namespace firstdiff::gpu {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kPacksAtOnce = 4;

struct Candidate {
  float value;
  int32_t column;

  // NaN fails both comparisons.
  __device__ __forceinline__ void consider(const Candidate& other) {
    if (other.value > value || (other.value == value && other.column < column)) *this = other;
  }
};

// One block reads half a megabyte of logits from L2 in a few microseconds. It finds the first pack with the
// largest value, and then the column in it.
template <int N>
__global__ void __launch_bounds__(kMostThreads) argmax(const Argmax p) {
  const int row = static_cast<int>(blockIdx.x);
  Candidate best{-INFINITY, p.width};
  await_inputs();
  const int step = thread_count() * N;
  for (int first = thread_index() * N; first < p.width; first += kPacksAtOnce * step) {
    const auto column = [&](int j) { return min(first + j * step, p.width - N); };
    Fetched<N> packs[kPacksAtOnce];
    unrolled<kPacksAtOnce>([&](int j) { packs[j] = fetch<N>(p.x, row, column(j)); });
    unrolled<kPacksAtOnce>([&](int j) {
      const Pack<N> x = packs[j].values();
      float largest = x[0];
      unrolled<N>([&](int i) { largest = fmaxf(largest, x[i]); });
      best.consider({largest, column(j)});
    });
  }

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
  int32_t token = kNoToken;
  if (best.column < p.width) {
    const Pack<N> x = fetch<N>(p.x, row, best.column).values();
    unrolled<N>([&](int i) {
      if (token == kNoToken && x[i] == best.value) token = best.column + i;
    });
  }
  choose_token(p, row, token);
}

}  // namespace

void enqueue(const Argmax& params, const Device& device) {
  const int threads = threads_for(params.width, kPacksAtOnce * kPack, kMostThreads);
  launch_overlapped(takes_packs(device, params.width, params.x) ? argmax<kPack> : argmax<1>,
                    dim3(params.rows), dim3(threads), threads * sizeof(Candidate), device, params);
}

}  // namespace firstdiff::gpu
