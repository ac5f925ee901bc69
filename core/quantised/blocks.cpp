// The layouts of GGUF's quantised blocks. Each function reads one block, and gives each value's factors to
// `put(index, scale, level[, offset])`, which either multiplies them out or keeps them.
#include <array>
#include <bit>
#include <stdexcept>

#include "core/load_value.h"
#include "core/quantised/lattices.h"
#include "core/quantised/quantisation.h"
#include "core/simd.h"

namespace firstdiff {
namespace {

using Bytes = const uint8_t* __restrict;

struct PutValue {
  using Out = double;
  Out* __restrict out;

  void operator()(int e, float scale, float level) const { out[e] = scale * level; }
  void operator()(int e, float scale, float level, float offset) const { out[e] = scale * level + offset; }
  // FP4's levels come doubled, which makes them whole, and its scales halved.
  void doubled(int e, float scale, float level) const { out[e] = scale * level; }
};

struct PutFactors {
  using Out = QuantisedValue;
  Out* out;

  void operator()(int e, float scale, float level, float offset = 0) const {
    out[e] = {level, scale, offset};
  }
  void doubled(int e, float scale, float level) const { out[e] = {level / 2.0, scale * 2.0}; }
};

// f16 d, then 128 sign bits
template <class Put>
void q1_0(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int e = 0; e < 128; ++e) put(e, d, (in[2 + e / 8] >> e % 8 & 1) * 2 - 1);
}

// f16 d, then four neighbours in each byte. The value is d·(q - 1).
template <class Put>
void q2_0(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int e = 0; e < 64; ++e) put(e, d, (in[2 + e / 4] >> 2 * (e % 4) & 3) - 1);
}

// Q4_0, Q4_1, Q5_0 and Q5_1: f16 d, [f16 m], [u32 fifth bits], 16 bytes whose low nibbles come first.
// The value is d·q + m, or without m, d·(q - 2^(bits-1)).
template <int kBits, bool kHasMin, class Put>
void nibbles(Bytes in, Put put) {
  const float d = load_f16(in);
  const float m = kHasMin ? load_f16(in + 2) : 0;
  in += kHasMin ? 4 : 2;
  const uint32_t fifth = kBits == 5 ? load_value<uint32_t>(in) : 0;
  in += kBits == 5 ? 4 : 0;
  const auto value = [=](int nibble, int e) {
    const int q = nibble | static_cast<int>(fifth >> e & 1) << 4;
    kHasMin ? put(e, d, q, m) : put(e, d, q - (1 << (kBits - 1)));
  };
#pragma GCC unroll 1
  for (int e = 0; e < 16; ++e) {
    value(in[e] & 15, e);
    value(in[e] >> 4, e + 16);
  }
}

// f16 d, i8 q[32]
template <class Put>
void q8_0(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int e = 0; e < 32; ++e) put(e, d, static_cast<int8_t>(in[2 + e]));
}

// Q2_K, Q3_K and TQ2_0 have 64 bytes of bit pairs. Each half has 128 values, as four layers of 32.
struct Pairs {
  const uint8_t* bytes;
  int shift;

  Pairs(const uint8_t* all, int run)
      : bytes(all + 32 * (run / 8) + 16 * (run % 2)), shift(2 * (run / 2 % 4)) {}
  int operator[](int l) const { return bytes[l] >> shift & 3; }  // of a run of 16
};

// A byte with a 4-bit scale and minimum for each of 16 runs, the pairs, f16 d, f16 m.
template <class Put>
void q2_k(Bytes in, Put put) {
  const float d = load_f16(in + 80), m = load_f16(in + 82);
  for (int run = 0; run < 16; ++run) {
    const Pairs pairs(in + 16, run);
    const float scale = d * (in[run] & 15), minimum = m * (in[run] >> 4);
#pragma GCC unroll 1
    for (int l = 0; l < 16; ++l) put(16 * run + l, scale, pairs[l], -minimum);
  }
}

