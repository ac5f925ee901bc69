#include "harness/compare/weight_bound.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/interrupt.h"
#include "harness/report/measure.h"

namespace firstdiff {
namespace {

constexpr int64_t kTileElements = 1 << 15;

// Rounding to the nearest level costs half a step at most, and 0.29 in RMS. But a quantiser also clips, and
// searches for a scale that suits the important elements at the cost of the others.
constexpr double kStepsForElement = 3, kStepsForRow = 0.6;
// The most that such a search may stretch or shrink a whole tensor, beside what its noise explains.
constexpr double kQuantiserBias = 0.02;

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
  if (type == DType::f16) absolute_ = kF16Smallest / 2;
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

void StorageError::add(std::span<const double> values, std::span<double> bound) const {
  if (!is_in_blocks(weight_)) {
    for (size_t i = 0; i < values.size(); ++i)
      bound[i] += relative_ * std::abs(values[i]) + around_one_ * std::abs(values[i] - 1) + absolute_;
    return;
  }
  // Blocks run along the row as it is stored.
  const int shift = std::countr_zero(static_cast<unsigned>(info(*weight_.stored).block_elements));
  const std::vector<int>& order = weight_.column_order;
  const auto block = [&](size_t i) { return (order.empty() ? i : static_cast<size_t>(order[i])) >> shift; };
  std::vector<double> most(((values.size() - 1) >> shift) + 1);
  for (size_t i = 0; i < values.size(); ++i) most[block(i)] = std::max(most[block(i)], std::abs(values[i]));
  for (double& each : most) each = kStepsForElement * (each / grid_of(*weight_.stored).steps + underflow());
  for (size_t i = 0; i < values.size(); ++i) bound[i] += most[block(i)];
}

WeightGap weight_gap(const Weight& actual, const WeightRows& expected, const Weight& source, int64_t rows) {
  const StorageError of_actual(actual), of_source(source);
  const bool quantised = is_in_blocks(actual) || is_in_blocks(source);
  const int64_t width = columns_of(actual), tile = std::max<int64_t>(1, kTileElements / width);
  std::vector<double> bound(width);
  WeightGap gap;
  ErrorSums sums;
  for (int64_t first = 0; first < rows && !std::isnan(gap.score); first += tile) {
    poll_interrupt();
    const int64_t count = std::min(tile, rows - first);
    const std::vector<double> got = actual.values(first, count), wanted = expected(first, count);
    const ErrorSums part = ErrorSums::of(got, wanted);
    sums += part;
    if (!std::isfinite(part.max_abs)) gap.score = NAN;
    for (int64_t at = 0; at < count * width && part.max_abs > 0 && !std::isnan(gap.score); at += width) {
      const auto b = std::span(got).subspan(at, width), a = std::span(wanted).subspan(at, width);
      std::ranges::fill(bound, std::numeric_limits<float>::min());  // a converter may flush subnormals
      of_actual.add(b, bound);
      of_source.add(a, bound);
      double largest = 0, squares = 0;
      for (int64_t i = 0; i < width; ++i) {
        const double share = std::abs(b[i] - a[i]) / bound[i];
        largest = std::max(largest, share);
        squares += share * share;
      }
      const double rms = quantised ? std::sqrt(squares / static_cast<double>(width)) : 0;
      gap.score = std::max({gap.score, largest, rms * kStepsForElement / kStepsForRow});
    }
  }
  gap.max_abs = sums.max_abs;
  gap.relative_l2 = sums.relative_l2();
  if (!(sums.expected > 0) || std::isnan(gap.score)) return gap;

  // A wrong factor can hide in a quantiser's steps, but not in the whole tensor. |b - a|² = |a|² + |b|² - 2
  // a·b
  gap.factor = (sums.expected + sums.actual - sums.error) / (2 * sums.expected);
  if (quantised) {
    const auto elements = static_cast<double>(rows * width);
    const double noise = std::max(0.0, sums.error / sums.expected - (gap.factor - 1) * (gap.factor - 1));
    const double lost = (of_actual.underflow() + of_source.underflow()) / std::sqrt(sums.expected / elements);
    const double allowed = kQuantiserBias + 2 * noise + 6 * std::sqrt(noise / elements) + lost;
    gap.score = std::max(gap.score, std::abs(gap.factor - 1) / allowed);
  }
  return gap;
}

WeightGap weight_gap(const Weight& actual, const Weight& expected) {
  return weight_gap(actual, std::bind_front(&Weight::values, &expected), expected, actual.rows());
}

}  // namespace firstdiff
