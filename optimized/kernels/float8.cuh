// 8-bit floats, for which sm_80 has no instructions.
#pragma once

#include "optimized/kernels/pack.cuh"

namespace firstdiff::gpu {

// What widen_float8 leaves out of an e4m3: its exponent's bias is 8 less than f16's.
constexpr float kE4m3Factor = 256;

// Four finite values, whose bits are moved into those of f16. An e4m3 comes out kE4m3Factor times too small.
__device__ __forceinline__ Pack<4> widen_float8(Levels levels, uint32_t codes) {
  const auto widen = [&](uint32_t selector) {
    const uint32_t pair = __byte_perm(codes, 0, selector);
    return widen_pair(DType::f16,
                      levels == Levels::e5m2 ? pair : (pair & 0x80008000U) | (pair >> 1 & 0x3f803f80U));
  };
  const float2 a = widen(0x1404), b = widen(0x3424);
  return {{a.x, a.y, b.x, b.y}};
}

// Rounds to nearest even, and stops at ±448.
__device__ __forceinline__ uint32_t narrow_to_e4m3(float x) {
  const uint32_t sign = __float_as_uint(x) >> 24 & 0x80;
  if (x != x) return 0x7f;
  const float size = fminf(fabsf(x), 448.0f);
  // Beside 2^14, the last bit of a float is worth 2^-9, which is the step between subnormals.
  if (size < 0x1p-6f) return sign | (__float_as_uint(size + 0x1p14f) & 15);
  const uint32_t bits = __float_as_uint(size) - ((127 - 7) << 23);
  return sign | (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
}

}  // namespace firstdiff::gpu
