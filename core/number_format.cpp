#include "core/number_format.h"

#include <charconv>
#include <stdexcept>
#include <string>

namespace firstdiff {

NumberFormat NumberFormat::of(DType type) {
  switch (type) {
    case DType::f64:
      return {f64};
    case DType::f32:
      return {f32};
    case DType::f16:
      return {f16};
    case DType::bf16:
      return {bf16};
    default:
      throw std::invalid_argument(std::string(info(type).name) + " is not a floating-point type");
  }
}

std::optional<NumberFormat> NumberFormat::parse(std::string_view text) {
  if (text == "tf32") return {{tf32}};
  if (text == "3xtf32") return {{tf32x3}};
  if (text == "q8_0") return {{int8, 32, q8_0}};
  if (text == "q8_1") return {{int8, 32, q8_1}};
  if (text == "q8_k" || text == "q8_K") return {{int8, 256, q8_k}};
  if (const auto type = parse_float_type(text)) return of(*type);
  const std::string_view name = text.substr(0, text.find(':'));
  if (name != "int8" && name != "fp8_e4m3" && name != "fp8_e5m2") return std::nullopt;
  NumberFormat format{name == "int8" ? int8 : name == "fp8_e4m3" ? e4m3 : e5m2, kWholeRow};
  if (text == "int8") format.block = 32;
  if (text == name || text.substr(name.size()) == ":row") return format;
  const char* end = text.data() + text.size();
  const auto [last, error] = std::from_chars(text.data() + name.size() + 1, end, format.block);
  return error == std::errc() && last == end && format.block > 0 ? std::optional(format) : std::nullopt;
}

Roundoff roundoff(NumberFormat format) {
  switch (format.element) {
    case NumberFormat::f64:
      return {0x1p-53, 0x1p-126};
    case NumberFormat::f32:
      return {0x1p-24, 0x1p-126};
    case NumberFormat::tf32x3:  // each input is split into two tf32 parts, and the small ones' product is
                                // left out
      return {0x1p-21, 0x1p-126};
    case NumberFormat::f16:
      return {0x1p-11, 0x1p-25};
    case NumberFormat::tf32:  // an f32 input may be cut down to 11 bits rather than rounded
      return {0x1p-10, 0x1p-126};
    case NumberFormat::bf16:
      return {0x1p-8, 0x1p-126};
    case NumberFormat::int8:
    case NumberFormat::e4m3:
    case NumberFormat::e5m2:
      break;
  }
  throw std::invalid_argument("a scaled number format has no roundoff of its own");
}

}  // namespace firstdiff
