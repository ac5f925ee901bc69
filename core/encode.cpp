// Float64 to narrower types, in one rounding: going through float32 would round twice.
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>

#include "core/dtype.h"
#include "core/simd.h"

namespace firstdiff {
namespace {

constexpr double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(1023 + exponent) << 52);
}

// Adding 2^52 of the narrow type's steps pushes the unwanted bits out of a double, so the addition itself
// rounds to nearest even. The step is set by the exponent, and stops shrinking at the subnormals.
template <int kFractionBits, int kMaxExponent>
double round_one(double x) {
  constexpr double kMinNormal = power_of_two(1 - kMaxExponent), kOverflow = power_of_two(kMaxExponent + 1);
  const double magnitude = std::fabs(x);
  auto binade = std::bit_cast<double>(std::bit_cast<uint64_t>(x) & 0x7ff0'0000'0000'0000);
  binade = binade > kMinNormal ? binade : kMinNormal;
  binade = binade < kOverflow ? binade : kOverflow;
  const double shift = binade * power_of_two(52 - kFractionBits);
  const double rounded = (magnitude + shift) - shift;
  return std::copysign(rounded >= kOverflow ? std::numeric_limits<double>::infinity() : rounded, x);
}

constexpr auto kRoundF32 = round_one<23, 127>;
constexpr auto kRoundF16 = round_one<10, 15>;
constexpr auto kRoundBf16 = round_one<7, 127>;

// An 8-bit float has no room to overflow into: kernels clamp first.
template <int kFractionBits, int kMaxExponent, int kMinExponent, int kLargest>
double round_clamped(double x) {
  // round_one's exponents are symmetric, and e4m3's are not.
  constexpr double kShift = power_of_two(1 - kMaxExponent - kMinExponent);
  const double clamped = x > kLargest ? kLargest : x < -kLargest ? -kLargest : x;
  return round_one<kFractionBits, kMaxExponent>(clamped * kShift) / kShift;
}

double to_f64(double x) { return x; }
float to_f32(double x) { return static_cast<float>(x); }
uint16_t to_bf16(double x) { return std::bit_cast<uint32_t>(static_cast<float>(kRoundBf16(x))) >> 16; }

uint16_t to_f16(double x) {
  const auto exact = static_cast<float>(kRoundF16(x));
  const auto bits = std::bit_cast<uint32_t>(exact);
  const uint32_t magnitude = bits & 0x7fff'ffff;
  const uint32_t normal = (magnitude >> 13) - (magnitude >= 0x7f80'0000 ? 224 << 10 : 112 << 10);
  // Beside 0.5, the last bit of a float is worth 2^-24: one subnormal step.
  const uint32_t subnormal = std::bit_cast<uint32_t>(std::fabs(exact) + 0.5f) & 0x3ff;
  return (magnitude < 113 << 23 ? subnormal : normal) | (bits >> 16 & 0x8000);
}

template <auto kConvert>
void store_all(std::span<const double> values, std::span<std::byte> out) {
  constexpr size_t kSize = sizeof(kConvert(0));
  if (out.size() < values.size() * kSize) throw std::invalid_argument("encode: the output is too small");
  for (size_t i = 0; i < values.size(); ++i) {
    const auto stored = kConvert(values[i]);
    std::memcpy(&out[i * kSize], &stored, kSize);
  }
}

template <auto kRound>
FIRSTDIFF_ALSO_AVX2 void round_all(std::span<double> values) {
  for (double& value : values) value = kRound(value);
}

[[noreturn]] void refuse(const char* operation, DType dtype) {
  throw std::invalid_argument(std::string(operation) + ": " + std::string(info(dtype).name) +
                              " is not a floating-point type");
}

}  // namespace

void encode(DType dtype, std::span<const double> values, std::span<std::byte> out) {
  if (dtype == DType::f32) return store_all<to_f32>(values, out);
  if (dtype == DType::f16) return store_all<to_f16>(values, out);
  if (dtype == DType::bf16) return store_all<to_bf16>(values, out);
  if (dtype == DType::f64) return store_all<to_f64>(values, out);
  refuse("encode", dtype);
}

void round_to(DType dtype, std::span<double> values) {
  if (dtype == DType::f32) return round_all<kRoundF32>(values);
  if (dtype == DType::f16) return round_all<kRoundF16>(values);
  if (dtype == DType::bf16) return round_all<kRoundBf16>(values);
  if (dtype == DType::f8_e4m3) return round_all<round_clamped<3, 15, -6, 448>>(values);
  if (dtype == DType::f8_e5m2) return round_all<round_clamped<2, 15, -14, 57344>>(values);
  if (dtype != DType::f64) refuse("round_to", dtype);
}

}  // namespace firstdiff