// 32 bytes of third bits, the pairs, a 6-bit scale for each of 16 runs, f16 d: d·(scale - 32)·(q - 4).
template <class Put>
void q3_k(Bytes in, Put put) {
  const float d = load_f16(in + 108);
  for (int run = 0; run < 16; ++run) {
    const Pairs pairs(in + 32, run);
    const uint8_t* third = in + 16 * (run % 2);
    const int low = in[96 + run % 8] >> 4 * (run / 8) & 15, top = in[104 + run % 4] >> 2 * (run / 4) & 3;
    const float scale = d * ((low | top << 4) - 32);
#pragma GCC unroll 1
    for (int l = 0; l < 16; ++l) put(16 * run + l, scale, (pairs[l] | (third[l] >> run / 2 & 1) << 2) - 4);
  }
}

// Q4_K and Q5_K: f16 d, f16 m, a 6-bit scale and minimum for each of 8 runs, [32 bytes of fifth bits],
// 128 bytes of nibbles. The value is d·scale·q - m·minimum.
template <int kBits, class Put>
void k_nibbles(Bytes in, Put put) {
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
      put(32 * j + l, scale, q, -minimum);
    }
  }
}

// 128 bytes of nibbles, 64 bytes of top bit pairs, an i8 scale for each of 16 runs, f16 d.
// The value is d·scale·(q - 32).
template <class Put>
void q6_k(Bytes in, Put put) {
  const float d = load_f16(in + 208);
  for (int run = 0; run < 16; ++run) {
    const int half = run / 8, quarter = run / 2 % 4;
    const uint8_t* low = in + 64 * half + 32 * (quarter % 2) + 16 * (run % 2);
    const Pairs top(in + 128, run);
    const float scale = d * static_cast<int8_t>(in[192 + run]);
#pragma GCC unroll 1
    for (int l = 0; l < 16; ++l)
      put(16 * run + l, scale, ((low[l] >> (4 * (quarter / 2)) & 15) | top[l] << 4) - 32);
  }
}

// 52 bytes, f16 d. A byte is a fraction of 256 whose first ternary digits are its values, plus one. The bytes
// come in three runs, and a run gives all its first digits, then all its second ones.
template <class Put>
void tq1_0(Bytes in, Put put) {
  const float d = load_f16(in + 52);
  int e = 0;
  for (const auto& [first, count, digits] : {std::array{0, 32, 5}, {32, 16, 5}, {48, 4, 4}}) {
    for (int digit = 0, power = 1; digit < digits; ++digit, power *= 3, e += count) {
      for (int l = 0; l < count; ++l) put(e + l, d, ((in[first + l] * power & 255) * 3 >> 8) - 1);
    }
  }
}

// The pairs, f16 d. The value is d·(q - 1).
template <class Put>
void tq2_0(Bytes in, Put put) {
  const float d = load_f16(in + 64);
  for (int run = 0; run < 16; ++run) {
    const Pairs pairs(in, run);
#pragma GCC unroll 1
    for (int l = 0; l < 16; ++l) put(16 * run + l, d, pairs[l] - 1);
  }
}

// A point of a lattice, with one sign bit for each coordinate.
template <size_t kCount, class Put>
void put_point(Put put, int first, float scale, const std::array<int8_t, kCount>& point, uint32_t signs) {
#pragma GCC unroll 1
  for (int c = 0; c < static_cast<int>(kCount); ++c)
    put(first + c, scale, (signs >> c & 1) != 0 ? -point[c] : point[c]);
}

// Only seven of eight signs are stored: the number of negative values is even.
uint32_t even_signs(uint32_t bits) { return (bits & 127) | (std::popcount(bits & 127) & 1U) << 7; }

int nibble_at(const uint8_t* bytes, int index) { return bytes[index / 2] >> 4 * (index % 2) & 15; }
float iq2_scale(float d, uint32_t code) { return d * (0.5f + code) * 0.25f; }

