#include "optimized/kernels/conv.h"

#include "optimized/kernels/window.cuh"

namespace firstdiff::gpu {
namespace {

constexpr int kConvRows = 64;  // of a block
constexpr int kTapsAtOnce = 4;

// A block has one pack of channels for each lane, with their weights in shared memory as [tap, channel].
// Its warps take neighbouring rows, so that all but one of a row's reads are served by L1.
template <int N>
__global__ void __launch_bounds__(kBlockThreads) conv(const Conv p) {
  constexpr int kChannels = kLanes * N, kStride = spread<N>(kChannels);
  const int first_channel = static_cast<int>(blockIdx.y) * kChannels;
  float* weights = dynamic_shared<float>();
#pragma unroll 4
  for (int i = thread_index(); i < min(kChannels, p.width - first_channel) * p.taps; i += thread_count()) {
    const int c = i / p.taps, j = i % p.taps;
    weights[j * kStride + spread<N>(c)] =
        __ldg(&p.weight[(first_channel + c) * p.channel_stride + j * p.tap_stride]);
  }
  const int column = first_channel + lane_index() * N;
  const Pack<N> bias =
      column < p.width && p.bias ? pack_of<N>([&](int i) { return __ldg(&p.bias[column + i]); }) : Pack<N>{};
  __syncthreads();
  await_inputs();
  if (column >= p.width) return;

  const int begin = static_cast<int>(blockIdx.x) * kConvRows, end = min(begin + kConvRows, p.batch.rows);
  for (int row = begin + warp_index(); row < end; row += warp_count()) {
    const BatchRow token = p.batch.row[row];
    Pack<N> y = bias;
    for (int first = 0; first < p.taps; first += kTapsAtOnce) {
      Fetched<N> inputs[kTapsAtOnce];
      unrolled<kTapsAtOnce>([&](int j) {
        inputs[j] = look_back<N>(p.history, token, row, max(p.taps - 1 - first - j, 0), column);
      });
      unrolled<kTapsAtOnce>([&](int j) {
        if (first + j >= p.taps) return;
        const Pack<N> w = load_pack<N>(weights + (first + j) * kStride + spread<N>(lane_index() * N));
        const Pack<N> x = inputs[j].values();
        y = pack_of<N>([&](int i) { return y[i] + w[i] * x[i]; });
      });
    }
    y = emit(p.out, row, column, p.activated ? pack_of<N>([&](int i) { return silu(y[i]); }) : y);
    if (p.gate.data) {
      const Pack<N> gate = fetch<N>(p.gate, row, column).values();
      emit(p.gated, row, column, pack_of<N>([&](int i) { return gate[i] * y[i]; }));
    }
    store_window<N>(p.history, token, row, column, p.next);
  }
}

}  // namespace

void enqueue(const Conv& params, const Device& device) {
  const bool packed =
      takes_packs(device, params.width, params.history, params.out, params.next, params.gate, params.gated);
  const int channels = packed ? kLanes * kPack : kLanes;
  launch_overlapped(packed ? conv<kPack> : conv<1>,
                    dim3(ceil_div(params.batch.rows, kConvRows), ceil_div(params.width, channels)),
                    dim3(kBlockThreads), params.taps * spread<kPack>(channels) * sizeof(float), device,
                    params);
}

}  // namespace firstdiff::gpu
