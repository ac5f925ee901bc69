// The layouts of GGUF's quantised blocks. Each function reads one block, and gives the factors of eight
// neighbouring values at a time to `put(first, scale, levels[, offset])`, which either multiplies them out or
// keeps them. The eight are one vector, since compilers vectorise loops over such bit fields badly or not at
// all.
#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>

#include "core/load_value.h"
#include "core/quantised/eights.h"
#include "core/quantised/lattices.h"
#include "core/quantised/quantisation.h"
#include "core/simd.h"

namespace firstdiff {
namespace {

using namespace eights;
using Bytes = const uint8_t* __restrict;

constexpr EightInts kPlaces{0, 1, 2, 3, 4, 5, 6, 7};

// The eight lowest fields of a word, from the lowest up.
template <int kBits>
EightInts eight_fields(uint32_t word) {
  return (EightInts{} + static_cast<int32_t>(word)) >> kPlaces * kBits & ((1 << kBits) - 1);
}

struct PutValue {
  using Out = double;
  Out* __restrict out;

  void store(int first, EightFloats values) const { store_eight(out + first, values); }
  void operator()(int first, float scale, EightFloats levels) const { store(first, scale * levels); }
  void operator()(int first, float scale, EightFloats levels, float offset) const {
    store(first, scale * levels + offset);
  }
  // FP4's levels come doubled, which makes them whole, and its scales halved.
  void doubled(int first, float scale, EightFloats levels) const { store(first, scale * levels); }
};

struct PutFactors {
  using Out = QuantisedValue;
  Out* out;

  // Inlined into the unrolled loops, it would take most of this file's time to compile.
  [[gnu::noinline]] void operator()(int first, double scale, const EightFloats& levels,
                                    float offset = 0) const {
    for (int c = 0; c < 8; ++c) out[first + c] = {levels[c], scale, offset};
  }
  void doubled(int first, float scale, EightFloats levels) const { (*this)(first, scale * 2.0, levels / 2); }
};

// f16 d, then 128 sign bits
template <class Put>
void q1_0(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int e = 0; e < 128; e += 8) put(e, d, as_floats(eight_fields<1>(in[2 + e / 8]) * 2 - 1));
}

// f16 d, then four neighbours in each byte. The value is d·(q - 1).
template <class Put>
void q2_0(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int e = 0; e < 64; e += 8)
    put(e, d, as_floats(eight_fields<2>(load_value<uint16_t>(in + 2 + e / 4)) - 1));
}

// Q4_0, Q4_1, Q5_0 and Q5_1: f16 d, [f16 m], [u32 fifth bits], 16 bytes whose low nibbles come first.
// The value is d·q + m, or without m, d·(q - 2^(bits-1)).
template <int kBits, bool kHasMin, class Put>
void nibbles(Bytes in, Put put) {
  const float d = load_f16(in);
  const float m = kHasMin ? load_f16(in + 2) : 0;
  const uint8_t* fifth = in + (kHasMin ? 4 : 2);
  const uint8_t* low = fifth + (kBits == 5 ? 4 : 0);
  for (int e = 0; e < 32; e += 8) {
    EightInts q = eight_bytes(low + e % 16) >> 4 * (e / 16) & 15;
    if constexpr (kBits == 5) q |= eight_fields<1>(fifth[e / 8]) << 4;
    kHasMin ? put(e, d, as_floats(q), m) : put(e, d, as_floats(q - (1 << (kBits - 1))));
  }
}

// f16 d, i8 q[32]
template <class Put>
void q8_0(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int e = 0; e < 32; e += 8) put(e, d, as_floats(eight_signed_bytes(in + 2 + e)));
}

// Q2_K, Q3_K, Q6_K and TQ2_0 have 64 bytes of bit pairs. Each half has 128 values, as four layers of 32.
EightInts eight_pairs(const uint8_t* pairs, int first) {
  return eight_bytes(pairs + 32 * (first / 128) + first % 32) >> 2 * (first / 32 % 4) & 3;
}

