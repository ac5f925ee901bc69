#pragma once

#include "optimized/kernels/pack.cuh"
#include "optimized/kernels/window.h"

namespace firstdiff::gpu {

inline bool is_packable(const History& history) {
  return is_packable(history.x) && is_packable(history.window);
}

// The values `age` tokens before `row`, whose entry in the batch is `token`.
template <int N>
__device__ __forceinline__ Fetched<N> look_back(const History& history, const BatchRow& token, int row,
                                                int age, int column) {
  const bool in_pass = age <= token.preceding;
  return fetch<N>(in_pass ? history.x : in_slot(history.window, token.slot),
                  (in_pass ? row : history.window.count + token.preceding) - age, column);
}

// Writes the window that ends with `row`. Going from the oldest, it never reads a row that it has replaced.
template <int N>
__device__ __forceinline__ void store_window(const History& history, const BatchRow& token, int row,
                                             int column, const SlotRows& next) {
  for (int i = 0; i < next.count; ++i) {
    store(in_slot(next, token.slot), i, column,
          look_back<N>(history, token, row, next.count - 1 - i, column).values());
  }
}

}  // namespace firstdiff::gpu
