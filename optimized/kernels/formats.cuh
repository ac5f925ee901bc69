// Decoders of the weight types. A row is read in chunks, which decode to quads of four values.
#pragma once

#include "optimized/gpu/streaming.cuh"
#include "optimized/kernels/float8.cuh"

namespace firstdiff::gpu {

// A row that the kernel's other threads will soon read again.
struct SharedRow {
  const std::byte* data;

  template <class T>
  __device__ __forceinline__ T entry(unsigned plane, unsigned index) const {
    return __ldg(reinterpret_cast<const T*>(data + plane) + index);
  }
};

// Row `row` from `first`, of which each entry is read once. It lies within 4 GiB, so an address takes two
// instructions.
struct StreamedRow {
  const std::byte* first;
  unsigned row, row_bytes;

  template <class T>
  __device__ __forceinline__ T entry(unsigned plane, unsigned index) const {
    constexpr unsigned kSize = sizeof(T);
    return load_once(reinterpret_cast<const T*>(first) +
                     (row * (row_bytes / kSize) + (plane / kSize + index)));
  }
};

// An index that is not known at compile time would move an array out of the registers.
__device__ __forceinline__ uint32_t word_of(const uint4& words, int i) {
  return i < 2 ? (i == 0 ? words.x : words.y) : (i == 2 ? words.z : words.w);
}

// 2^23 + byte i of the word. Taking 2^23 away again is exact, and cheaper than a conversion from an integer.
__device__ __forceinline__ float raised(uint32_t word, int i) {
  return __uint_as_float(__byte_perm(word, 0x4b000000U, 0x7440 + i));
}

// What a level is raised by, so that none is negative.
__device__ __forceinline__ int zero_code(Coding coding) {
  if (coding.levels != Levels::integers) return coding.levels == Levels::iq4 ? 127 : 12;
  return coding.minimum ? 0 : 1 << (coding.bits - 1);
}

// The raised level of each of the four lowest nibbles, one in each byte. FP4's are doubled to make them
// whole.
__device__ __forceinline__ uint32_t look_up(Coding coding, uint32_t nibbles) {
  const auto word = [zero = zero_code(coding)](int a, int b, int c, int d) {
    return static_cast<uint32_t>(a + zero) | static_cast<uint32_t>(b + zero) << 8 |
           static_cast<uint32_t>(c + zero) << 16 | static_cast<uint32_t>(d + zero) << 24;
  };
  const uint4 table =
      coding.levels == Levels::iq4
          ? uint4{word(-127, -104, -83, -65), word(-49, -35, -22, -10), word(1, 13, 25, 38),
                  word(53, 69, 89, 113)}
          : uint4{word(0, 1, 2, 3), word(4, 6, 8, 12), word(0, -1, -2, -3), word(-4, -6, -8, -12)};
  const uint32_t within = nibbles & 0x7777;
  return __byte_perm(__byte_perm(table.x, table.y, within), __byte_perm(table.z, table.w, within),
                     0x3210 | (nibbles >> 1 & 0x4444));
}

// 32 quantised values, as coding.h lays them out. Where `coding` is a constant, its branches fold away.
struct QuantisedChunk {
  static constexpr int kValues = 32;

  uint4 low, high;
  uint32_t factors, groups;

  template <class Row>
  static __device__ __forceinline__ QuantisedChunk read(Coding coding, const Planes& planes, const Row& row,
                                                        unsigned index) {
    const auto two_words = [&](unsigned plane) {
      const auto pair = row.template entry<uint2>(plane, index);
      return uint4{pair.x, pair.y};
    };
    QuantisedChunk chunk{coding.bits < 4 ? two_words(0) : row.template entry<uint4>(0, index)};
    if (coding.bits == 3 || coding.bits == 5) chunk.high.x = row.template entry<uint32_t>(planes.high, index);
    if (coding.bits == 6) chunk.high = two_words(planes.high);
    if (coding.bits == 8) chunk.high = row.template entry<uint4>(planes.high, index);

    const bool grouped = coding.scales == Scales::by_chunk || coding.scales == Scales::by_half;
    const bool wide = coding.scales == Scales::f32;
    const unsigned block = grouped ? index >> 3 : wide ? index >> planes.run_bits : index;
    chunk.factors = coding.scales == Scales::e8m0 ? row.template entry<uint8_t>(planes.factors, block)
                    : coding.minimum || wide      ? row.template entry<uint32_t>(planes.factors, block)
                                                  : row.template entry<uint16_t>(planes.factors, block);
    if (grouped) {
      chunk.groups = coding.minimum || coding.scales == Scales::by_half
                         ? row.template entry<uint16_t>(planes.groups, index)
                         : row.template entry<uint8_t>(planes.groups, index);
    }
    return chunk;
  }

