// Decoders of the eleven weight types. A format's decode(row, chunk, out) gives the `kChunk` values that
// start at chunk · kChunk, with the widest loads that the type's block size keeps aligned.
#pragma once

#include "optimized/kernels/views.cuh"

namespace firstdiff::gpu {

__device__ __forceinline__ uint32_t load_u16(const std::byte* at) {
  return *reinterpret_cast<const uint16_t*>(at);
}

__device__ __forceinline__ float half_from_bits(uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}

// Sixteen bytes in registers.
struct Bytes16 {
  uint32_t word[4];

  template <int kAlignment>
  static __device__ __forceinline__ Bytes16 from(const std::byte* at) {
    if constexpr (kAlignment == 16) {
      const uint4 all = *reinterpret_cast<const uint4*>(at);
      return {{all.x, all.y, all.z, all.w}};
    } else {
      const auto pair = [at](int i) { return load_u16(at + 4 * i) | load_u16(at + 4 * i + 2) << 16; };
      return {{pair(0), pair(1), pair(2), pair(3)}};
    }
  }
  // `i` must be known after unrolling, or the words leave the registers.
  __device__ __forceinline__ int operator[](int i) const {
    return static_cast<int>(word[i / 4] >> (8 * (i % 4)) & 255);
  }
};

template <DType type>
struct FloatFormat {
  static constexpr DType kType = type;
  static constexpr bool kQuantised = false;
  static constexpr int kChunk = type == DType::f32 ? 4 : 8;

  static __device__ __forceinline__ void decode(const std::byte* row, int chunk, float* out) {
    const Bytes16 bytes = Bytes16::from<16>(row + 16 * chunk);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = bytes.word[i];
      if constexpr (type == DType::f32) {
        out[i] = __uint_as_float(word);
      } else if constexpr (type == DType::bf16) {
        out[2 * i] = __uint_as_float(word << 16);
        out[2 * i + 1] = __uint_as_float(word & 0xffff0000U);
      } else {
        out[2 * i] = half_from_bits(word);
        out[2 * i + 1] = half_from_bits(word >> 16);
      }
    }
  }
};

struct QuantisedFormat {
  static constexpr bool kQuantised = true;
  static constexpr int kChunk = 16;
};

// Q4_0, Q4_1, Q5_0, Q5_1. A block of 32 is d, [m], [32 fifth bits], 16 bytes; its first half has the low
// nibbles.
template <int kBits, bool kMinimum>
struct NibbleFormat : QuantisedFormat {
  static __device__ __forceinline__ void decode(const std::byte* row, int chunk, float* out) {
    constexpr int kFifthAt = kMinimum ? 4 : 2;
    constexpr int kNibblesAt = kFifthAt + (kBits == 5 ? 4 : 0);
    const std::byte* block = row + chunk / 2 * (kNibblesAt + 16);
    const int part = chunk % 2;
    const float d = half_from_bits(load_u16(block));
    const float m = kMinimum ? half_from_bits(load_u16(block + 2)) : -d * (1 << (kBits - 1));
    const uint32_t fifth = kBits == 5 ? load_u16(block + kFifthAt + 2 * part) : 0;
    const Bytes16 nibbles = Bytes16::from<2>(block + kNibblesAt);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      out[i] = d * static_cast<float>((nibbles[i] >> (4 * part) & 15) | (fifth >> i & 1) << 4) + m;
    }
  }
};

// Q8_0. A block of 32 is d, then signed bytes.
struct ByteFormat : QuantisedFormat {
  static __device__ __forceinline__ void decode(const std::byte* row, int chunk, float* out) {
    const std::byte* block = row + chunk / 2 * 34;
    const float d = half_from_bits(load_u16(block));
    const Bytes16 q = Bytes16::from<2>(block + 2 + chunk % 2 * 16);
#pragma unroll
    for (int i = 0; i < 16; ++i) out[i] = d * static_cast<float>(static_cast<int8_t>(q[i]));
  }
};

// Q4_K, Q5_K. A block of 256 is d, m, 12 bytes of 6-bit scales and minima for its eight groups, [32 bytes of
// fifth bits], 128 bytes of nibbles.
template <int kBits>
struct GroupedFormat : QuantisedFormat {
  static __device__ __forceinline__ void decode(const std::byte* row, int chunk, float* out) {
    constexpr int kNibblesAt = kBits == 5 ? 48 : 16;
    const std::byte* block = row + chunk / 16 * (kNibblesAt + 128);
    const int group = chunk % 16 / 2, first = chunk % 2 * 16;

    const Bytes16 header = Bytes16::from<16>(block);
    const int shift = 8 * (group % 4);
    const uint32_t a = header.word[1] >> shift, b = header.word[2] >> shift, c = header.word[3] >> shift;
    const uint32_t scale = group < 4 ? a & 63 : (c & 15) | (a >> 6 & 3) << 4;
    const uint32_t minimum = group < 4 ? b & 63 : (c >> 4 & 15) | (b >> 6 & 3) << 4;
    const float d = half_from_bits(header.word[0]) * static_cast<float>(scale);
    const float m = half_from_bits(header.word[0] >> 16) * static_cast<float>(minimum);

    const Bytes16 nibbles = Bytes16::from<16>(block + kNibblesAt + group / 2 * 32 + first);
    const Bytes16 fifth = kBits == 5 ? Bytes16::from<16>(block + 16 + first) : Bytes16{};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      out[i] =
          d * static_cast<float>((nibbles[i] >> (group % 2 * 4) & 15) | (fifth[i] >> group & 1) << 4) - m;
    }
  }
};

// Q6_K. A block of 256 is 128 bytes of nibbles, 64 bytes of top bit pairs, a signed scale per chunk, d.
struct SixBitFormat : QuantisedFormat {
  static __device__ __forceinline__ void decode(const std::byte* row, int chunk, float* out) {
    const std::byte* block = row + chunk / 16 * 210;
    const int part = chunk % 16 / 8, group = chunk % 8 / 2, first = chunk % 2 * 16;
    const auto scale = static_cast<float>(static_cast<int8_t>(block[192 + chunk % 16]));
    const float d = half_from_bits(load_u16(block + 208)) * scale;
    const Bytes16 low = Bytes16::from<2>(block + 64 * part + group % 2 * 32 + first);
    const Bytes16 high = Bytes16::from<2>(block + 128 + 32 * part + first);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int q = (low[i] >> (group / 2 * 4) & 15) | (high[i] >> (2 * group) & 3) << 4;
      out[i] = d * static_cast<float>(q - 32);
    }
  }
};

// Calls visit(Format{}), outside the caller's loops. f64 is not a weight type.
template <class Visit>
__device__ __forceinline__ auto with_format(DType type, Visit visit) {
  switch (type) {
    case DType::f16:
      return visit(FloatFormat<DType::f16>{});
    case DType::bf16:
      return visit(FloatFormat<DType::bf16>{});
    case DType::q4_0:
      return visit(NibbleFormat<4, false>{});
    case DType::q4_1:
      return visit(NibbleFormat<4, true>{});
    case DType::q5_0:
      return visit(NibbleFormat<5, false>{});
    case DType::q5_1:
      return visit(NibbleFormat<5, true>{});
    case DType::q8_0:
      return visit(ByteFormat{});
    case DType::q4_k:
      return visit(GroupedFormat<4>{});
    case DType::q5_k:
      return visit(GroupedFormat<5>{});
    case DType::q6_k:
      return visit(SixBitFormat{});
    default:
      return visit(FloatFormat<DType::f32>{});
  }
}

}  // namespace firstdiff::gpu
