#pragma once

#include "optimized/kernels/conv.h"
#include "optimized/kernels/window.cuh"

namespace firstdiff::gpu {

// One pack of one row. `y` is its bias, and weights_of(tap) gives its weights.
template <int N, class WeightsOf>
__device__ __forceinline__ void convolve(const Conv& p, int row, int column, Pack<N> y,
                                         WeightsOf weights_of) {
  constexpr int kTapsAtOnce = 4;
  const BatchRow token = p.batch.row[row];
  for (int first = 0; first < p.taps; first += kTapsAtOnce) {
    Fetched<N> inputs[kTapsAtOnce];
    unrolled<kTapsAtOnce>([&](int j) {
      inputs[j] = look_back<N>(p.history, token, row, max(p.taps - 1 - first - j, 0), column);
    });
    unrolled<kTapsAtOnce>([&](int j) {
      if (first + j >= p.taps) return;
      const Pack<N> w = weights_of(first + j);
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

}  // namespace firstdiff::gpu