  // The q of a quad, one in each byte, or what look_up makes of them.
  __device__ __forceinline__ uint32_t codes(Coding coding, int quad) const {
    const int word = quad & 3, part = quad >> 2;
    if (coding.bits == 8) return part == 0 ? word_of(low, word) : word_of(high, word);
    if (coding.levels != Levels::integers) return look_up(coding, word_of(low, quad >> 1) >> 16 * (quad & 1));
    const auto moved = [](uint32_t bits, int from, int to) {
      return from < to ? bits << (to - from) : bits >> (from - to);
    };
    if (coding.bits < 4) {
      const uint32_t pairs = word_of(low, part) >> 2 * word & 0x03030303U;
      return coding.bits == 3 ? pairs | (moved(high.x, quad, 2) & 0x04040404U) : pairs;
    }
    const uint32_t nibbles = word_of(low, word) >> 4 * part & 0x0f0f0f0fU;
    if (coding.bits == 5) return nibbles | (moved(high.x, quad, 4) & 0x10101010U);
    if (coding.bits == 6) return nibbles | (moved(word_of(high, part), 2 * word, 4) & 0x30303030U);
    return nibbles;
  }

  // The values of a quad, which scale() has yet to multiply.
  __device__ __forceinline__ Pack<4> unscaled(Coding coding, int quad) const {
    const uint32_t bytes = codes(coding, quad);
    if (coding.scales == Scales::f32) return widen_float8(coding.levels, bytes);
    const float zero = 0x1p23f + static_cast<float>(zero_code(coding));
    const Pack<4> q{
        {raised(bytes, 0) - zero, raised(bytes, 1) - zero, raised(bytes, 2) - zero, raised(bytes, 3) - zero}};
    if (!coding.minimum) return q;
    const auto [d, m] = scale_and_minimum(coding, quad >> 2);
    return {{d * q[0] + m, d * q[1] + m, d * q[2] + m, d * q[3] + m}};
  }

  // Of a coding that has a minimum, for quads 4 · part to 4 · part + 3.
  __device__ __forceinline__ float2 scale_and_minimum(Coding coding, int part) const {
    const float2 both = widen_pair(DType::f16, factors);
    if (coding.scales == Scales::f16) return both;
    const int bits = coding.scales == Scales::by_half ? 4 : 8;
    const uint32_t own = coding.scales == Scales::by_half ? groups >> 8 * part & 255 : groups;
    return {both.x * static_cast<float>(own & ((1U << bits) - 1)), both.y * -static_cast<float>(own >> bits)};
  }

  // For quads 4 · part to 4 · part + 3.
  __device__ __forceinline__ float scale(Coding coding, int part) const {
    if (coding.minimum) return 1;
    if (coding.scales == Scales::f32)
      return __uint_as_float(factors) * (coding.levels == Levels::e4m3 ? kE4m3Factor : 1.0f);
    // Half of 2^(e - 127), as the levels are doubled. The least two are subnormal.
    if (coding.scales == Scales::e8m0)
      return __uint_as_float(factors < 2 ? 0x00200000U << factors : (factors - 1) << 23);
    const float d = widen_pair(DType::f16, factors).x;
    if (coding.scales == Scales::f16) return d;
    return d * static_cast<float>(
                   static_cast<int8_t>(groups >> (coding.scales == Scales::by_half ? 8 * part : 0)));
  }
};

// The N values of a row from `column`. With N = kPack, a floating-point matrix must be packable.
template <int N>
__device__ __forceinline__ Pack<N> decode_pack(const Matrix& w, const std::byte* row, int column) {
  if (w.coding.bits == 0) return fetch<N>({const_cast<std::byte*>(row), 0, w.type}, 0, column).values();
  const auto chunk =
      QuantisedChunk::read(w.coding, w.planes, SharedRow{row}, column / QuantisedChunk::kValues);
  const int quad = column % QuantisedChunk::kValues / 4;
  const float scale = chunk.scale(w.coding, quad / 4);
  const Pack<4> a = chunk.unscaled(w.coding, quad);
  if constexpr (N == 1) {
    const int i = column % 4;
    return {{scale * (i < 2 ? (i == 0 ? a[0] : a[1]) : (i == 2 ? a[2] : a[3]))}};
  } else {
    const Pack<4> b = chunk.unscaled(w.coding, quad + 1);
    return pack_of<N>([&](int i) { return scale * (i < 4 ? a[i] : b[i - 4]); });
  }
}

inline bool is_packable(const Matrix& w) {
  return is_packable(w.columns) && w.row_bytes % 16 == 0 && reinterpret_cast<uintptr_t>(w.data) % 16 == 0;
}

// A format fixes a type at compile time, for inner loops. It has kChunk values in a Chunk.
template <DType type>
struct FloatFormat {
  static constexpr DType kType = type;
  static constexpr bool kQuantised = false, kWholeCodes = false, kWide = false;
  static constexpr int kChunk = type == DType::f32 ? 4 : 8;
  using Chunk = uint4;

