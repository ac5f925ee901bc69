#include "harness/compare/storage_error.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

namespace firstdiff {
namespace {

constexpr double kF32Roundoff = 0x1p-24, kF16Smallest = 0x1p-24, kE4m3Smallest = 0x1p-9;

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

// The type whose blocks these are, unless the scales are tensors of their own.
std::optional<DType> block_type_of(const Quantisation* quantisation) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (quantisation_of(static_cast<DType>(i)) == quantisation) return static_cast<DType>(i);
  }
  return {};
}

double top_level(const Quantisation& q) { return std::max(-q.levels.front(), q.levels.back()); }

// Between the two levels nearest to zero. A table's levels count as evenly spaced.
double finest_gap(const Quantisation& q) {
  if (q.kind == Quantisation::floats) return *std::ranges::upper_bound(q.levels, 0.0);
  return (q.levels.back() - q.levels.front()) / static_cast<double>(q.levels.size() - 1);
}

// The widest gap of a small floating-point type, over the level below it: 1/2 for FP4, and 1/8 for e4m3.
double relative_gap(const Quantisation& q) {
  double widest = 0;
  for (size_t i = q.levels.size() - 1; q.levels[i] - q.levels[i - 1] > finest_gap(q); --i)
    widest = std::max(widest, q.levels[i] / q.levels[i - 1] - 1);
  return widest;
}

class TransposedQuantised : public Codec {
 public:
  TransposedQuantised(TensorView view, Quantisation stored)
      : view_(std::move(view)),
        quantisation_{std::move(stored.name), stored.kind, std::move(stored.levels)} {}

  void decode(int64_t line, int64_t first, std::span<double> out) const override {
    view_.decode(line, first, out);
  }
  const Quantisation* quantisation() const override { return &quantisation_; }

 private:
  TensorView view_;
  Quantisation quantisation_;
};

}  // namespace

bool is_norm_weight(const Weight& weight) { return weight.name.ends_with("norm.weight"); }

void mark_transposed_quantised(Inventory& inventory) {
  std::map<std::string_view, const Quantisation*> stored;
  for (const NamedTensor& tensor : inventory.tensors) stored[tensor.name] = tensor.view.quantisation();
  for (Weight& weight : inventory.weights) {
    const Quantisation* quantisation = stored[weight.stored_name];
    if (!weight.stored || weight.matrix.quantisation() || !quantisation) continue;
    weight.matrix = {DType::f64,
                     weight.matrix.shape,
                     {},
                     std::make_shared<TransposedQuantised>(weight.matrix, *quantisation)};
  }
}

StorageError::StorageError(const Weight& weight) : weight_(weight) {
  if (weight.stored)
    quantisation_ = weight.matrix.codec ? weight.matrix.quantisation() : quantisation_of(*weight.stored);
  quantisation_ ? describe_quantised() : describe_floats();
}

void StorageError::describe_floats() {
  type_ = weight_.stored ? *weight_.stored : narrowest_type(weight_.small, 0);
  intervals_ = INFINITY;
  relative_ = unit_roundoff(type_);
  // A converter may flush the subnormals of f32.
  absolute_ = type_ == DType::f16 ? kF16Smallest / 2 : std::numeric_limits<float>::min();
  // A converter folds each of a weight's multipliers in by a product in f32, of a factor in f32.
  if (!weight_.scale.empty()) relative_ += 4 * kF32Roundoff;
  if (weight_.stored) return;
  // A converter computes these in f32 at least: 1 + w, -exp(A_log), and the frequencies' powers and blends.
  if (weight_.name.ends_with("rope.frequencies")) {
    relative_ = 128 * kF32Roundoff;
  } else if (weight_.name.ends_with("a_log")) {
    absolute_ += std::max(relative_, 4 * kF32Roundoff);
  } else if (is_norm_weight(weight_)) {
    around_one_ = unit_roundoff(narrowest_type(weight_.small, 1));
  }
}

void StorageError::describe_quantised() {
  const Quantisation& q = *quantisation_;
  const std::optional<DType> blocks = block_type_of(quantisation_);
  const DTypeInfo& block = info(blocks.value_or(DType::f32));
  const bool is_floats = q.kind == Quantisation::floats;
  intervals_ = static_cast<double>(q.levels.size() - 1);
  // Most combinations of a lattice's levels do not exist, so it is the number of bits that sets its loss.
  if (blocks && q.kind == Quantisation::lattice)
    intervals_ = std::exp2(8.0 * block.block_bytes / block.block_elements);
  freedom_ = !blocks ? feedback : q.kind == Quantisation::lattice ? lattice : intervals_ < 128 ? scale : none;
  superblock_ = !is_floats && block.block_elements > std::max(q.group, 1) ? block.block_elements : 0;
  relative_ = is_floats ? relative_gap(q) : 0;
  of_largest_ = is_floats ? finest_gap(q) / top_level(q) : 2 / intervals_;
  // An f16 scale has subnormals, and a superblock multiplies it by up to 128.
  absolute_ = is_floats ? std::numeric_limits<float>::min()
                        : kF16Smallest * top_level(q) * (superblock_ > 0 ? 64 : 1);

  const int64_t width = columns_of(weight_);
  stored_.resize(width);
  groups_.resize(width);
  for (int64_t i = 0; i < width; ++i) {
    const int at = stored_[i] = weight_.column_order.empty() ? static_cast<int>(i) : weight_.column_order[i];
    groups_[i] = !q.groups.empty() ? q.groups[at] : q.group > 0 ? at / q.group : 0;
    group_count_ = std::max(group_count_, groups_[i] + 1);
  }
  if (dynamic_cast<const TransposedQuantised*>(weight_.matrix.codec.get())) {
    // A group has one weight from each of many rows, so any of those rows may have set its scale.
    for (const double value : weight_.values(0, std::min<int64_t>(weight_.rows(), 128)))
      absolute_ = std::max(absolute_, of_largest_ * std::abs(value));
    return;
  }
  can_take_apart_ = weight_.small.empty();
  if (can_take_apart_) sample_scales();
}