// f16 d. Then for each run of 32, four points' bytes and a u32 with four sets of signs and a 4-bit scale.
template <class Put>
void iq2_xxs(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int p = 0; p < 32; ++p) {
    const uint8_t* run = in + 2 + 8 * (p / 4);
    const auto word = load_value<uint32_t>(run + 4);
    put_point(put, 8 * p, iq2_scale(d, word >> 28), lattice::kIq2Xxs[run[p % 4]],
              even_signs(word >> 7 * (p % 4)));
  }
}

// f16 d, 32 u16 with a point's 9 bits and then its signs, a 4-bit scale for each two points.
template <class Put>
void iq2_xs(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int p = 0; p < 32; ++p) {
    const uint32_t word = load_value<uint16_t>(in + 2 + 2 * p);
    put_point(put, 8 * p, iq2_scale(d, nibble_at(in + 66, p / 2)), lattice::kIq2Xs[word & 511],
              even_signs(word >> 9));
  }
}

// f16 d, 32 points' low bytes, their signs, their top bit pairs, a 4-bit scale for each two points.
template <class Put>
void iq2_s(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int p = 0; p < 32; ++p) {
    const int point = in[2 + p] | (in[66 + p / 4] >> 2 * (p % 4) & 3) << 8;
    put_point(put, 8 * p, iq2_scale(d, nibble_at(in + 74, p / 2)), lattice::kIq2S[point], in[34 + p]);
  }
}

// Two points of four coordinates, side by side.
std::array<int8_t, 8> two_points(const std::array<int8_t, 4>& a, const std::array<int8_t, 4>& b) {
  return std::bit_cast<std::array<int8_t, 8>>(std::array{a, b});
}

// f16 d, 64 points' bytes, and for each run of 32 a u32 with four sets of signs and a 4-bit scale.
template <class Put>
void iq3_xxs(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int p = 0; p < 32; ++p) {
    const auto word = load_value<uint32_t>(in + 66 + 4 * (p / 4));
    put_point(put, 8 * p, d * (0.5f + (word >> 28)) * 0.5f,
              two_points(lattice::kIq3Xxs[in[2 + 2 * p]], lattice::kIq3Xxs[in[3 + 2 * p]]),
              even_signs(word >> 7 * (p % 4)));
  }
}

// f16 d, 64 points' low bytes, their ninth bits, 32 bytes of signs, a 4-bit scale for each run of 32.
template <class Put>
void iq3_s(Bytes in, Put put) {
  const float d = load_f16(in);
  const auto point = [&](int i) { return lattice::kIq3S[in[2 + i] | (in[66 + i / 8] >> i % 8 & 1) << 8]; };
  for (int p = 0; p < 32; ++p) {
    put_point(put, 8 * p, d * (1 + 2 * nibble_at(in + 106, p / 4)),
              two_points(point(2 * p), point(2 * p + 1)), in[74 + p]);
  }
}

// IQ1's points are all moved up or down by an eighth.
template <class Put>
void put_shifted(Put put, int first, float scale, int point, bool down) {
  const float shift = down ? -0.125f : 0.125f;
#pragma GCC unroll 1
  for (int c = 0; c < 8; ++c) put(first + c, scale, lattice::kIq1[point][c] + shift);
}

// f16 d, 32 points' low bytes, and for each run of 32 a u16: 4 × 3 top bits, a 3-bit scale, the shift.
template <class Put>
void iq1_s(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int p = 0; p < 32; ++p) {
    const int word = load_value<uint16_t>(in + 34 + 2 * (p / 4));
    put_shifted(put, 8 * p, d * (2 * (word >> 12 & 7) + 1), in[2 + p] | (word >> 3 * (p % 4) & 7) << 8,
                word >= 0x8000);
  }
}

