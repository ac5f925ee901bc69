#include "harness/compare/weight_bound.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "core/interrupt.h"
#include "harness/report/measure.h"

namespace firstdiff {
namespace {

constexpr int64_t kTileElements = 1 << 15;

constexpr double kF32Roundoff = 0x1p-24, kF16Smallest = 0x1p-24;

struct Grid {
  double steps;  // between zero and the largest magnitude of a block, at least
  double codes;  // the largest multiple of the block's f16 scale
};

Grid grid_of(DType type) {
  // clang-format off
  switch (type) {
    case DType::q4_0: return {8, 8};
    case DType::q4_1: return {7.5, 15};
    case DType::q5_0: return {16, 16};
    case DType::q5_1: return {15.5, 31};
    case DType::q8_0: return {127, 127};
    case DType::q4_k: return {7.5, 15 * 63};
    case DType::q5_k: return {15.5, 31 * 63};
    case DType::q6_k: return {32, 32 * 128};
    case DType::f32: case DType::f16: case DType::bf16: case DType::f64: break;
  }
  // clang-format on
  return {INFINITY, 0};
}

double unit_roundoff(DType type) {
  return type == DType::bf16 ? 0x1p-8 : type == DType::f16 ? 0x1p-11 : type == DType::f32 ? kF32Roundoff : 0;
}

// A small weight has been decoded, so its type is taken to be the narrowest that holds all of it.
DType narrowest_type(Parameters values, double offset) {
  for (double& value : values) value -= offset;
  for (const DType type : {DType::bf16, DType::f16}) {
    Parameters rounded = values;
    round_to(type, rounded);
    if (rounded == values) return type;
  }
  return DType::f32;
}

bool is_in_blocks(const Weight& weight) { return weight.stored && is_quantised(*weight.stored); }

}  // namespace

bool is_norm_weight(const Weight& weight) { return weight.name.ends_with("norm.weight"); }

StorageError::StorageError(const Weight& weight) : weight_(weight) {
  const DType type = weight.stored ? *weight.stored : narrowest_type(weight.small, 0);
  relative_ = unit_roundoff(type);
  // A converter may flush the subnormals of f32.
  absolute_ = type == DType::f16 ? kF16Smallest / 2 : std::numeric_limits<float>::min();
  if (is_in_blocks(weight)) {
    // Rounding to the nearest level costs 0.29 steps in RMS. Below 8 bits, a quantiser also searches for the
    // scale that suits a block's important elements, and may give up another element altogether.
    const double levels = grid_of(type).steps;
    for_tensor = 0.6;
    for_row = type == DType::q8_0 ? for_tensor : levels / 4;
    for_element = type == DType::q8_0 ? 1 : 1.25 * levels;
    bias = 0.3 / levels;
  }
  if (weight.stored) return;
  // A converter computes these in f32 at least: 1 + w, -exp(A_log), and the frequencies' powers and blends.
  if (weight.name.ends_with("rope.frequencies")) {
    relative_ = 128 * kF32Roundoff;
  } else if (weight.name.ends_with("a_log")) {
    absolute_ += std::max(relative_, 4 * kF32Roundoff);
  } else if (is_norm_weight(weight)) {
    around_one_ = unit_roundoff(narrowest_type(weight.small, 1));
  }
}

double StorageError::underflow() const {
  return absolute_ + (weight_.stored ? kF16Smallest * grid_of(*weight_.stored).codes : 0);
}

void StorageError::steps(std::span<const double> row, std::span<const double> twin,
                         std::span<double> out) const {
  if (!is_in_blocks(weight_)) {
    for (size_t i = 0; i < row.size(); ++i)
      out[i] = relative_ * std::abs(row[i]) + around_one_ * std::abs(row[i] - 1) + absolute_;
    return;
  }
  // Blocks run along the row as it is stored.
  const int shift = std::countr_zero(static_cast<unsigned>(info(*weight_.stored).block_elements));
  const std::vector<int>& order = weight_.column_order;
  const auto block = [&](size_t i) { return (order.empty() ? i : static_cast<size_t>(order[i])) >> shift; };
  std::vector<double> sizes(((row.size() - 1) >> shift) + 1);
  for (size_t i = 0; i < row.size(); ++i)
    sizes[block(i)] = std::max(sizes[block(i)], std::max(std::abs(row[i]), std::abs(twin[i])));
  for (double& size : sizes) size = size / grid_of(*weight_.stored).steps + underflow();
  for (size_t i = 0; i < row.size(); ++i) out[i] = sizes[block(i)];
}

WeightGap weight_gap(const Weight& actual, const WeightRows& expected, const Weight& source, int64_t rows) {
  const StorageError of_a(source), of_b(actual);
  const int64_t width = columns_of(actual), tile = std::max<int64_t>(1, kTileElements / width);
  const auto elements = static_cast<double>(rows * width);
  std::vector<double> a_steps(width), b_steps(width);
  WeightGap gap;
  ErrorSums sums;
  double in_tensor = 0;
  for (int64_t first = 0; first < rows; first += tile) {
    poll_interrupt();
    const int64_t count = std::min(tile, rows - first);
    const std::vector<double> got = actual.values(first, count), wanted = expected(first, count);
    const ErrorSums part = ErrorSums::of(got, wanted);
    if (!std::isfinite(part.max_abs)) return {NAN, part.max_abs, NAN};
    sums += part;
    for (int64_t at = 0; at < count * width && part.max_abs > 0; at += width) {
      const auto a = std::span(wanted).subspan(at, width), b = std::span(got).subspan(at, width);
      of_a.steps(a, b, a_steps);
      of_b.steps(b, a, b_steps);
      double in_row = 0;
      for (int64_t i = 0; i < width; ++i) {
        const auto share = [&](double StorageError::*allowed) {
          return std::abs(b[i] - a[i]) / (of_a.*allowed * a_steps[i] + of_b.*allowed * b_steps[i]);
        };
        gap.score = std::max(gap.score, share(&StorageError::for_element));
        in_row += std::pow(share(&StorageError::for_row), 2);
        in_tensor += std::pow(share(&StorageError::for_tensor), 2);
      }
      gap.score = std::max(gap.score, std::sqrt(in_row / static_cast<double>(width)));
    }
  }
  gap.score = std::max(gap.score, std::sqrt(in_tensor / elements));
  gap.max_abs = sums.max_abs;
  gap.relative_l2 = sums.relative_l2();
  if (sums.expected == 0) return gap;

  // A wrong factor can hide in a quantiser's steps, but not in the whole tensor. |b - a|² = |a|² + |b|² - 2
  // a·b
  gap.factor = (sums.expected + sums.actual - sums.error) / (2 * sums.expected);
  if (const double bias = of_a.bias + of_b.bias; bias > 0) {
    const double noise = std::max(0.0, sums.error / sums.expected - (gap.factor - 1) * (gap.factor - 1));
    const double lost = (of_a.underflow() + of_b.underflow()) / std::sqrt(sums.expected / elements);
    const double allowed = bias + 2 * noise + 6 * std::sqrt(noise / elements) + lost;
    gap.score = std::max(gap.score, std::abs(gap.factor - 1) / allowed);
  }
  return gap;
}

WeightGap weight_gap(const Weight& actual, const Weight& expected) {
  return weight_gap(actual, std::bind_front(&Weight::values, &expected), expected, actual.rows());
}

}  // namespace firstdiff
