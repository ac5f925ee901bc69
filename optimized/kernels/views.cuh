// Reads and writes through the views, on the device.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/model/model.h"
#include "optimized/gpu/runtime.cuh"
#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

__device__ __forceinline__ float load(const std::byte* data, DType type, int64_t index) {
  if (type == DType::f32) return reinterpret_cast<const float*>(data)[index];
  if (type == DType::bf16) return __bfloat162float(reinterpret_cast<const __nv_bfloat16*>(data)[index]);
  return __half2float(reinterpret_cast<const __half*>(data)[index]);
}

__device__ __forceinline__ float load(const Rows& rows, int64_t row, int64_t column) {
  return load(rows.data, rows.type, row * rows.stride + column);
}

// Rounds to nearest even. Absent rows take nothing.
__device__ __forceinline__ void store(const Rows& rows, int64_t row, int64_t column, float value) {
  if (!rows.data) return;
  const int64_t index = row * rows.stride + column;
  if (rows.type == DType::f32) {
    reinterpret_cast<float*>(rows.data)[index] = value;
  } else if (rows.type == DType::bf16) {
    reinterpret_cast<__nv_bfloat16*>(rows.data)[index] = __float2bfloat16_rn(value);
  } else {
    reinterpret_cast<__half*>(rows.data)[index] = __float2half_rn(value);
  }
}

__device__ __forceinline__ float rounded(DType type, float value) {
  if (type == DType::f32) return value;
  if (type == DType::bf16) return __bfloat162float(__float2bfloat16_rn(value));
  return __half2float(__float2half_rn(value));
}

// Returns what it wrote, which is the value that the kernel must go on with.
__device__ __forceinline__ float emit(const Output& out, int64_t row, int64_t column, float value) {
  value = rounded(out.precision, value);
  store(out.buffer, row, column, value);
  store(out.tap, row, column, value);
  return value;
}

__device__ __forceinline__ Rows in_slot(const SlotRows& state, int slot) {
  const Rows& all = state.rows;
  if (!all.data) return all;
  return {all.data + slot * state.slot_stride * (all.type == DType::f32 ? 4 : 2), all.stride, all.type};
}

__device__ __forceinline__ int row_of(const SlotRows& cache, int position) {
  return cache.ring ? position % cache.count : position;
}

// The row that lies `steps` after `row`, going round the end at most once. It saves row_of's division.
__device__ __forceinline__ int row_after(const SlotRows& cache, int row, int steps) {
  return row + steps - (row + steps >= cache.count ? cache.count : 0);
}

__device__ __forceinline__ int source_head(const HeadMap& map, int head) {
  return map.tiled ? head % map.sources : head / (map.heads / map.sources);
}

// The heads that share a source, and number i of them.
__host__ __device__ constexpr int group_size(const HeadMap& map) { return map.heads / map.sources; }
__device__ __forceinline__ int group_member(const HeadMap& map, int source, int i) {
  return map.tiled ? source + i * map.sources : source * group_size(map) + i;
}

}  // namespace firstdiff::gpu
