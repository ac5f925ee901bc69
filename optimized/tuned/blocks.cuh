// Blocks of 16 × 16, spread over a warp's registers, and their products on the tensor cores.
#pragma once

#include "optimized/gpu/ptx.cuh"
#include "optimized/kernels/pack.cuh"

namespace firstdiff::gpu {

constexpr int kBlockSide = 16;

// In f32. A lane has eight elements, of two rows and four columns.
struct Sums {
  float x[8];

  static __device__ __forceinline__ int half(int i) { return i / 2 % 2; }
  static __device__ __forceinline__ int row(int i) { return lane_index() / 4 + 8 * half(i); }
  static __device__ __forceinline__ int column(int i) { return lane_index() % 4 * 2 + i % 2 + i / 4 * 8; }
};

// The factors of a product X Yᵀ. Word i of a Left holds elements 2i and 2i + 1 of Sums, so one product feeds
// the next without leaving its lane.
struct Left {
  unsigned r[4];
};
struct Right {
  unsigned r[4];
};

__device__ __forceinline__ Right as_right(const Left& y) { return {{y.r[0], y.r[2], y.r[1], y.r[3]}}; }

template <DType kType>
__device__ __forceinline__ void multiply(Sums& sums, const Left& x, const Right& y) {
  mma<kType>(sums.x, x.r, y.r[0], y.r[1]);
  mma<kType>(sums.x + 4, x.r, y.r[2], y.r[3]);
}

__device__ __forceinline__ Left narrow_block(DType type, const Sums& sums) {
  const uint4 bits = narrow_pack(type, pack_of<kPack>([&](int i) { return sums.x[i]; }));
  return {{bits.x, bits.y, bits.z, bits.w}};
}

// An f32 factor as the sum of two in bf16. That keeps its range and 16 of its bits, so every f16 is exact.
template <class Factor>
struct Parts {
  Factor high, low;
};

__device__ __forceinline__ Parts<Left> split_block(const Sums& sums) {
  const Left high = narrow_block(DType::bf16, sums);
  Sums rest;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 kept = widen_pair(DType::bf16, high.r[i]);
    rest.x[2 * i] = sums.x[2 * i] - kept.x;
    rest.x[2 * i + 1] = sums.x[2 * i + 1] - kept.y;
  }
  return {high, narrow_block(DType::bf16, rest)};
}

__device__ __forceinline__ void multiply(Sums& sums, const Parts<Left>& x, const Right& y) {
  multiply<DType::bf16>(sums, x.low, y);
  multiply<DType::bf16>(sums, x.high, y);
}

__device__ __forceinline__ void multiply(Sums& sums, const Parts<Left>& x, const Parts<Right>& y) {
  multiply<DType::bf16>(sums, x.high, y.low);
  multiply(sums, x, y.high);
}

// Eight 16-bit values, as one load or one Left holds them.
__device__ __forceinline__ Sums widen_eight(DType type, const uint4& bits) {
  const Pack<kPack> x = widen_pack(type, bits);
  return {{x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]}};
}

template <class Factor>
__device__ __forceinline__ uint4 bits_of(const Factor& factor) {
  return make_uint4(factor.r[0], factor.r[1], factor.r[2], factor.r[3]);
}

}  // namespace firstdiff::gpu
