// Seeded blocks of each of GGUF's quantised types, and what ggml makes of them.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <random>
#include <vector>

#include "core/dtype.h"

namespace firstdiff::test {

struct GgufType {
  DType dtype;
  int number;     // in a file, and in ggml_type
  uint64_t hash;  // hash_of() the values that ggml decodes from seeded_blocks()
};

// The hashes are from ggml 1.0.0 (llama.cpp f5e6915c2). tests/llama/codecs_test.cpp takes them again from the
// ggml at hand, and shows any that differs.
constexpr auto kGgufTypes = std::to_array<GgufType>({
    {DType::q4_0, 2, 0xffe069c904ffd464},     {DType::q4_1, 3, 0xe4ee8d3323cc4228},
    {DType::q5_0, 6, 0x7cd9d6eedfea63a0},     {DType::q5_1, 7, 0xa08937dcea54408f},
    {DType::q8_0, 8, 0x453f51892d7892ed},     {DType::q2_k, 10, 0xedc057f0b5d5c496},
    {DType::q3_k, 11, 0x511cae8dd6936772},    {DType::q4_k, 12, 0x00b7c3c0fae47a37},
    {DType::q5_k, 13, 0x9b0cb0fe3e256a29},    {DType::q6_k, 14, 0xfd5ffef471466708},
    {DType::iq2_xxs, 16, 0x7aeeb1857beb8c89}, {DType::iq2_xs, 17, 0x81ad5c990c4b6132},
    {DType::iq3_xxs, 18, 0x3d0427d9a5baa2df}, {DType::iq1_s, 19, 0x42f8afa803335668},
    {DType::iq4_nl, 20, 0x7bb321fb911209ac},  {DType::iq3_s, 21, 0x8a8571079d4fd07d},
    {DType::iq2_s, 22, 0x2048b7443ba0a2a4},   {DType::iq4_xs, 23, 0xa7d70d400def3a7e},
    {DType::iq1_m, 29, 0x19379a31f4b796fa},   {DType::tq1_0, 34, 0x8c1b1721e16446f9},
    {DType::tq2_0, 35, 0x91e09b7d92b55a70},   {DType::mxfp4, 39, 0x5da7ce8502ffd2ba},
    {DType::nvfp4, 40, 0xab5ec42f206a1020},   {DType::q1_0, 41, 0xa21bb255d730ddab},
    {DType::q2_0, 42, 0x31d7f881191c7abc},    {DType::f8_e4m3, 43, 0xb30b82e28cf798cb},
});

// Enough blocks to meet every point of the largest lattice. Each fourth has only bytes that make extremes:
// zeros of either sign, subnormal numbers, infinities and NaN.
inline std::vector<std::byte> seeded_blocks(DType dtype) {
  constexpr std::array<uint8_t, 8> kExtremes{0x00, 0x00, 0x80, 0x80, 0x01, 0x7c, 0x7f, 0xff};
  const size_t block = info(dtype).block_bytes;
  std::vector<std::byte> bytes(std::max<size_t>(1280 * block, 8192));
  std::mt19937 random(0);
  for (size_t i = 0; i < bytes.size(); ++i)
    bytes[i] = static_cast<std::byte>(i / block % 4 == 3 ? kExtremes[random() % 8] : random() % 256);
  return bytes;
}

inline size_t values_in(DType dtype, std::span<const std::byte> blocks) {
  return blocks.size() / info(dtype).block_bytes * info(dtype).block_elements;
}

inline std::vector<double> decoded(DType dtype, std::span<const std::byte> blocks) {
  std::vector<double> values(values_in(dtype, blocks));
  decode(dtype, blocks, values);
  return values;
}

// The two zeros differ, and every NaN is the same: compilers and processors disagree on a NaN's sign.
inline uint64_t bits_of(double value) {
  return std::isnan(value) ? ~uint64_t{0} : std::bit_cast<uint64_t>(value);
}

inline uint64_t hash_of(std::span<const double> values) {
  uint64_t hash = 0;
  for (const double value : values) hash = std::rotl((hash ^ bits_of(value)) * 0x9e37'79b9'7f4a'7c15, 31);
  return hash;
}

}  // namespace firstdiff::test