// A byte with a 4-bit scale and minimum for each of 16 runs, the pairs, f16 d, f16 m.
template <class Put>
void q2_k(Bytes in, Put put) {
  const float d = load_f16(in + 80), m = load_f16(in + 82);
#pragma GCC unroll 32
  for (int e = 0; e < 256; e += 8)
    put(e, d * (in[e / 16] & 15), as_floats(eight_pairs(in + 16, e)), -(m * (in[e / 16] >> 4)));
}

// 32 bytes of third bits, the pairs, a 6-bit scale for each of 16 runs, f16 d: d·(scale - 32)·(q - 4).
template <class Put>
void q3_k(Bytes in, Put put) {
  const float d = load_f16(in + 108);
#pragma GCC unroll 32
  for (int e = 0; e < 256; e += 8) {
    const int run = e / 16;
    const int low = in[96 + run % 8] >> 4 * (run / 8) & 15, top = in[104 + run % 4] >> 2 * (run / 4) & 3;
    const EightInts third = eight_bytes(in + e % 32) >> e / 32 & 1;
    put(e, d * ((low | top << 4) - 32), as_floats((eight_pairs(in + 32, e) | third << 2) - 4));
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
#pragma GCC unroll 8
  for (int j = 0; j < 8; ++j) {
    const float scale = d * (j < 4 ? s[j] & 63 : (s[j + 4] & 15) | (s[j - 4] >> 6) << 4);
    const float minimum = m * (j < 4 ? s[j + 4] & 63 : s[j + 4] >> 4 | (s[j] >> 6) << 4);
    for (int l = 0; l < 32; l += 8) {
      EightInts q = eight_bytes(low + 32 * (j / 2) + l) >> 4 * (j % 2) & 15;
      if constexpr (kBits == 5) q |= (eight_bytes(fifth + l) >> j & 1) << 4;
      put(32 * j + l, scale, as_floats(q), -minimum);
    }
  }
}

// 128 bytes of nibbles, 64 bytes of top bit pairs, an i8 scale for each of 16 runs, f16 d.
// The value is d·scale·(q - 32).
template <class Put>
void q6_k(Bytes in, Put put) {
  const float d = load_f16(in + 208);
#pragma GCC unroll 32
  for (int e = 0; e < 256; e += 8) {
    const EightInts low = eight_bytes(in + 64 * (e / 128) + e % 64) >> 4 * (e / 64 % 2) & 15;
    put(e, d * static_cast<int8_t>(in[192 + e / 16]), as_floats((low | eight_pairs(in + 128, e) << 4) - 32));
  }
}

// 52 bytes, f16 d. A byte is a fraction of 256 whose first ternary digits are its values, plus one. The bytes
// come in runs of 32, 16 and 4, and a run gives all its first digits, then all its second ones.
template <class Put>
void tq1_0(Bytes in, Put put) {
  const float d = load_f16(in + 52);
  const auto put_digits = [&](int first, EightInts shifted) {
    put(first, d, as_floats(((shifted & 255) * 3 >> 8) - 1));
  };
  for (int byte = 0; byte < 48; byte += 8) {
    const int first = byte < 32 ? byte : 128 + byte, run = byte < 32 ? 32 : 16;
    EightInts shifted = eight_bytes(in + byte);
    for (int digit = 0; digit < 5; ++digit, shifted *= 3) put_digits(first + digit * run, shifted);
  }
  const EightInts last = EightInts{in[48], in[49], in[50], in[51], in[48], in[49], in[50], in[51]} *
                         EightInts{1, 1, 1, 1, 3, 3, 3, 3};
  put_digits(240, last);
  put_digits(248, last * 9);
}

// The pairs, f16 d. The value is d·(q - 1).
template <class Put>
void tq2_0(Bytes in, Put put) {
  const float d = load_f16(in + 64);
#pragma GCC unroll 32
  for (int e = 0; e < 256; e += 8) put(e, d, as_floats(eight_pairs(in, e) - 1));
}

// Factors of 1 and -1 for each byte of sign bits.
alignas(32) constexpr auto kSigns = [] {
  std::array<std::array<float, 8>, 256> signs{};
  for (size_t i = 0; i < signs.size() * 8; ++i) signs[i / 8][i % 8] = (i / 8 >> i % 8 & 1) != 0 ? -1 : 1;
  return signs;
}();

// Some types store only seven of eight signs: the number of negative values is even.
constexpr auto kEvenSigns = [] {
  std::array<uint8_t, 128> signs{};
  for (unsigned bits = 0; bits < signs.size(); ++bits) signs[bits] = bits | (std::popcount(bits) & 1U) << 7;
  return signs;
}();

// A point of a lattice, with one sign bit for each coordinate.
EightFloats signed_point(const std::array<int8_t, 8>& point, uint8_t signs) {
  return as_floats(eight_signed_bytes(point.data())) *
         load_value<EightFloats>(reinterpret_cast<const uint8_t*>(kSigns[signs].data()));
}

int nibble_at(const uint8_t* bytes, int index) { return bytes[index / 2] >> 4 * (index % 2) & 15; }
float iq2_scale(float d, int code) { return d * (0.5f + code) * 0.25f; }

// f16 d. Then for each run of 32, four points' bytes and a u32 with four sets of signs and a 4-bit scale.
template <class Put>
void iq2_xxs(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int run = 0; run < 8; ++run) {
    const uint8_t* points = in + 2 + 8 * run;
    const auto word = load_value<uint32_t>(points + 4);
    for (int p = 0; p < 4; ++p) {
      put(32 * run + 8 * p, iq2_scale(d, word >> 28),
          signed_point(lattice::kIq2Xxs[points[p]], kEvenSigns[word >> 7 * p & 127]));
    }
  }
}

