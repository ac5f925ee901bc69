// The product of one row with a vector, for any size. Member `first` of a `team` of threads takes every
// team-th pack, and gets its share of the sum.
#pragma once

#include "optimized/kernels/formats.cuh"

namespace firstdiff::gpu {

// `row` is one of the rows of `w`.
__device__ __forceinline__ float partial_dot(const Matrix& w, const std::byte* row, const float* x, int first,
                                             int team) {
  float sum = 0;
  if (w.columns % kPack != 0 || reinterpret_cast<uintptr_t>(row) % 16 != 0) {
    for (int i = first; i < w.columns; i += team) sum += load(row, w.type, i) * x[i];
    return sum;
  }
  for (int column = first * kPack; column < w.columns; column += team * kPack) {
    const Pack<kPack> values = decode_pack<kPack>(w, row, column);
    unrolled<kPack>([&](int i) { sum += values[i] * x[column + i]; });
  }
  return sum;
}

__device__ __forceinline__ float partial_dot(const Matrix& w, int row, const float* x, int first, int team) {
  return partial_dot(w, w.data + row * w.row_bytes, x, first, team);
}

// For a row of floating-point values outside a matrix.
template <class Format>
__device__ __forceinline__ float partial_dot(const std::byte* row, const float* x, int columns, int first,
                                             int team) {
  return partial_dot(Matrix{.columns = columns, .type = Format::kType}, row, x, first, team);
}

}  // namespace firstdiff::gpu