// 32 points' low bytes, a nibble each with 3 top bits and the shift, and four u16. Each of those has four
// 3-bit scales, and then one nibble of the f16 d.
template <class Put>
void iq1_m(Bytes in, Put put) {
  int half = 0;
  for (int i = 0; i < 4; ++i) half |= in[49 + 2 * i] >> 4 << 4 * i;
  const float d = from_f16(half);
  for (int p = 0; p < 32; ++p) {
    const int top = nibble_at(in + 32, p);
    const int scale = load_value<uint16_t>(in + 48 + 2 * (p / 8)) >> 3 * (p / 2 % 4) & 7;
    put_shifted(put, 8 * p, d * (2 * scale + 1), in[p] | (top & 7) << 8, top >= 8);
  }
}

// A table of floats, since a lookup and a conversion would take longer than the product.
constexpr auto kIq4 = [] {
  std::array<float, 16> levels{};
  for (size_t i = 0; i < levels.size(); ++i) levels[i] = lattice::kIq4Levels[i];
  return levels;
}();

template <class Put>
void put_iq4_run(Put put, int first, float scale, Bytes codes) {
  for (int l = 0; l < 16; ++l) {
    put(first + l, scale, kIq4[codes[l] & 15]);
    put(first + l + 16, scale, kIq4[codes[l] >> 4]);
  }
}

// As Q4_0, with a table of levels.
template <class Put>
void iq4_nl(Bytes in, Put put) {
  put_iq4_run(put, 0, load_f16(in), in + 2);
}

// f16 d, the top bit pairs and the low nibbles of 8 scales, and 8 runs as in IQ4_NL: d·(scale - 32)·level.
template <class Put>
void iq4_xs(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int run = 0; run < 8; ++run) {
    const int scale = nibble_at(in + 4, run) | (load_value<uint16_t>(in + 2) >> 2 * run & 3) << 4;
    put_iq4_run(put, 32 * run, d * (scale - 32), in + 8 + 16 * run);
  }
}