// f16 d, 32 u16 with a point's 9 bits and then its signs, a 4-bit scale for each two points.
template <class Put>
void iq2_xs(Bytes in, Put put) {
  const float d = load_f16(in);
#pragma GCC unroll 32
  for (int p = 0; p < 32; ++p) {
    const uint32_t word = load_value<uint16_t>(in + 2 + 2 * p);
    put(8 * p, iq2_scale(d, nibble_at(in + 66, p / 2)),
        signed_point(lattice::kIq2Xs[word & 511], kEvenSigns[word >> 9]));
  }
}

// f16 d, 32 points' low bytes, their signs, their top bit pairs, a 4-bit scale for each two points.
template <class Put>
void iq2_s(Bytes in, Put put) {
  const float d = load_f16(in);
#pragma GCC unroll 32
  for (int p = 0; p < 32; ++p) {
    const int point = in[2 + p] | (in[66 + p / 4] >> 2 * (p % 4) & 3) << 8;
    put(8 * p, iq2_scale(d, nibble_at(in + 74, p / 2)), signed_point(lattice::kIq2S[point], in[34 + p]));
  }
}

// Two points of four coordinates, side by side.
std::array<int8_t, 8> two_points(const std::array<int8_t, 4>& a, const std::array<int8_t, 4>& b) {
  return std::bit_cast<std::array<int8_t, 8>>(std::bit_cast<uint32_t>(a) |
                                              uint64_t{std::bit_cast<uint32_t>(b)} << 32);
}

// f16 d, 64 points' bytes, and for each run of 32 a u32 with four sets of signs and a 4-bit scale.
template <class Put>
void iq3_xxs(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int run = 0; run < 8; ++run) {
    const uint8_t* points = in + 2 + 8 * run;
    const auto word = load_value<uint32_t>(in + 66 + 4 * run);
    for (int p = 0; p < 4; ++p) {
      put(32 * run + 8 * p, d * (0.5f + (word >> 28)) * 0.5f,
          signed_point(two_points(lattice::kIq3Xxs[points[2 * p]], lattice::kIq3Xxs[points[2 * p + 1]]),
                       kEvenSigns[word >> 7 * p & 127]));
    }
  }
}

