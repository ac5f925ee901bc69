// How quantised weights and 8-bit caches lie in device memory.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace firstdiff::gpu {

// What a code q stands for.
enum class Levels : uint8_t {
  integers,  // q itself if there is a minimum, and otherwise q - 2^(bits - 1)
  iq4,       // an entry of IQ4's table
  e2m1,      // a small floating-point number
  e4m3,
  e5m2,
};

// Where the scale d of a chunk comes from, and its minimum m if it has one.
enum class Scales : uint8_t {
  f16,       // each chunk has its own
  by_chunk,  // eight chunks share f16 factors, and each has small integers to multiply them
  by_half,   // the same, with integers for each half of a chunk
  e8m0,      // each chunk has a byte e, for 2^(e - 127)
  f32,       // a run of chunks shares one
};

// How a quantised type codes a chunk, which is 32 values of a row. A value is d · level + m.
struct Coding {
  uint8_t bits = 0;  // of q; 0 for a type that has no chunks
  Levels levels = Levels::integers;
  Scales scales = Scales::f16;
  bool minimum = false;
};

// The quantised types that the kernels decode.
constexpr Coding coding_of(DType type) {
  // clang-format off
  switch (type) {
    case DType::q4_0:    return {4};
    case DType::q4_1:    return {4, Levels::integers, Scales::f16, true};
    case DType::q5_0:    return {5};
    case DType::q5_1:    return {5, Levels::integers, Scales::f16, true};
    case DType::q8_0:    return {8};
    case DType::q2_k:    return {2, Levels::integers, Scales::by_half, true};
    case DType::q3_k:    return {3, Levels::integers, Scales::by_half};
    case DType::q4_k:    return {4, Levels::integers, Scales::by_chunk, true};
    case DType::q5_k:    return {5, Levels::integers, Scales::by_chunk, true};
    case DType::q6_k:    return {6, Levels::integers, Scales::by_half};
    case DType::iq4_nl:  return {4, Levels::iq4};
    case DType::iq4_xs:  return {4, Levels::iq4, Scales::by_chunk};
    case DType::mxfp4:   return {4, Levels::e2m1, Scales::e8m0};
    case DType::f8_e4m3: return {8, Levels::e4m3, Scales::f32};
    case DType::f8_e5m2: return {8, Levels::e5m2, Scales::f32};
    default:             return {};
  }
  // clang-format on
}

// GGUF's blocks are not aligned, and a folder keeps scales apart from codes. So each quantised row is
// repacked as planes, with an entry in each for every chunk. These are their offsets in bytes.
//   0        The low bits. With 2 or 3 bits it is 8 bytes of pairs, in the order of `high`. Otherwise it is
//   16
//            bytes, of which byte i has: with 8 bits, q[i]; with a table of levels, q[2 i] and q[2 i + 1]; or
//            else the nibbles of q[i] and q[i + 16]
//   high     The other bits, so that byte j of each word belongs to q[4 k + j] for some k
//   factors  d, then m if there is a minimum
//   groups   The multipliers. Without a minimum, a signed byte for each chunk or half. With one, a byte for d
//            and a byte for -m for each chunk, or a nibble for each of them in each half
struct Planes {
  int high = 0;
  int factors = 0;
  int groups = 0;
  int run_bits = 0;  // 2^run_bits chunks share an f32 scale
};

// A cache in 8 bits. Each row starts with a byte for each channel.
struct CacheCoding {
  static constexpr int kBlock = 32;

  enum Kind {
    none,
    q8_0,  // a signed integer, times the f16 scale of its block
    e4m3,  // an 8-bit float, times the fixed scale of its head
  };

  Kind kind = none;
  DType precision = DType::f32;  // a value is rounded to this when it is read
  int block_scales = 0;          // their offset in a row, in bytes
  int head_size = 0;
  const float* head_scales = nullptr;
};

}  // namespace firstdiff::gpu
