#include "core/dtype.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string>
#include <utility>

namespace firstdiff {

const DTypeInfo& info(DType dtype) {
  static constexpr auto kTypes = std::to_array<DTypeInfo>({
      {"f32", 1, 4},        {"f16", 1, 2},        {"bf16", 1, 2},       {"f64", 1, 8},
      {"q4_0", 32, 18},     {"q4_1", 32, 20},     {"q5_0", 32, 22},     {"q5_1", 32, 24},
      {"q8_0", 32, 34},     {"q4_k", 256, 144},   {"q5_k", 256, 176},   {"q6_k", 256, 210},
      {"q2_k", 256, 84},    {"q3_k", 256, 110},   {"q1_0", 128, 18},    {"q2_0", 64, 18},
      {"iq1_s", 256, 50},   {"iq1_m", 256, 56},   {"iq2_xxs", 256, 66}, {"iq2_xs", 256, 74},
      {"iq2_s", 256, 82},   {"iq3_xxs", 256, 98}, {"iq3_s", 256, 110},  {"iq4_nl", 32, 18},
      {"iq4_xs", 256, 136}, {"tq1_0", 256, 54},   {"tq2_0", 256, 66},   {"mxfp4", 32, 17},
      {"nvfp4", 64, 36},    {"f8_e4m3", 1, 1},    {"f8_e5m2", 1, 1},
  });
  static_assert(kTypes.size() == kDTypeCount);
  return kTypes.at(static_cast<size_t>(dtype));
}

int64_t byte_size(DType dtype, int64_t elements) {
  const DTypeInfo& type = info(dtype);
  return elements / type.block_elements * type.block_bytes;
}

std::optional<DType> parse_float_type(std::string_view text) {
  constexpr std::pair<std::string_view, DType> kSpellings[] = {
      {"f32", DType::f32},       {"fp32", DType::f32},  {"float32", DType::f32}, {"float", DType::f32},
      {"single", DType::f32},    {"f16", DType::f16},   {"fp16", DType::f16},    {"float16", DType::f16},
      {"half", DType::f16},      {"f64", DType::f64},   {"fp64", DType::f64},    {"float64", DType::f64},
      {"bfloat16", DType::bf16}, {"bf16", DType::bf16}, {"double", DType::f64}};
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  std::string_view name = lower;
  for (const std::string_view library : {"torch.", "numpy.", "np.", "jnp.", "mx."}) {
    if (name.starts_with(library)) name.remove_prefix(library.size());
  }
  for (const auto& [spelling, dtype] : kSpellings) {
    if (name == spelling) return dtype;
  }
  return std::nullopt;
}

bool holds(DType wide, DType narrow) {
  // Quantised values are computed in float32, so it holds every type but f64.
  return wide == narrow || wide == DType::f64 || (wide == DType::f32 && narrow != DType::f64);
}

}  // namespace firstdiff