// f16 d, 64 points' low bytes, their ninth bits, 32 bytes of signs, a 4-bit scale for each run of 32.
template <class Put>
void iq3_s(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int run = 0; run < 8; ++run) {
    const auto point = [&](int i) {
      return lattice::kIq3S[in[2 + 8 * run + i] | (in[66 + run] >> i & 1) << 8];
    };
    const float scale = d * (1 + 2 * nibble_at(in + 106, run));
#pragma GCC unroll 4
    for (int p = 0; p < 4; ++p)
      put(32 * run + 8 * p, scale,
          signed_point(two_points(point(2 * p), point(2 * p + 1)), in[74 + 4 * run + p]));
  }
}

// IQ1's points are all moved up or down by an eighth.
EightFloats shifted_point(int point, int down) {
  static constexpr std::array kShifts{0.125f, -0.125f};
  return as_floats(eight_signed_bytes(lattice::kIq1[point].data())) + kShifts[down];
}

// f16 d, 32 points' low bytes, and for each run of 32 a u16: 4 × 3 top bits, a 3-bit scale, the shift.
template <class Put>
void iq1_s(Bytes in, Put put) {
  const float d = load_f16(in);
  for (int run = 0; run < 8; ++run) {
    const int word = load_value<uint16_t>(in + 34 + 2 * run);
    for (int p = 0; p < 4; ++p) {
      put(32 * run + 8 * p, d * (2 * (word >> 12 & 7) + 1),
          shifted_point(in[2 + 4 * run + p] | (word >> 3 * p & 7) << 8, word >> 15));
    }
  }
}

// 32 points' low bytes, a nibble each with 3 top bits and the shift, and four u16. Each of those has four
// 3-bit scales, and then one nibble of the f16 d.
template <class Put>
void iq1_m(Bytes in, Put put) {
  int half = 0;
  for (int i = 0; i < 4; ++i) half |= in[49 + 2 * i] >> 4 << 4 * i;
  const float d = from_f16(half);
#pragma GCC unroll 32
  for (int p = 0; p < 32; ++p) {
    const int top = nibble_at(in + 32, p);
    const int scale = load_value<uint16_t>(in + 48 + 2 * (p / 8)) >> 3 * (p / 2 % 4) & 7;
    put(8 * p, d * (2 * scale + 1), shifted_point(in[p] | (top & 7) << 8, top >> 3));
  }
}

constexpr auto kIq4 = [] {
  LevelTable levels{};
  std::ranges::copy(lattice::kIq4Levels, levels.begin());
  return levels;
}();