template <int kBytes, class Put>
void put_fp4_run(Put put, int first, float half_scale, Bytes codes) {
  static constexpr std::array<float, 16> kDoubled{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  for (int l = 0; l < kBytes; ++l) {
    put.doubled(first + l, half_scale, kDoubled[codes[l] & 15]);
    put.doubled(first + l + kBytes, half_scale, kDoubled[codes[l] >> 4]);
  }
}

// A byte e for the scale 2^(e - 127), and 16 bytes of FP4 whose low nibbles come first.
template <class Put>
void mxfp4(Bytes in, Put put) {
  const uint32_t e = in[0];
  put_fp4_run<16>(put, 0, std::bit_cast<float>(e < 2 ? 0x0020'0000U << e : (e - 1) << 23), in + 1);
}

// An e4m3 scale for each of four runs of 16, then their FP4. ggml ignores a scale's sign, and reads NaN as 0.
template <class Put>
void nvfp4(Bytes in, Put put) {
  for (int run = 0; run < 4; ++run) {
    const float scale = in[run] == 0x7f ? 0 : in[run] == 0xff ? 480 : from_e4m3(in[run] & 0x7f);
    put_fp4_run<8>(put, 16 * run, scale / 2, in + 4 + 8 * run);
  }
}

template <auto kConvert, class Put>
void float8(Bytes in, Put put) {
  put(0, 1, kConvert(*in));
}

template <auto kBlock, int kElements, int kBytes, class Put>
FIRSTDIFF_ALSO_AVX2 void each_block(const uint8_t* in, typename Put::Out* out, size_t count) {
  for (size_t i = 0; i < count; ++i) kBlock(in + i * kBytes, Put{out + i * kElements});
}

template <class Put>
void read_blocks(DType dtype, std::span<const std::byte> bytes, std::span<typename Put::Out> values) {
  const size_t count = values.size() / info(dtype).block_elements;
  if (values.size() % info(dtype).block_elements != 0 || bytes.size() < count * info(dtype).block_bytes)
    throw std::invalid_argument("decode: the values do not fit whole blocks of the given bytes");
  const auto* in = reinterpret_cast<const uint8_t*>(bytes.data());
  auto* out = values.data();
  // clang-format off
  switch (dtype) {
    case DType::q1_0:    return each_block<q1_0<Put>, 128, 18, Put>(in, out, count);
    case DType::q2_0:    return each_block<q2_0<Put>, 64, 18, Put>(in, out, count);
    case DType::q4_0:    return each_block<nibbles<4, false, Put>, 32, 18, Put>(in, out, count);
    case DType::q4_1:    return each_block<nibbles<4, true, Put>, 32, 20, Put>(in, out, count);
    case DType::q5_0:    return each_block<nibbles<5, false, Put>, 32, 22, Put>(in, out, count);
    case DType::q5_1:    return each_block<nibbles<5, true, Put>, 32, 24, Put>(in, out, count);
    case DType::q8_0:    return each_block<q8_0<Put>, 32, 34, Put>(in, out, count);
    case DType::q2_k:    return each_block<q2_k<Put>, 256, 84, Put>(in, out, count);
    case DType::q3_k:    return each_block<q3_k<Put>, 256, 110, Put>(in, out, count);
    case DType::q4_k:    return each_block<k_nibbles<4, Put>, 256, 144, Put>(in, out, count);
    case DType::q5_k:    return each_block<k_nibbles<5, Put>, 256, 176, Put>(in, out, count);
    case DType::q6_k:    return each_block<q6_k<Put>, 256, 210, Put>(in, out, count);
    case DType::tq1_0:   return each_block<tq1_0<Put>, 256, 54, Put>(in, out, count);
    case DType::tq2_0:   return each_block<tq2_0<Put>, 256, 66, Put>(in, out, count);
    case DType::iq1_s:   return each_block<iq1_s<Put>, 256, 50, Put>(in, out, count);
    case DType::iq1_m:   return each_block<iq1_m<Put>, 256, 56, Put>(in, out, count);
    case DType::iq2_xxs: return each_block<iq2_xxs<Put>, 256, 66, Put>(in, out, count);
    case DType::iq2_xs:  return each_block<iq2_xs<Put>, 256, 74, Put>(in, out, count);
    case DType::iq2_s:   return each_block<iq2_s<Put>, 256, 82, Put>(in, out, count);
    case DType::iq3_xxs: return each_block<iq3_xxs<Put>, 256, 98, Put>(in, out, count);
    case DType::iq3_s:   return each_block<iq3_s<Put>, 256, 110, Put>(in, out, count);
    case DType::iq4_nl:  return each_block<iq4_nl<Put>, 32, 18, Put>(in, out, count);
    case DType::iq4_xs:  return each_block<iq4_xs<Put>, 256, 136, Put>(in, out, count);
    case DType::mxfp4:   return each_block<mxfp4<Put>, 32, 17, Put>(in, out, count);
    case DType::nvfp4:   return each_block<nvfp4<Put>, 64, 36, Put>(in, out, count);
    case DType::f8_e4m3: return each_block<float8<from_e4m3, Put>, 1, 1, Put>(in, out, count);
    case DType::f8_e5m2: return each_block<float8<from_e5m2, Put>, 1, 1, Put>(in, out, count);
    case DType::f32: case DType::f16: case DType::bf16: case DType::f64: break;
  }
  // clang-format on
  throw std::invalid_argument(std::string(info(dtype).name) + " is not a quantised type");
}

}  // namespace

void decode_blocks(DType dtype, std::span<const std::byte> bytes, std::span<double> out) {
  read_blocks<PutValue>(dtype, bytes, out);
}

void take_blocks_apart(DType dtype, std::span<const std::byte> bytes, std::span<QuantisedValue> out) {
  read_blocks<PutFactors>(dtype, bytes, out);
}

}  // namespace firstdiff
