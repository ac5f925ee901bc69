// Reads and writes the rows of an 8-bit cache.
#pragma once

#include "optimized/kernels/float8.cuh"

namespace firstdiff::gpu {

__device__ __forceinline__ std::byte* coded_row(const SlotRows& cache, int slot, int row) {
  return cache.rows.data + (slot * cache.slot_stride + row * cache.rows.stride) * sizeof(uint32_t);
}

__device__ __forceinline__ __half* block_scales(const CacheCoding& coding, std::byte* row) {
  return reinterpret_cast<__half*>(row + coding.block_scales);
}

__device__ __forceinline__ float scale_at(const CacheCoding& coding, std::byte* row, int column) {
  if (coding.kind == CacheCoding::e4m3) return coding.head_scales[column / coding.head_size];
  return __half2float(block_scales(coding, row)[column / CacheCoding::kBlock]);
}

// The values of four codes, not yet rounded.
__device__ __forceinline__ Pack<4> dequantise(const CacheCoding& coding, uint32_t codes, float scale) {
  if (coding.kind == CacheCoding::q8_0) {
    return pack_of<4>([&](int i) { return scale * static_cast<float>(static_cast<int8_t>(codes >> 8 * i)); });
  }
  const Pack<4> x = widen_float8(Levels::e4m3, codes);
  return pack_of<4>(
      [&](int i) { return (codes >> 8 * i & 0x7f) == 0x7f ? NAN : kE4m3Factor * x[i] * scale; });
}

__device__ __forceinline__ float load_coded(const SlotRows& cache, int slot, int row, int column) {
  const CacheCoding& coding = cache.coding;
  std::byte* bytes = coded_row(cache, slot, row);
  const uint32_t code = reinterpret_cast<const uint8_t*>(bytes)[column];
  return rounded(coding.precision, dequantise(coding, code, scale_at(coding, bytes, column))[0]);
}

// In q8_0 the whole warp calls this, with the channels of one block. A NaN stays one: there it makes the
// block's scale infinite.
__device__ __forceinline__ void store_coded(const SlotRows& cache, int slot, int row, int column, float x) {
  const CacheCoding& coding = cache.coding;
  std::byte* bytes = coded_row(cache, slot, row);
  if (coding.kind == CacheCoding::e4m3) {
    bytes[column] = static_cast<std::byte>(narrow_to_e4m3(x / scale_at(coding, bytes, column)));
    return;
  }
  const float scale = warp_max(fminf(fabsf(x), INFINITY)) / 127, level = roundf(x * (1 / scale));
  reinterpret_cast<int8_t*>(bytes)[column] = static_cast<int8_t>(fabsf(level) <= 127 ? level : 0.0f);
  if (lane_index() == 0) block_scales(coding, bytes)[column / CacheCoding::kBlock] = __float2half_rn(scale);
}

}  // namespace firstdiff::gpu
