// Element types of checkpoints and traces, and their conversion to float64.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace firstdiff {

// The first four have the values of `fd_dtype` in the C ABI. The others are quantised: GGUF's blocks, and
// 8-bit floats. Fingerprints hash these numbers, so a new type goes last.
// clang-format off
enum class DType {
  f32, f16, bf16, f64,
  q4_0, q4_1, q5_0, q5_1, q8_0, q4_k, q5_k, q6_k, q2_k, q3_k, q1_0, q2_0,
  iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, iq4_nl, iq4_xs, tq1_0, tq2_0, mxfp4, nvfp4,
  f8_e4m3, f8_e5m2,
};
// clang-format on
constexpr int kDTypeCount = static_cast<int>(DType::f8_e5m2) + 1;

struct DTypeInfo {
  std::string_view name;  // as the enumerator is spelt
  int block_elements;     // 1 for floating-point types
  int block_bytes;
};

const DTypeInfo& info(DType dtype);
inline bool is_quantised(DType dtype) { return dtype > DType::f64; }

// `elements` is a whole number of blocks.
int64_t byte_size(DType dtype, int64_t elements);

// A floating-point type by any usual spelling: bf16, BF16, bfloat16, torch.bfloat16, fp32, half, ...
std::optional<DType> parse_float_type(std::string_view text);

// Fills `out` from whole blocks, which need not be aligned. Quantised values are computed in float32.
void decode(DType dtype, std::span<const std::byte> bytes, std::span<double> out);

// Floating-point types only. Both round to nearest, ties to even, with subnormals and overflow to infinity.
void encode(DType dtype, std::span<const double> values, std::span<std::byte> out);
// This also takes the 8-bit floats, which stop at their largest value.
void round_to(DType dtype, std::span<double> values);

// Whether every value of `narrow` is also a value of `wide`.
bool holds(DType wide, DType narrow);

}  // namespace firstdiff
