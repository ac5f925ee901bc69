// Stored values to float64. The type is chosen once per call, so that the loops vectorise.
#include <bit>
#include <cstring>
#include <stdexcept>

#include "core/dtype.h"
#include "core/simd.h"

namespace firstdiff {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors and GGUF are little-endian");

template <class T>
T load(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

float load_f16(const uint8_t* bytes) {
  const int32_t half = load<uint16_t>(bytes);
  const int32_t magnitude = half & 0x7fff;
  // The exponent's bias goes from 15 to 127. For infinity and NaN it goes from all ones to all ones.
  const int32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  const auto subnormal = std::bit_cast<int32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  return std::bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

// Each function from here on decodes one block. A floating-point block is one value.

void f32(const uint8_t* in, double* out) { *out = load<float>(in); }
void f16(const uint8_t* in, double* out) { *out = load_f16(in); }
void bf16(const uint8_t* in, double* out) { *out = std::bit_cast<float>(uint32_t{load<uint16_t>(in)} << 16); }
void f64(const uint8_t* in, double* out) { *out = load<double>(in); }

// Q4_0, Q4_1, Q5_0 and Q5_1: f16 d, [f16 m], [u32 fifth bits], 16 bytes whose low nibbles come first.
// The value is d·q + m, or without m, d·(q - 2^(bits-1)).
template <int kBits, bool kHasMin>
void nibbles(const uint8_t* __restrict in, double* __restrict out) {
  const float d = load_f16(in);
  const float m = kHasMin ? load_f16(in + 2) : 0;
  in += kHasMin ? 4 : 2;
  const uint32_t fifth = kBits == 5 ? load<uint32_t>(in) : 0;
  in += kBits == 5 ? 4 : 0;
  const auto value = [=](int nibble, int e) {
    const int q = nibble | static_cast<int>(fifth >> e & 1) << 4;
    return kHasMin ? d * q + m : d * (q - (1 << (kBits - 1)));
  };
#pragma GCC unroll 1
  for (int e = 0; e < 16; ++e) {
    out[e] = value(in[e] & 15, e);
    out[e + 16] = value(in[e] >> 4, e + 16);
  }
}

// f16 d, i8 q[32]
void q8_0(const uint8_t* __restrict in, double* __restrict out) {
  const float d = load_f16(in);
  for (int e = 0; e < 32; ++e) out[e] = d * static_cast<int8_t>(in[2 + e]);
}

// Q4_K and Q5_K: f16 d, f16 m, a 6-bit scale and minimum for each of 8 runs, [32 bytes of fifth bits],
// 128 bytes of nibbles. The value is d·scale·q - m·minimum.
template <int kBits>
void k_nibbles(const uint8_t* __restrict in, double* __restrict out) {
  const float d = load_f16(in), m = load_f16(in + 2);
  const uint8_t* s = in + 4;
  const uint8_t* fifth = in + 16;
  const uint8_t* low = fifth + (kBits == 5 ? 32 : 0);
  for (int j = 0; j < 8; ++j) {
    const float scale = d * (j < 4 ? s[j] & 63 : (s[j + 4] & 15) | (s[j - 4] >> 6) << 4);
    const float minimum = m * (j < 4 ? s[j + 4] & 63 : s[j + 4] >> 4 | (s[j] >> 6) << 4);
    for (int l = 0; l < 32; ++l) {
      int q = low[32 * (j / 2) + l] >> (4 * (j % 2)) & 15;
      if constexpr (kBits == 5) q |= (fifth[l] >> j & 1) << 4;
      out[32 * j + l] = scale * q - minimum;
    }
  }
}

// 128 bytes of nibbles, 64 bytes of top bit pairs, an i8 scale for each of 16 runs, f16 d.
// The value is d·scale·(q - 32).
void q6_k(const uint8_t* __restrict in, double* __restrict out) {
  const float d = load_f16(in + 208);
  for (int run = 0; run < 16; ++run) {
    const int half = run / 8, quarter = run / 2 % 4, first = 16 * (run % 2);
    const uint8_t* low = in + 64 * half + 32 * (quarter % 2) + first;
    const uint8_t* top = in + 128 + 32 * half + first;
    const float scale = d * static_cast<int8_t>(in[192 + run]);
#pragma GCC unroll 1
    for (int l = 0; l < 16; ++l) {
      const int q = (low[l] >> (4 * (quarter / 2)) & 15) | (top[l] >> (2 * quarter) & 3) << 4;
      out[16 * run + l] = scale * (q - 32);
    }
  }
}

template <auto kBlock, int kElements, int kBytes>
FIRSTDIFF_ALSO_AVX2 void each_block(const uint8_t* in, double* out, size_t count) {
  for (size_t i = 0; i < count; ++i) kBlock(in + i * kBytes, out + i * kElements);
}

template <auto kBlock, int kElements, int kBytes>
void blocks(std::span<const std::byte> bytes, std::span<double> values) {
  const size_t count = values.size() / kElements;
  if (values.size() % kElements != 0 || bytes.size() < count * kBytes) {
    throw std::invalid_argument("decode: the values do not fit whole blocks of the given bytes");
  }
  each_block<kBlock, kElements, kBytes>(reinterpret_cast<const uint8_t*>(bytes.data()), values.data(), count);
}

}  // namespace

void decode(DType dtype, std::span<const std::byte> bytes, std::span<double> out) {
  // clang-format off
  switch (dtype) {
    case DType::f32:  return blocks<f32, 1, 4>(bytes, out);
    case DType::f16:  return blocks<f16, 1, 2>(bytes, out);
    case DType::bf16: return blocks<bf16, 1, 2>(bytes, out);
    case DType::f64:  return blocks<f64, 1, 8>(bytes, out);
    case DType::q4_0: return blocks<nibbles<4, false>, 32, 18>(bytes, out);
    case DType::q4_1: return blocks<nibbles<4, true>, 32, 20>(bytes, out);
    case DType::q5_0: return blocks<nibbles<5, false>, 32, 22>(bytes, out);
    case DType::q5_1: return blocks<nibbles<5, true>, 32, 24>(bytes, out);
    case DType::q8_0: return blocks<q8_0, 32, 34>(bytes, out);
    case DType::q4_k: return blocks<k_nibbles<4>, 256, 144>(bytes, out);
    case DType::q5_k: return blocks<k_nibbles<5>, 256, 176>(bytes, out);
    case DType::q6_k: return blocks<q6_k, 256, 210>(bytes, out);
  }
  // clang-format on
  throw std::invalid_argument("decode: unknown type");
}

}  // namespace firstdiff
