// Work on one stored row. A team of threads shares it: member `first` of `team` takes every team-th chunk.
#pragma once

#include "optimized/kernels/formats.cuh"
#include "optimized/kernels/math.cuh"

namespace firstdiff::gpu {

__device__ __forceinline__ bool is_aligned16(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

// This member's share of row · x. With a quantised row, x must be aligned to 16 bytes.
template <class Format>
__device__ __forceinline__ float partial_dot(const std::byte* row, const float* x, int columns, int first,
                                             int team) {
  float sum = 0;
  if constexpr (!Format::kQuantised) {
    if (columns % Format::kChunk != 0 || !is_aligned16(row) || !is_aligned16(x)) {
      for (int i = first; i < columns; i += team) sum += load(row, Format::kType, i) * x[i];
      return sum;
    }
  }
#pragma unroll(Format::kQuantised ? 1 : 4)
  for (int chunk = first; chunk < columns / Format::kChunk; chunk += team) {
    float w[Format::kChunk];
    Format::decode(row, chunk, w);
#pragma unroll
    for (int i = 0; i < Format::kChunk; i += 4) {
      const float4 v = *reinterpret_cast<const float4*>(x + chunk * Format::kChunk + i);
      sum += (w[i] * v.x + w[i + 1] * v.y) + (w[i + 2] * v.z + w[i + 3] * v.w);
    }
  }
  return sum;
}

__device__ __forceinline__ float partial_dot(const Matrix& w, int row, const float* x, int first, int team) {
  const std::byte* data = w.data + row * w.row_bytes;
  return with_format(
      w.type, [&](auto format) { return partial_dot<decltype(format)>(data, x, w.columns, first, team); });
}

// (W x)[row], for every lane. The whole warp calls it.
__device__ __forceinline__ float warp_dot(const Matrix& w, int row, const float* x) {
  return warp_sum(partial_dot(w, row, x, lane_index(), kLanes));
}

// Decodes a row with the whole block, and calls take(column, value) once for each element.
template <class Take>
__device__ __forceinline__ void decode_row(const Matrix& w, int row, Take take) {
  const std::byte* data = w.data + row * w.row_bytes;
  with_format(w.type, [&](auto format) {
    using Format = decltype(format);
    if constexpr (Format::kQuantised) {
      for (int chunk = thread_index(); chunk < w.columns / Format::kChunk; chunk += thread_count()) {
        float values[Format::kChunk];
        Format::decode(data, chunk, values);
#pragma unroll
        for (int i = 0; i < Format::kChunk; ++i) take(chunk * Format::kChunk + i, values[i]);
      }
    } else {
      for (int i = thread_index(); i < w.columns; i += thread_count()) take(i, load(data, Format::kType, i));
    }
  });
}

}  // namespace firstdiff::gpu
