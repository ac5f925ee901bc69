#include "harness/compare/weight_bound.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/interrupt.h"
#include "harness/result/measure.h"

namespace firstdiff {
namespace {

constexpr int64_t kTileElements = 1 << 15, kSurveyedRows = 1024;

constexpr double kF32Roundoff = 0x1p-24, kF16Smallest = 0x1p-24;

// Every quantised type has a scale for each 32 elements of a row, or for each 16. We call those 32 a block,
// and the blocks of the same columns a stripe. The K types code the scales of 8 blocks with a common factor.
constexpr int64_t kBlockWidth = 32;

struct Grid {
  double steps;  // between zero and the largest magnitude of a block, at least
  double codes;  // the largest multiple of the f16 scale
  // A type that fits an offset as well as a scale can match one important column exactly, and leave the rest
  // of the block anywhere. This is how many times the usual error it may then make. With importances up to
  // 10⁸ apart, llama.cpp reached 12 for Q4_1 and Q5_1, and 1.7 for the K types.
  double sacrifice = 1;
};

Grid grid_of(const Weight& weight) {
  // clang-format off
  switch (weight.stored.value_or(DType::f32)) {
    case DType::q4_0: return {8, 8};
    case DType::q4_1: return {7.5, 15, 32};
    case DType::q5_0: return {16, 16};
    case DType::q5_1: return {15.5, 31, 32};
    case DType::q8_0: return {127, 127};
    case DType::q4_k: return {7.5, 15 * 63, 2.5};
    case DType::q5_k: return {15.5, 31 * 63, 2.5};
    case DType::q6_k: return {32, 32 * 128};
    default: break;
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

// Below 8 bits, a quantiser searches for the scale that suits a block's important elements.
bool is_searched(const Weight& weight) { return is_in_blocks(weight) && weight.stored != DType::q8_0; }

// Blocks run along the row as it is stored.
int64_t block_of(const Weight& weight, int64_t column) {
  return (weight.column_order.empty() ? column : weight.column_order[column]) / kBlockWidth;
}

// The mean squares of some elements' errors and of their sizes, both in steps.
struct Part {
  double error = 0, size = 0, count = 0;

  void add(double one_error, double one_size) {
    error += one_error * one_error;
    size += one_size * one_size;
    ++count;
  }

  // The errors may reach `steps` in RMS, or `share` of the sizes, whichever is more.
  double score(double steps, double share) const {
    return count > 0 ? std::sqrt(error / std::max(steps * steps * count, share * share * size)) : 0;
  }
};

// Scores two forms of a weight, row by row. Without a quantiser's search, each element has a bound. With one,
// an element may be far off, so each block, row and column has a bound instead. All of those are less than
// the part's own size, so a part that is zeroed, negated or replaced cannot pass, except for a block that
// the quantiser may have sacrificed.
class Scorer {
 public:
  Scorer(const Weight& a, const Weight& b)
      : a_(a),
        b_(b),
        coarser_(grid_of(a).steps < grid_of(b).steps ? a : b),
        of_a_(a),
        of_b_(b),
        width_(columns_of(b)),
        sizes_(width_),
        steps_(width_),
        b_steps_(width_),
        close_(width_),
        columns_(width_),
        favoured_((width_ + kBlockWidth - 1) / kBlockWidth) {}

  bool searched() const { return is_searched(coarser_); }
  double underflow() const { return of_a_.underflow() + of_b_.underflow(); }

  // Counts, for each column, the rows in which it is much closer than rounding needs it to be.
  void survey(std::span<const double> a, std::span<const double> b) {
    find_steps(a, b);
    for (int64_t i = 0; i < width_; ++i) close_[i] += std::abs(b[i] - a[i]) < steps_[i] / 16 ? 1 : 0;
  }

  // An importance matrix weights the same columns in every row. So a stripe in which one column is close
  // more often than chance explains was quantised in that column's favour. Damage leaves no such mark.
  void find_favoured(double surveyed_rows) {
    std::vector<double> best(favoured_.size()), mean(favoured_.size());
    for (int64_t i = 0; i < width_; ++i) {
      const int64_t stripe = block_of(coarser_, i);
      best[stripe] = std::max(best[stripe], close_[i] / surveyed_rows);
      mean[stripe] += close_[i] / surveyed_rows / kBlockWidth;
    }
    const double chance = std::max(0.1, 1.8 / std::sqrt(surveyed_rows));  // 4.5 σ of a rate of one in five
    for (size_t s = 0; s < favoured_.size(); ++s) favoured_[s] = best[s] > mean[s] + chance;
  }

  void add(int64_t row, std::span<const double> a, std::span<const double> b) {
    find_steps(a, b);
    if (!searched()) {
      for (int64_t i = 0; i < width_; ++i)
        note(std::abs(b[i] - a[i]) / steps_[i], "row {}, column {}", row, i);
    }
    if (!is_in_blocks(coarser_)) return;

    std::vector<Part> blocks(favoured_.size());
    std::vector<double> left(favoured_.size());  // the sum of the coarser form's squares, in steps
    Part whole_row;
    for (int64_t i = 0; i < width_; ++i) {
      const double error = std::abs(b[i] - a[i]) / steps_[i], size = sizes_[i] / steps_[i];
      blocks[block_of(coarser_, i)].add(error, size);
      const double kept = (&coarser_ == &a_ ? a[i] : b[i]) / steps_[i];
      left[block_of(coarser_, i)] += kept * kept;
      // Beyond its block an element counts as lost at most, so that a sacrificed block does not swamp the
      // rest.
      const double lost = std::min(error, std::max(size, 1.0));
      for (Part* part : {&whole_row, &columns_[i], &tensor_}) part->add(lost, size);
    }
    for (size_t s = 0; s < blocks.size(); ++s) {
      const bool erased = left[s] < 1e-6 * blocks[s].size;  // a sacrifice leaves more than a thousandth
      const double sacrifice = favoured_[s] && !erased ? grid_of(coarser_).sacrifice : 1;
      note(blocks[s].score(kRounding, share(0.7 * sacrifice)), "row {}, block {}", row, s);
    }
    note(whole_row.score(kRounding, share(0.3 + 0.45 / std::sqrt(blocks.size()))), "row {}", row);
  }

  WeightGap finish(int64_t rows) {
    for (int64_t i = 0; i < width_; ++i)
      note(columns_[i].score(kRounding, share(0.5 + 0.5 / std::sqrt(rows))), "column {}", i);
    const auto favoured = static_cast<double>(std::ranges::count(favoured_, true));
    note(tensor_.score(kRounding * (1 + favoured / static_cast<double>(favoured_.size())), 0), "");
    return gap_;
  }

 private:
  // In steps. Rounding to the nearest level costs 0.29 in RMS, and 0.5 at worst.
  static constexpr double kRounding = 0.6;

  // Of a part's own size. A scale that is fitted to one element can be off by half, and does that to all of
  // its block. Over the many blocks of a row or a column, such errors average out.
  double share(double if_searched) const { return searched() ? if_searched : 0; }

  void find_steps(std::span<const double> a, std::span<const double> b) {
    // A wrong block must not set its own allowance. So the sizes are those of the finer form, and between
    // equals those of the form whose block is the smaller.
    const double a_levels = grid_of(a_).steps, b_levels = grid_of(b_).steps;
    const bool equals = a_levels == b_levels && is_in_blocks(a_);
    std::vector<double> a_excess(equals ? favoured_.size() : 0);  // by block, of the sum of squares
    for (int64_t i = 0; i < width_ && equals; ++i)
      a_excess[block_of(coarser_, i)] += a[i] * a[i] - b[i] * b[i];
    for (int64_t i = 0; i < width_; ++i)
      sizes_[i] =
          std::abs((equals ? a_excess[block_of(coarser_, i)] <= 0 : a_levels >= b_levels) ? a[i] : b[i]);
    of_a_.steps(a, sizes_, steps_);
    of_b_.steps(b, sizes_, b_steps_);
    for (int64_t i = 0; i < width_; ++i) steps_[i] += b_steps_[i];
  }

  template <class... Indices>
  void note(double score, const char* part, Indices... indices) {
    if (score > gap_.score)
      gap_ = {.score = score, .worst_part = fmt::format(fmt::runtime(part), indices...)};
  }

  const Weight &a_, &b_, &coarser_;
  const StorageError of_a_, of_b_;
  const int64_t width_;
  std::vector<double> sizes_, steps_, b_steps_;  // of the current row
  std::vector<double> close_;
  std::vector<Part> columns_;
  std::vector<bool> favoured_;  // by stripe
  Part tensor_;
  WeightGap gap_;
};

// By what share a quantiser may stretch or shrink the whole tensor.
double bias_allowed(const Weight& weight) { return 0.3 / grid_of(weight).steps; }

}  // namespace

bool is_norm_weight(const Weight& weight) { return weight.name.ends_with("norm.weight"); }

StorageError::StorageError(const Weight& weight) : weight_(weight) {
  const DType type = weight.stored ? *weight.stored : narrowest_type(weight.small, 0);
  relative_ = unit_roundoff(type);
  // A converter may flush the subnormals of f32.
  absolute_ = type == DType::f16 ? kF16Smallest / 2 : std::numeric_limits<float>::min();
  // A converter folds each of a weight's multipliers in by a product in f32, of a factor in f32.
  if (!weight.scale.empty()) relative_ += 4 * kF32Roundoff;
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

double StorageError::underflow() const { return absolute_ + kF16Smallest * grid_of(weight_).codes; }

void StorageError::steps(std::span<const double> row, std::span<const double> sizes,
                         std::span<double> out) const {
  if (!is_in_blocks(weight_)) {
    for (size_t i = 0; i < row.size(); ++i)
      out[i] = relative_ * std::abs(row[i]) + around_one_ * std::abs(row[i] - 1) + absolute_;
    return;
  }
  const int64_t width = std::ssize(row),
                group = info(weight_.stored.value_or(DType::f32)).block_elements / kBlockWidth;
  std::vector<double> largest(width / kBlockWidth), steps(largest.size());
  for (int64_t i = 0; i < width; ++i) {
    double& most = largest[block_of(weight_, i)];
    most = std::max(most, std::abs(sizes[i]));
  }
  // A K type's scales and offsets are themselves rounded, so a small block beside a large one has coarse
  // steps.
  const double levels = grid_of(weight_).steps, finest = group > 1 ? 1 / std::max(32.0, 2 * levels) : 0;
  for (int64_t s = 0; s < std::ssize(steps); ++s) {
    const double of_group = std::ranges::max(std::span(largest).subspan(s / group * group, group));
    steps[s] = std::max(largest[s] / levels, finest * of_group) + underflow();
  }
  for (int64_t i = 0; i < width; ++i) out[i] = steps[block_of(weight_, i)];
}

WeightGap weight_gap(const Weight& actual, const WeightRows& expected, const Weight& source, int64_t rows) {
  const int64_t width = columns_of(actual), tile = std::max<int64_t>(1, kTileElements / width);
  const auto elements = static_cast<double>(rows * width);
  Scorer scorer(source, actual);
  if (scorer.searched()) {
    const int64_t surveyed = std::min(rows, kSurveyedRows);
    for (int64_t row = 0; row < surveyed; ++row) scorer.survey(expected(row, 1), actual.values(row, 1));
    scorer.find_favoured(static_cast<double>(surveyed));
  }
  ErrorSums sums;
  for (int64_t first = 0; first < rows; first += tile) {
    poll_interrupt();
    const int64_t count = std::min(tile, rows - first);
    const std::vector<double> got = actual.values(first, count), wanted = expected(first, count);
    const ErrorSums part = ErrorSums::of(got, wanted);
    if (!std::isfinite(part.max_abs)) return {NAN, part.max_abs, NAN};
    sums += part;
    // Rows that are equal still count in a quantised tensor's means.
    for (int64_t r = 0; r < count && (part.max_abs > 0 || is_in_blocks(actual) || is_in_blocks(source)); ++r)
      scorer.add(first + r, std::span(wanted).subspan(r * width, width),
                 std::span(got).subspan(r * width, width));
  }
  WeightGap gap = scorer.finish(rows);
  gap.max_abs = sums.max_abs;
  gap.relative_l2 = sums.relative_l2();
  if (sums.expected == 0) return gap;

  // A wrong factor can hide in a quantiser's steps, but not in the whole tensor. |b - a|² = |a|² + |b|² - 2
  // a·b
  gap.factor = (sums.expected + sums.actual - sums.error) / (2 * sums.expected);
  if (const double bias = bias_allowed(source) + bias_allowed(actual); bias > 0) {
    const double noise = std::max(0.0, sums.error / sums.expected - (gap.factor - 1) * (gap.factor - 1));
    const double lost = scorer.underflow() / std::sqrt(sums.expected / elements);
    const double allowed = bias + 2 * noise + 6 * std::sqrt(noise / elements) + lost;
    if (const double score = std::abs(gap.factor - 1) / allowed; score > gap.score) {
      gap.score = score;
      gap.worst_part.clear();
    }
  }
  return gap;
}

WeightGap weight_gap(const Weight& actual, const Weight& expected) {
  return weight_gap(actual, std::bind_front(&Weight::values, &expected), expected, actual.rows());
}

}  // namespace firstdiff
