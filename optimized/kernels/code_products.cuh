// The cheap product of a quantised chunk with x, which never forms a weight.
//
// With codes q, Σ (d · (q - zero) + m) · x = d · (Σ q · x - zero · Σ x) + m · Σ x. All rows share Σ x, so a
// weight costs one instruction to make a float of its code, and one multiply-add.
//
// The two sums cancel, so their rounding in f32 goes with zero · |x|, even where the weight is 0. That is far
// below the rounding of a 16-bit x or result, but not of an f32 one. So it is only for 16-bit activations.
#pragma once

#include "optimized/kernels/formats.cuh"

namespace firstdiff::gpu {

// add_byte_times takes a code for 2^-133 times itself. So x is lifted, which keeps the products normal for
// 2^-57 < |x| < 2^64. That is the range in which a norm can square x, or nearly.
constexpr float kLift = 0x1p64f, kRestore = 0x1p69f;

inline bool has_whole_codes(const Matrix& w) { return w.coding.bits > 0 && w.coding.scales != Scales::f32; }

// Whether byte i of a chunk is q[i] + 16 q[i + 16], both with one scale. Then the high nibble need not be cut
// out: q[i] x[i] + q[i + 16] x[i + 16] = q[i] (x[i] - x[i + 16] / 16) + byte · x[i + 16] / 16.
__host__ __device__ constexpr bool has_nibble_pairs(int bits, Levels levels) {
  return bits == 4 && levels == Levels::integers;
}

// The block makes of x, which is spread in shared memory, the factors of the codes. The gap after each chunk
// gets Σ x of its two halves and of the whole. It needs a barrier on each side.
__device__ __forceinline__ void lift_and_sum(float* x, const Matrix& w) {
  constexpr int kValues = QuantisedChunk::kValues;
  const bool pairs = has_nibble_pairs(w.coding.bits, w.coding.levels);
  const float lift_second = pairs ? kLift / 16 : kLift, taken = pairs ? kLift / 16 : 0;
  for (int first = thread_index() * kValues; first < w.columns; first += thread_count() * kValues) {
    auto* quads = reinterpret_cast<float4*>(x + spread<kPack>(first));
    float of_first = 0, of_second = 0;
    unrolled<4>([&](int quad) {
      const float4 a = quads[quad], b = quads[quad + 4];
      of_first += (a.x + a.y) + (a.z + a.w);
      of_second += (b.x + b.y) + (b.z + b.w);
      quads[quad] = {kLift * a.x - taken * b.x, kLift * a.y - taken * b.y, kLift * a.z - taken * b.z,
                     kLift * a.w - taken * b.w};
      quads[quad + 4] = {lift_second * b.x, lift_second * b.y, lift_second * b.z, lift_second * b.w};
    });
    quads[kValues / 4] = {of_first, of_second, of_first + of_second, 0};
  }
}

// The product of one chunk of each row with its part of x, as lift_and_sum left it.
template <class Format, int kRows>
__device__ __forceinline__ Pack<kRows> code_products(const QuantisedChunk (&chunks)[kRows], const float* x) {
  constexpr bool kPairs = has_nibble_pairs(Format::kBits, Format::kLevels);
  constexpr int kParts = Format::kScales == Scales::by_half ? 2 : 1;  // that have their own factors
  const Coding coding = Format::coding();
  const auto* quads = reinterpret_cast<const float4*>(x);

  Pack<kRows> of_codes[kParts] = {};
  unrolled<4>([&](int word) {
    unrolled<2>([&](int half) {
      const int quad = 4 * half + word;
      const float4 v = quads[quad];
      unrolled<kRows>([&](int r) {
        const uint32_t codes =
            kPairs && half == 1 ? word_of(chunks[r].low, word) : chunks[r].codes(coding, quad);
        float& sum = of_codes[half % kParts][r];
        sum = add_byte_times(add_byte_times(sum, codes, 0, v.x), codes, 1, v.y);
        sum = add_byte_times(add_byte_times(sum, codes, 2, v.z), codes, 3, v.w);
      });
    });
  });

  const float4 sums = quads[QuantisedChunk::kValues / 4];
  return pack_of<kRows>([&](int r) {
    const auto of_part = [&](int part, float sum_of_x) {
      const float restored = kRestore * of_codes[part][r];
      if constexpr (Format::kMinimum) {
        const auto [d, m] = chunks[r].scale_and_minimum(coding, part);
        return d * restored + m * sum_of_x;
      } else {
        return chunks[r].scale(coding, part) * (restored + -static_cast<float>(zero_code(coding)) * sum_of_x);
      }
    };
    if constexpr (kParts == 2) {
      return of_part(0, sums.x) + of_part(1, sums.y);
    } else {
      return of_part(0, sums.z);
    }
  });
}

}  // namespace firstdiff::gpu
