// The numbers that an engine computes in. Unlike a DType, a format says nothing of how they lie in memory,
// and it may be one that is never stored, such as tf32.
#pragma once

#include <optional>
#include <string_view>

#include "core/dtype.h"

namespace firstdiff {

struct Roundoff {
  double u;  // the largest relative error of one rounding
  double t;  // the largest absolute error near zero: half of f16's least subnormal, else a flush to zero
};

struct NumberFormat {
  enum Element { f64, f32, tf32x3, f16, tf32, bf16, int8, e4m3, e5m2 };  // from fine to coarse
  static constexpr int kWholeRow = 1 << 30;

  Element element = f32;
  int block = 0;  // so many neighbours share a scale, which is set by the largest of them; 0 for no scaling
  // One of ggml's quantisers for int8, which can be replayed exactly; or none in particular.
  enum Rule { any, q8_0, q8_1, q8_k } rule = any;

  // Throws std::invalid_argument for a type that is not a floating-point one.
  static NumberFormat of(DType type);
  // A floating-point type, tf32, 3xtf32, q8_0, q8_1, q8_k, or int8, fp8_e4m3 or fp8_e5m2. The last three may
  // end in :<block> or :row.
  static std::optional<NumberFormat> parse(std::string_view text);

  // Tensor cores make these out of f32 values on the way into a product, from both of its factors.
  bool is_tensor_core_input() const { return element == tf32 || element == tf32x3; }
  bool operator==(const NumberFormat&) const = default;
};

// Throws std::invalid_argument for a scaled format, where a value's error depends on its neighbours.
Roundoff roundoff(NumberFormat format);
inline Roundoff roundoff(DType type) { return roundoff(NumberFormat::of(type)); }

}  // namespace firstdiff
