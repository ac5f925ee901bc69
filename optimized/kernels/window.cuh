#pragma once

#include "optimized/kernels/math.cuh"
#include "optimized/kernels/views.cuh"
#include "optimized/kernels/window.h"

namespace firstdiff::gpu {

// The value `age` tokens before `row`, whose entry in the batch is `token`.
__device__ __forceinline__ float look_back(const History& history, const BatchRow& token, int row, int age,
                                           int column) {
  if (age <= token.preceding) return load(history.x, row - age, column);
  return load(in_slot(history.window, token.slot), history.window.count + token.preceding - age, column);
}

// Writes the window that ends with `row`. Going from the oldest, it never reads a row that it has replaced.
__device__ __forceinline__ void store_window(const History& history, const BatchRow& token, int row,
                                             int column, const SlotRows& next) {
  for (int i = 0; i < next.count; ++i) {
    store(in_slot(next, token.slot), i, column, look_back(history, token, row, next.count - 1 - i, column));
  }
}

}  // namespace firstdiff::gpu
