// One value from bytes that need not be aligned. These are inline so that the loops around them vectorise.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace firstdiff {

static_assert(std::endian::native == std::endian::little, "safetensors and GGUF are little-endian");

template <class T>
T load_value(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

inline float from_f16(int32_t half) {
  const int32_t magnitude = half & 0x7fff;
  // The exponent's bias goes from 15 to 127. For infinity and NaN it goes from all ones to all ones.
  const int32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  const auto subnormal = std::bit_cast<int32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  return std::bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

inline float load_f16(const uint8_t* bytes) { return from_f16(load_value<uint16_t>(bytes)); }
inline float load_bf16(const uint8_t* bytes) {
  return std::bit_cast<float>(uint32_t{load_value<uint16_t>(bytes)} << 16);
}

inline float from_e5m2(int32_t byte) { return from_f16(byte << 8); }

// It has no infinity, and only a magnitude of all ones is NaN.
inline float from_e4m3(int32_t byte) {
  const int32_t magnitude = byte & 0x7f;
  const int32_t normal = magnitude == 0x7f ? 0x7fc0'0000 : (magnitude << 20) + (120 << 23);
  const auto subnormal = std::bit_cast<int32_t>(static_cast<float>(magnitude) * 0x1p-9f);
  return std::bit_cast<float>((magnitude < 8 ? subnormal : normal) | (byte & 0x80) << 24);
}

}  // namespace firstdiff
