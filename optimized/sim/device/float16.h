// 16-bit floating-point formats. Narrowing rounds to nearest, ties to even, and gives NaN as 0x7fff.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace firstdiff::sim {

// 1 sign bit, 5 of exponent, 10 of mantissa.
struct Binary16 {
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static float widen(uint16_t bits) {
    const uint32_t sign = (bits & 0x8000U) << 16;
    const uint32_t magnitude = bits & 0x7fffU;
    uint32_t wide = (magnitude << 13) + kRebias;
    if (magnitude < 0x0400) [[unlikely]] {
      wide = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    } else if (magnitude >= 0x7c00) [[unlikely]] {
      wide |= 0x7f800000;
    }
    return std::bit_cast<float>(sign | wide);
  }

  static uint16_t narrow(float value) {
    if (std::isnan(value)) return 0x7fff;
    const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
    const float magnitude = std::fabs(value);
    if (magnitude >= 65520.0F) return sign | 0x7c00;
    // Floats above 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    if (magnitude < 0x1p-14F) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7ff);
    const uint32_t wide = std::bit_cast<uint32_t>(magnitude) - kRebias;
    return sign | (wide + 0xfff + (wide >> 13 & 1)) >> 13;
  }
};

// The upper half of a float.
struct Brain16 {
  static float widen(uint16_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }

  static uint16_t narrow(float value) {
    if (std::isnan(value)) return 0x7fff;
    const auto wide = std::bit_cast<uint32_t>(value);
    return (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
};

// Rounding to odd first makes a second, narrower rounding equal to a single one.
inline float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value)) return nearest;
  const uint32_t toward_zero = std::bit_cast<uint32_t>(nearest) - (std::fabs(nearest) > std::fabs(value));
  return std::bit_cast<float>(toward_zero | 1);
}

template <class Format>
class Float16 {
 public:
  Float16() = default;
  Float16(float value) : bits_(Format::narrow(value)) {}
  Float16(double value) : Float16(round_to_odd(value)) {}
  Float16(int value) : Float16(static_cast<double>(value)) {}
  operator float() const { return Format::widen(bits_); }

  // These round their result, as on a GPU; without them the operands would silently widen.
  friend Float16 operator+(Float16 a, Float16 b) { return float{a} + float{b}; }
  friend Float16 operator-(Float16 a, Float16 b) { return float{a} - float{b}; }
  friend Float16 operator*(Float16 a, Float16 b) { return float{a} * float{b}; }
  friend Float16 operator/(Float16 a, Float16 b) { return float{a} / float{b}; }

 private:
  uint16_t bits_;
};

template <class Format>
struct alignas(4) Float16Pair {
  Float16<Format> x, y;
};

}  // namespace firstdiff::sim
