#include "optimized/kernels/conv.cuh"

namespace firstdiff::gpu {
namespace {

constexpr int kConvRows = 64;  // of a block

template <int N>
__device__ __forceinline__ void multiply_channels(const Conv::Product& p, int row, int column) {
  const Fetched<N> first = fetch<N>(p.first, row, column), second = fetch<N>(p.second, row, column);
  const Pack<N> a = first.values(), b = second.values();
  emit(p.out, row, column, pack_of<N>([&](int i) { return a[i] * b[i]; }));
}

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
    if (p.product.out.buffer.data) multiply_channels<N>(p.product, row, column);
    convolve<N>(p, row, column, bias,
                [&](int tap) { return load_pack<N>(weights + tap * kStride + spread<N>(lane_index() * N)); });
  }
}

}  // namespace

void enqueue(const Conv& params, const Device& device) {
  const bool packed =
      takes_packs(device, params.width, params.history, params.out, params.next, params.gate, params.gated,
                  params.product.first, params.product.second, params.product.out);
  const int channels = packed ? kLanes * kPack : kLanes;
  launch_overlapped(packed ? conv<kPack> : conv<1>,
                    dim3(ceil_div(params.batch.rows, kConvRows), ceil_div(params.width, channels)),
                    dim3(kBlockThreads), params.taps * spread<kPack>(channels) * sizeof(float), device,
                    params);
}

}  // namespace firstdiff::gpu
