// Element types of checkpoints and traces, and their conversion to float64.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace firstdiff {

// The first four have the values of `fd_dtype` in the C ABI. The others are GGUF's quantised blocks.
enum class DType { f32, f16, bf16, f64, q4_0, q4_1, q5_0, q5_1, q8_0, q4_k, q5_k, q6_k };

struct DTypeInfo {
  std::string_view name;  // as the enumerator is spelt
  int block_elements;     // 1 for floating-point types
  int block_bytes;
};

const DTypeInfo& info(DType dtype);
inline bool is_quantised(DType dtype) { return info(dtype).block_elements > 1; }

// `elements` is a whole number of blocks.
int64_t byte_size(DType dtype, int64_t elements);

// A floating-point type by any usual spelling: bf16, BF16, bfloat16, torch.bfloat16, fp32, half, ...
std::optional<DType> parse_float_type(std::string_view text);

// Fills `out` from whole blocks, which need not be aligned. Quantised values are computed in float32.
void decode(DType dtype, std::span<const std::byte> bytes, std::span<double> out);

// Floating-point types only. Both round to nearest, ties to even, with subnormals and overflow to infinity.
void encode(DType dtype, std::span<const double> values, std::span<std::byte> out);
void round_to(DType dtype, std::span<double> values);

// Whether every value of `narrow` is also a value of `wide`.
bool holds(DType wide, DType narrow);

}  // namespace firstdiff