// Two kinds of scale do not follow from their own row, so they are read from a few rows of the file.
void StorageError::sample_scales() {
  const Quantisation& q = *quantisation_;
  const bool is_shared = q.group_rows != 1, is_e4m3 = q.kind == Quantisation::floats && q.group == 16;
  if (!is_shared && !is_e4m3) return;
  double largest = 0;
  bool is_bare = true;  // no second scale for the whole tensor moves NVFP4's into the range of e4m3
  std::vector<QuantisedValue> row(stored_.size());
  for (int64_t r = 0; r < weight_.rows(); r += weight_.rows() / 8 + 1) {
    take_apart(r, row);
    for (const QuantisedValue& value : row) {
      largest = std::max(largest, std::abs(value.scale));
      is_bare = is_bare && std::fmod(value.scale, kE4m3Smallest) == 0;
    }
  }
  // NVFP4 erases a group whose scale is below half of e4m3's least. With a second scale that is 2⁻¹⁹ of the
  // largest, which the sample may have missed by far.
  const double least_scale = is_bare ? kE4m3Smallest / 2 : 0x1p-12 * largest;
  absolute_ = std::max(absolute_, is_shared ? largest * finest_gap(q) : least_scale * top_level(q));
}

std::string StorageError::format() const {
  return quantisation_ ? quantisation_->name : std::string(info(type_).name);
}

std::vector<double> StorageError::largest_by_group(std::span<const double> sizes) const {
  std::vector<double> largest(group_count_);
  for (size_t i = 0; i < sizes.size(); ++i)
    largest[groups_[i]] = std::max(largest[groups_[i]], std::abs(sizes[i]));
  return largest;
}

// The scales and offsets within a superblock have as few as four bits, so a small group beside a large one
// has coarse steps.
std::vector<double> StorageError::least_steps_of(const std::vector<double>& largest) const {
  std::vector<double> least(largest.size(), absolute_);
  if (superblock_ == 0) return least;
  const size_t count = superblock_ / quantisation_->group;
  const double share = intervals_ < 7 ? 1.0 / 16 : 1 / std::max(32.0, intervals_);
  for (size_t first = 0; first + count <= least.size(); first += count) {
    const double most = std::ranges::max(std::span(largest).subspan(first, count));
    for (double& step : std::span(least).subspan(first, count)) step += share * most;
  }
  return least;
}

std::vector<double> StorageError::least_steps(std::span<const double> sizes) const {
  return least_steps_of(largest_by_group(sizes));
}

void StorageError::steps(std::span<const double> row, std::span<const double> sizes,
                         std::span<double> out) const {
  if (!quantisation_) {
    for (size_t i = 0; i < row.size(); ++i)
      out[i] = relative_ * std::abs(row[i]) + around_one_ * std::abs(row[i] - 1) + absolute_;
    return;
  }
  const std::vector<double> largest = largest_by_group(sizes);
  std::vector<double> steps = least_steps_of(largest);
  for (size_t g = 0; g < steps.size(); ++g)
    steps[g] = std::max(steps[g], of_largest_ * largest[g] + absolute_);
  for (size_t i = 0; i < out.size(); ++i)
    out[i] = std::max(steps[groups_[i]], relative_ * std::abs(sizes[i]));
}

void StorageError::take_apart(int64_t row, std::span<QuantisedValue> out) const {
  const int64_t at = weight_.row_order.empty() ? row : weight_.row_order[row];
  weight_.matrix.take_apart(at, 0, out);
  if (!weight_.column_order.empty()) {
    const std::vector<QuantisedValue> stored(out.begin(), out.end());
    for (size_t i = 0; i < out.size(); ++i) out[i] = stored[stored_[i]];
  }
  if (weight_.scale.empty()) return;
  const double factor = weight_.scale[at % weight_.scale.size()];
  for (QuantisedValue& value : out) value = {value.level, factor * value.scale, factor * value.offset};
}

}  // namespace firstdiff
