// Decoders of the eleven weight types. A row is read in chunks, which decode to quads of four values.
#pragma once

#include "optimized/kernels/pack.cuh"

namespace firstdiff::gpu {

template <class T>
__device__ __forceinline__ T load_entry(const std::byte* plane, int index) {
  return __ldg(reinterpret_cast<const T*>(plane) + index);
}

// An index that is not known at compile time would move an array out of the registers.
__device__ __forceinline__ uint32_t word_of(const uint4& words, int i) {
  return i < 2 ? (i == 0 ? words.x : words.y) : (i == 2 ? words.z : words.w);
}

// 2^23 + byte i of the word. Taking 2^23 away again is exact, and cheaper than a conversion from an integer.
__device__ __forceinline__ float raised(uint32_t word, int i) {
  return __uint_as_float(__byte_perm(word, 0x4b000000U, 0x7440 + i));
}

// 32 quantised values, as views.h lays them out. Where `coding` is a constant, its branches fold away.
struct QuantisedChunk {
  static constexpr int kValues = 32;

  uint4 low, high;
  uint32_t factors, groups;

  static __device__ __forceinline__ QuantisedChunk read(Coding coding, const Planes& planes,
                                                        const std::byte* row, int index) {
    QuantisedChunk chunk{load_entry<uint4>(row, index)};
    if (coding.bits == 5) chunk.high.x = load_entry<uint32_t>(row + planes.high, index);
    if (coding.bits == 6) {
      const auto pair = load_entry<uint2>(row + planes.high, index);
      chunk.high = {pair.x, pair.y};
    }
    if (coding.bits == 8) chunk.high = load_entry<uint4>(row + planes.high, index);
    const int block = coding.grouped ? index >> 3 : index;
    chunk.factors = coding.minimum ? load_entry<uint32_t>(row + planes.factors, block)
                                   : load_entry<uint16_t>(row + planes.factors, block);
    if (coding.grouped) chunk.groups = load_entry<uint16_t>(row + planes.groups, index);
    return chunk;
  }

  // The q of a quad, one in each byte.
  __device__ __forceinline__ uint32_t codes(Coding coding, int quad) const {
    const int word = quad & 3, part = quad >> 2;
    if (coding.bits == 8) return part == 0 ? word_of(low, word) : word_of(high, word);
    const uint32_t nibbles = word_of(low, word) >> 4 * part & 0x0f0f0f0fU;
    const auto to_bit_4 = [](uint32_t bits, int from) {
      return from < 4 ? bits << (4 - from) : bits >> (from - 4);
    };
    if (coding.bits == 5) return nibbles | (to_bit_4(high.x, quad) & 0x10101010U);
    if (coding.bits == 6) return nibbles | (to_bit_4(word_of(high, part), 2 * word) & 0x30303030U);
    return nibbles;
  }

  // The values of a quad, which scale() has yet to multiply.
  __device__ __forceinline__ Pack<4> unscaled(Coding coding, int quad) const {
    const uint32_t bytes = codes(coding, quad);
    const float zero = 0x1p23f + static_cast<float>(coding.minimum ? 0 : 1 << (coding.bits - 1));
    const Pack<4> q{
        {raised(bytes, 0) - zero, raised(bytes, 1) - zero, raised(bytes, 2) - zero, raised(bytes, 3) - zero}};
    if (!coding.minimum) return q;
    const float2 both = widen_pair(DType::f16, factors);
    const float d = coding.grouped ? both.x * static_cast<float>(groups & 255) : both.x;
    const float m = coding.grouped ? -both.y * static_cast<float>(groups >> 8) : both.y;
    return {{d * q[0] + m, d * q[1] + m, d * q[2] + m, d * q[3] + m}};
  }

  // For quads 4 · part to 4 · part + 3.
  __device__ __forceinline__ float scale(Coding coding, int part) const {
    if (coding.minimum) return 1;
    const float d = widen_pair(DType::f16, factors).x;
    return coding.grouped ? d * static_cast<float>(static_cast<int8_t>(groups >> 8 * part)) : d;
  }
};

// The N values of a row from `column`. With N = kPack, a floating-point matrix must be packable.
template <int N>
__device__ __forceinline__ Pack<N> decode_pack(const Matrix& w, const std::byte* row, int column) {
  if (w.coding.bits == 0) return fetch<N>({const_cast<std::byte*>(row), 0, w.type}, 0, column).values();
  const auto chunk = QuantisedChunk::read(w.coding, w.planes, row, column / QuantisedChunk::kValues);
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
  static constexpr bool kQuantised = false, kWide = false;
  static constexpr int kChunk = type == DType::f32 ? 4 : 8;
  using Chunk = uint4;

  static __device__ __forceinline__ Chunk read(const Planes& /*planes*/, const std::byte* row, int index) {
    return load_entry<uint4>(row, index);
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

template <int kBits, bool kMinimum, bool kGrouped>
struct QuantisedFormat {
  static constexpr bool kQuantised = true, kWide = kBits > 5;
  static constexpr int kChunk = QuantisedChunk::kValues;
  using Chunk = QuantisedChunk;

  static __device__ __forceinline__ Coding coding() { return {kBits, kMinimum, kGrouped}; }
  static __device__ __forceinline__ Chunk read(const Planes& planes, const std::byte* row, int index) {
    return Chunk::read(coding(), planes, row, index);
  }
  static __device__ __forceinline__ Pack<4> unscaled(const Chunk& chunk, int quad) {
    return chunk.unscaled(coding(), quad);
  }
  static __device__ __forceinline__ float scale(const Chunk& chunk, int part) {
    return chunk.scale(coding(), part);
  }
};

// Calls visit(Format{}). f64 is not a weight type.
template <class Visit>
__device__ __forceinline__ void with_format(DType type, Visit visit) {
  // clang-format off
  switch (type) {
    case DType::f16:  return visit(FloatFormat<DType::f16>{});
    case DType::bf16: return visit(FloatFormat<DType::bf16>{});
    case DType::q4_0: return visit(QuantisedFormat<4, false, false>{});
    case DType::q4_1: return visit(QuantisedFormat<4, true, false>{});
    case DType::q5_0: return visit(QuantisedFormat<5, false, false>{});
    case DType::q5_1: return visit(QuantisedFormat<5, true, false>{});
    case DType::q8_0: return visit(QuantisedFormat<8, false, false>{});
    case DType::q4_k: return visit(QuantisedFormat<4, true, true>{});
    case DType::q5_k: return visit(QuantisedFormat<5, true, true>{});
    case DType::q6_k: return visit(QuantisedFormat<6, false, true>{});
    default:          return visit(FloatFormat<DType::f32>{});
  }
  // clang-format on
}

}  // namespace firstdiff::gpu