  template <class Row>
  static __device__ __forceinline__ Chunk read(const Planes& /*planes*/, const Row& row, unsigned index) {
    return row.template entry<uint4>(0, index);
  }
  static __device__ __forceinline__ Pack<4> unscaled(const Chunk& chunk, int quad) {
    if constexpr (type == DType::f32) {
      return {{__uint_as_float(chunk.x), __uint_as_float(chunk.y), __uint_as_float(chunk.z),
               __uint_as_float(chunk.w)}};
    } else {
      const float2 a = widen_pair(type, word_of(chunk, 2 * quad));
      const float2 b = widen_pair(type, word_of(chunk, 2 * quad + 1));
      return {{a.x, a.y, b.x, b.y}};
    }
  }
};

template <DType type>
struct QuantisedFormat {
  // Device code may use a host's constants only if they are scalars.
  static constexpr DType kType = type;
  static constexpr uint8_t kBits = coding_of(type).bits;
  static constexpr Levels kLevels = coding_of(type).levels;
  static constexpr Scales kScales = coding_of(type).scales;
  static constexpr bool kMinimum = coding_of(type).minimum;

  static constexpr bool kQuantised = true;
  static constexpr bool kWholeCodes = kScales != Scales::f32;  // all but FP8
  static constexpr bool kWide =
      kBits > 5 || (kBits == 5 && kScales != Scales::f16) || kLevels != Levels::integers;  // in registers
  static constexpr int kChunk = QuantisedChunk::kValues;
  using Chunk = QuantisedChunk;

  static __device__ __forceinline__ Coding coding() { return {kBits, kLevels, kScales, kMinimum}; }
  template <class Row>
  static __device__ __forceinline__ Chunk read(const Planes& planes, const Row& row, unsigned index) {
    return Chunk::read(coding(), planes, row, index);
  }
  static __device__ __forceinline__ Pack<4> unscaled(const Chunk& chunk, int quad) {
    return chunk.unscaled(coding(), quad);
  }
  static __device__ __forceinline__ float scale(const Chunk& chunk, int part) {
    return chunk.scale(coding(), part);
  }
};

// Eight values of a quantised chunk, with the bits that decode_pack gives them.
template <class Format>
__device__ __forceinline__ Pack<kPack> pack_in(const QuantisedChunk& chunk, int pack) {
  const float scale = Format::scale(chunk, pack >> 1);
  const Pack<4> a = Format::unscaled(chunk, 2 * pack), b = Format::unscaled(chunk, 2 * pack + 1);
  return pack_of<kPack>([&](int i) { return scale * (i < 4 ? a[i] : b[i - 4]); });
}

// Calls visit(Format{}). f64 is not a weight type.
template <class Visit>
__device__ __forceinline__ void with_format(DType type, Visit visit) {
  // clang-format off
  switch (type) {
    case DType::f16:     return visit(FloatFormat<DType::f16>{});
    case DType::bf16:    return visit(FloatFormat<DType::bf16>{});
    case DType::q4_0:    return visit(QuantisedFormat<DType::q4_0>{});
    case DType::q4_1:    return visit(QuantisedFormat<DType::q4_1>{});
    case DType::q5_0:    return visit(QuantisedFormat<DType::q5_0>{});
    case DType::q5_1:    return visit(QuantisedFormat<DType::q5_1>{});
    case DType::q8_0:    return visit(QuantisedFormat<DType::q8_0>{});
    case DType::q2_k:    return visit(QuantisedFormat<DType::q2_k>{});
    case DType::q3_k:    return visit(QuantisedFormat<DType::q3_k>{});
    case DType::q4_k:    return visit(QuantisedFormat<DType::q4_k>{});
    case DType::q5_k:    return visit(QuantisedFormat<DType::q5_k>{});
    case DType::q6_k:    return visit(QuantisedFormat<DType::q6_k>{});
    case DType::iq4_nl:  return visit(QuantisedFormat<DType::iq4_nl>{});
    case DType::iq4_xs:  return visit(QuantisedFormat<DType::iq4_xs>{});
    case DType::mxfp4:   return visit(QuantisedFormat<DType::mxfp4>{});
    case DType::f8_e4m3: return visit(QuantisedFormat<DType::f8_e4m3>{});
    case DType::f8_e5m2: return visit(QuantisedFormat<DType::f8_e5m2>{});
    default:             return visit(FloatFormat<DType::f32>{});
  }
  // clang-format on
}

// pack_in, for a quantised type that is not known at compile time.
__device__ __forceinline__ Pack<kPack> pack_in(DType type, const QuantisedChunk& chunk, int pack) {
  Pack<kPack> values{};
  with_format(type, [&](auto format) {
    if constexpr (decltype(format)::kQuantised) values = pack_in<decltype(format)>(chunk, pack);
  });
  return values;
}

}  // namespace firstdiff::gpu
