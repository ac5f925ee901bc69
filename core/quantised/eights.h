// Eight neighbouring values as one vector, for the decoders. On x86-64 that is a vector type of the compiler.
// NEON's registers hold four, and GCC takes most operations on wider vectors one element at a time, so there
// it is a pair of halves with the same operators.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/load_value.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace firstdiff::eights {

using LevelTable = std::array<float, 16>;

#ifdef __aarch64__

template <class T>
struct Eight {
  using Half [[gnu::vector_size(16)]] = T;

  Half low, high;

  Eight() = default;
  constexpr Eight(T all) : Eight(all, all, all, all, all, all, all, all) {}
  constexpr Eight(Half low, Half high) : low(low), high(high) {}
  constexpr Eight(T a, T b, T c, T d, T e, T f, T g, T h) : low{a, b, c, d}, high{e, f, g, h} {}

  T operator[](int i) const { return i < 4 ? low[i] : high[i - 4]; }

  friend Eight operator+(Eight a, Eight b) { return {a.low + b.low, a.high + b.high}; }
  friend Eight operator-(Eight a, Eight b) { return {a.low - b.low, a.high - b.high}; }
  friend Eight operator*(Eight a, Eight b) { return {a.low * b.low, a.high * b.high}; }
  friend Eight operator/(Eight a, Eight b) { return {a.low / b.low, a.high / b.high}; }
  friend Eight operator&(Eight a, Eight b) { return {a.low & b.low, a.high & b.high}; }
  friend Eight operator|(Eight a, Eight b) { return {a.low | b.low, a.high | b.high}; }
  friend Eight operator<<(Eight a, Eight b) { return {a.low << b.low, a.high << b.high}; }
  friend Eight operator>>(Eight a, Eight b) { return {a.low >> b.low, a.high >> b.high}; }
  // Comparisons give all ones or all zeros.
  friend Eight operator>(Eight a, Eight b) { return {a.low > b.low, a.high > b.high}; }
  friend Eight operator==(Eight a, Eight b) { return {a.low == b.low, a.high == b.high}; }
  Eight& operator|=(Eight other) { return *this = *this | other; }
  Eight& operator*=(Eight other) { return *this = *this * other; }
};

using EightInts = Eight<int32_t>;
using EightFloats = Eight<float>;

inline EightInts widened(int16x8_t x) { return {vmovl_s16(vget_low_s16(x)), vmovl_high_s16(x)}; }
inline EightInts eight_bytes(const uint8_t* bytes) {
  return widened(vreinterpretq_s16_u16(vmovl_u8(vld1_u8(bytes))));
}
inline EightInts eight_signed_bytes(const void* bytes) {
  return widened(vmovl_s8(vld1_s8(static_cast<const int8_t*>(bytes))));
}

inline EightInts first_and_last_four(EightInts a, EightInts b) { return {a.low, b.high}; }
inline EightInts choose(EightInts mask, EightInts a, EightInts b) {
  return {mask.low ? a.low : b.low, mask.high ? a.high : b.high};
}
inline EightFloats as_floats(EightInts x) { return {vcvtq_f32_s32(x.low), vcvtq_f32_s32(x.high)}; }

// By the low nibble of each code.
inline EightFloats look_up(const LevelTable& table, EightInts codes) {
  const uint8x16x4_t bytes = vld1q_u8_x4(reinterpret_cast<const uint8_t*>(table.data()));
  const EightInts places = (codes & 15) * 0x0404'0404 + 0x0302'0100;  // of each level's four bytes
  const auto half = [&](int32x4_t at) {
    return vreinterpretq_f32_u8(vqtbl4q_u8(bytes, vreinterpretq_u8_s32(at)));
  };
  return {half(places.low), half(places.high)};
}

inline void store_eight(double* out, EightFloats x) {
  for (const float32x4_t half : {x.low, x.high}) {
    vst1q_f64(out, vcvt_f64_f32(vget_low_f32(half)));
    vst1q_f64(out + 2, vcvt_high_f64_f32(half));
    out += 4;
  }
}

#else

using EightInts = int32_t __attribute__((vector_size(32)));
using EightFloats = float __attribute__((vector_size(32)));

inline EightInts eight_bytes(const uint8_t* bytes) {
  const auto b = load_value<uint8_t __attribute__((vector_size(8)))>(bytes);
  return EightInts{b[0], b[1], b[2], b[3], b[4], b[5], b[6], b[7]};
}

inline EightInts eight_signed_bytes(const void* bytes) {
  const auto b = load_value<int8_t __attribute__((vector_size(8)))>(static_cast<const uint8_t*>(bytes));
  return EightInts{b[0], b[1], b[2], b[3], b[4], b[5], b[6], b[7]};
}

inline EightInts first_and_last_four(EightInts a, EightInts b) {
  return __builtin_shufflevector(a, b, 0, 1, 2, 3, 12, 13, 14, 15);
}
inline EightInts choose(EightInts mask, EightInts a, EightInts b) { return mask ? a : b; }
inline EightFloats as_floats(EightInts x) { return __builtin_convertvector(x, EightFloats); }

// By the low nibble of each code.
inline EightFloats look_up(const LevelTable& table, EightInts codes) {
#ifdef __clang__
  EightFloats levels{};
  for (int c = 0; c < 8; ++c) levels[c] = table[codes[c] & 15];
  return levels;
#else
  const auto* bytes = reinterpret_cast<const uint8_t*>(table.data());
  return __builtin_shuffle(load_value<EightFloats>(bytes), load_value<EightFloats>(bytes + 32), codes);
#endif
}

inline void store_eight(double* __restrict out, EightFloats x) {
  for (int c = 0; c < 8; ++c) out[c] = x[c];
}

#endif

}  // namespace firstdiff::eights