template <class Put>
void put_iq4_run(Put put, int first, float scale, Bytes codes) {
  for (int e = 0; e < 32; e += 8)
    put(first + e, scale, look_up(kIq4, eight_bytes(codes + e % 16) >> 4 * (e / 16)));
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
  static constexpr LevelTable kDoubled{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  for (int e = 0; e < 2 * kBytes; e += 8)
    put.doubled(first + e, half_scale,
                look_up(kDoubled, eight_bytes(codes + e % kBytes) >> 4 * (e / kBytes)));
}

// A byte e for the scale 2^(e - 127), and 16 bytes of FP4 whose low nibbles come first.
template <class Put>
void mxfp4(Bytes in, Put put) {
  const uint32_t e = in[0];
  put_fp4_run<16>(put, 0, std::bit_cast<float>(e < 2 ? 0x0020'0000U << e : (e - 1) << 23), in + 1);
}

// An e4m3 scale for each of four runs of 16, then their FP4. ggml ignores a scale's sign. It reads one NaN as
// 0, and the other as if it were a number.
template <class Put>
void nvfp4(Bytes in, Put put) {
  for (int run = 0; run < 4; ++run) {
    const float scale = in[run] == 0x7f ? 0 : in[run] == 0xff ? 480 : from_e4m3(in[run] & 0x7f);
    put_fp4_run<8>(put, 16 * run, scale / 2, in + 4 + 8 * run);
  }
}

// Eight 8-bit floats, as from_e4m3 reads each.
template <class Put>
void e4m3(Bytes in, Put put) {
  const EightInts bytes = eight_signed_bytes(in), magnitude = bytes & 0x7f;
  const EightInts normal = ((magnitude << 20) + (120 << 23)) | ((magnitude == 0x7f) & 0x7fc0'0000);
  const auto subnormal = std::bit_cast<EightInts>(as_floats(magnitude) * 0x1p-9f);
  const EightInts sign = bytes & INT32_MIN;
  put(0, 1, std::bit_cast<EightFloats>(choose(magnitude > 7, normal, subnormal) | sign));
}

template <auto kBlock, int kElements, int kBytes>
FIRSTDIFF_ALSO_AVX2 void each_block(const uint8_t* in, double* out, size_t count) {
  for (size_t i = 0; i < count; ++i) kBlock(in + i * kBytes, PutValue{out + i * kElements});
}

template <auto kBlock, int kElements, int kBytes>
void each_block(const uint8_t* in, QuantisedValue* out, size_t count) {
  for (size_t i = 0; i < count; ++i) kBlock(in + i * kBytes, PutFactors{out + i * kElements});
}

// An 8-bit float is a block of its own, so their number need not be a multiple of eight.
template <float (*kConvert)(int32_t), class Out>
FIRSTDIFF_ALSO_AVX2 void each_float8(const uint8_t* __restrict in, Out* __restrict out, size_t first,
                                     size_t count) {
  for (size_t i = first; i < count; ++i) out[i] = Out{kConvert(in[i])};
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
    case DType::q1_0:    return each_block<q1_0<Put>, 128, 18>(in, out, count);
    case DType::q2_0:    return each_block<q2_0<Put>, 64, 18>(in, out, count);
    case DType::q4_0:    return each_block<nibbles<4, false, Put>, 32, 18>(in, out, count);
    case DType::q4_1:    return each_block<nibbles<4, true, Put>, 32, 20>(in, out, count);
    case DType::q5_0:    return each_block<nibbles<5, false, Put>, 32, 22>(in, out, count);
    case DType::q5_1:    return each_block<nibbles<5, true, Put>, 32, 24>(in, out, count);
    case DType::q8_0:    return each_block<q8_0<Put>, 32, 34>(in, out, count);
    case DType::q2_k:    return each_block<q2_k<Put>, 256, 84>(in, out, count);
    case DType::q3_k:    return each_block<q3_k<Put>, 256, 110>(in, out, count);
    case DType::q4_k:    return each_block<k_nibbles<4, Put>, 256, 144>(in, out, count);
    case DType::q5_k:    return each_block<k_nibbles<5, Put>, 256, 176>(in, out, count);
    case DType::q6_k:    return each_block<q6_k<Put>, 256, 210>(in, out, count);
    case DType::tq1_0:   return each_block<tq1_0<Put>, 256, 54>(in, out, count);
    case DType::tq2_0:   return each_block<tq2_0<Put>, 256, 66>(in, out, count);
    case DType::iq1_s:   return each_block<iq1_s<Put>, 256, 50>(in, out, count);
    case DType::iq1_m:   return each_block<iq1_m<Put>, 256, 56>(in, out, count);
    case DType::iq2_xxs: return each_block<iq2_xxs<Put>, 256, 66>(in, out, count);
    case DType::iq2_xs:  return each_block<iq2_xs<Put>, 256, 74>(in, out, count);
    case DType::iq2_s:   return each_block<iq2_s<Put>, 256, 82>(in, out, count);
    case DType::iq3_xxs: return each_block<iq3_xxs<Put>, 256, 98>(in, out, count);
    case DType::iq3_s:   return each_block<iq3_s<Put>, 256, 110>(in, out, count);
    case DType::iq4_nl:  return each_block<iq4_nl<Put>, 32, 18>(in, out, count);
    case DType::iq4_xs:  return each_block<iq4_xs<Put>, 256, 136>(in, out, count);
    case DType::mxfp4:   return each_block<mxfp4<Put>, 32, 17>(in, out, count);
    case DType::nvfp4:   return each_block<nvfp4<Put>, 64, 36>(in, out, count);
    case DType::f8_e4m3: each_block<e4m3<Put>, 8, 8>(in, out, count / 8);
                         return each_float8<from_e4m3>(in, out, count / 8 * 8, count);
    case DType::f8_e5m2: return each_float8<from_e5m2>(in, out, 0, count);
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
