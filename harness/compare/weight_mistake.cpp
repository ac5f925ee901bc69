#include "harness/compare/weight_mistake.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/compare/weight_folds.h"
#include "harness/report/wording.h"
#include "harness/result/measure.h"
#include "reference/schema.h"

namespace firstdiff {
namespace {

using Permutation = std::vector<int>;  // empty for none, as in Weight
using Found = std::optional<Mistake>;

constexpr int64_t kSampleElements = 1 << 14;
constexpr int64_t kSignature = 48;           // the elements by which a row is recognised
constexpr int64_t kMostReordered = 1 << 16;  // rows; recognising them may take the square of this

int at(const Permutation& order, int i) { return order.empty() ? i : order[i]; }

// Element i comes from `first`'s element second[i].
Permutation composed(const Permutation& first, const Permutation& second) {
  if (second.empty()) return first;
  Permutation order(second.size());
  for (size_t i = 0; i < order.size(); ++i) order[i] = at(first, second[i]);
  return order;
}

Permutation inverse(const Permutation& order) {
  Permutation back(order.size());
  for (size_t i = 0; i < order.size(); ++i) back[order[i]] = static_cast<int>(i);
  return back;
}

Weight rearranged(Weight weight, const Permutation& rows, const Permutation& columns) {
  weight.row_order = composed(weight.row_order, rows);
  weight.column_order = composed(weight.column_order, columns);
  return weight;
}

int64_t sample_rows(const Weight& weight) {
  return std::clamp<int64_t>(kSampleElements / columns_of(weight), 1, weight.rows());
}

bool fits_as(const WrongPair& pair, double factor, double offset) {
  return weight_gap(pair.converted, pair.source, {.rows = {{factor}}, .offset = offset}).passes();
}

Found wrong_offset(const WrongPair& pair) {
  if (!is_norm_weight(pair.source)) return {};
  const bool needs_one = pair.source.offset != 0;
  const bool larger = fits_as(pair, 1, 1);
  if (!larger && !fits_as(pair, 1, -1)) return {};
  const char* slip = larger ? needs_one ? "1 was added twice" : "1 was added, though this norm has no offset"
                     : needs_one ? "1 was not added"
                                 : "1 was subtracted";
  return Mistake{"norm_offset",
                 fmt::format("every value is 1 {2} in {1} than in {0}; if {1} was converted from {0}, {3}",
                             pair.source_label, pair.converted_label, larger ? "larger" : "smaller", slip)};
}

// Whether `actual` begins with the columns of `source`, one after another.
bool begins_as_transpose(const Weight& actual, const Weight& source) {
  const int64_t rows = source.rows(), width = columns_of(source), sampled = sample_rows(actual);
  std::vector<double> flat(sampled * width);
  for (int64_t r = 0; r < rows; ++r) {
    const std::vector<double> row = source.values(r, 1);
    for (int64_t c = 0; c * rows + r < std::ssize(flat); ++c) flat[c * rows + r] = row[c];
  }
  Weight transposed = source;
  transposed.small = std::move(flat);
  transposed.scale = {};
  transposed.row_order = transposed.column_order = {};
  transposed.shape[0] = sampled;
  return weight_gap(actual, transposed, {}, sampled).passes();
}

// Before or after the format's own reordering, and in either file.
Found wrong_way_round(const WrongPair& pair) {
  if (pair.source.rows() == 1 || columns_of(pair.source) == 1) return {};
  const Permutation rows = inverse(pair.converted.row_order), columns = inverse(pair.converted.column_order);
  const bool transposed =
      begins_as_transpose(pair.converted, pair.source) || begins_as_transpose(pair.source, pair.converted) ||
      begins_as_transpose(rearranged(pair.converted, rows, columns), rearranged(pair.source, rows, columns));
  return transposed ? Found({"layout", "in one file it is transposed"}) : std::nullopt;
}

// The first elements of each row, or of each column, and how far off each may be.
struct Signatures {
  Signatures(const Weight& weight, bool of_columns)
      : count(of_columns ? columns_of(weight) : weight.rows()),
        length(std::min(kSignature, of_columns ? weight.rows() : columns_of(weight))),
        values(count * length),
        bounds(count * length) {
    const StorageError error(weight);
    for (int64_t r = 0; r < (of_columns ? length : count); ++r) {
      const std::vector<double> row = weight.values(r, 1);
      std::vector<double> bound(row.size());
      error.steps(row, row, bound);
      for (int64_t c = 0; c < (of_columns ? count : length); ++c) {
        const int64_t i = of_columns ? c * length + r : r * length + c;
        values[i] = row[c];
        bounds[i] = 2 * bound[c];
      }
    }
  }

  bool same(int64_t own, const Signatures& other, int64_t others) const {
    int64_t spare = length / 12;  // a quantiser may give up a few
    for (int64_t i = own * length, j = others * length; i < (own + 1) * length && spare >= 0; ++i, ++j)
      spare -= std::abs(values[i] - other.values[j]) <= bounds[i] + other.bounds[j] ? 0 : 1;
    return spare >= 0;
  }

  int64_t count, length;
  std::vector<double> values, bounds;
};

// For each row or column of the converted weight, which of the source's it is. Empty if one is none of them.
Permutation recognise(const WrongPair& pair, bool columns) {
  if ((columns ? columns_of(pair.source) : pair.source.rows()) > kMostReordered) return {};
  const Signatures wanted(pair.source, columns), got(pair.converted, columns);
  Permutation order;
  std::vector<bool> taken(got.count);
  for (int64_t i = 0, next = 0; i < got.count; ++i, next = order.back() + 1) {
    int64_t tries = 0;
    for (next %= got.count; taken[next] || !got.same(i, wanted, next); next = (next + 1) % got.count) {
      if (++tries == got.count) return {};
    }
    taken[next] = true;
    order.push_back(static_cast<int>(next));
  }
  return order;
}

// The size of a head along this axis of a weight, counted from the axis' end; 0 if it has no heads.
int64_t head_size(const WrongPair& pair, bool columns, int64_t length) {
  const Weight& w = pair.source;
  if (w.layer == kNoLayer || is_norm_weight(w) || columns != (w.stage == Stage::mixer_out)) return 0;
  const Schema schema = reference::schema_of(pair.source_weights.model);
  const TensorId last{w.layer, Stage::mixer_out};
  if (!schema.find(last) || w.stage == Stage::mixer_norm ||
      schema.order({w.layer, w.stage}) > schema.order(last))
    return 0;
  for (const Stage stage : {Stage::attn, Stage::scan}) {
    if (const StageInfo* heads = schema.find({w.layer, stage}))
      return length == heads->row[0] ? 1 : heads->head_width();
  }
  return 0;
}

Mistake describe_order(const WrongPair& pair, const Permutation& order, bool columns) {
  const auto length = std::ssize(order);
  const int64_t size = head_size(pair, columns, length);
  bool whole_heads = size > 0, within_heads = size > 1;
  for (int64_t i = 0; i < length && size > 0; ++i) {
    const int64_t to = length - 1 - i, from = length - 1 - order[i];
    whole_heads = whole_heads && to % size == from % size;
    within_heads = within_heads && to / size == from / size;
  }
  int moved = 0;
  while (moved + 1 < length && order[moved] == moved) ++moved;
  const char* noun = columns ? "column" : columns_of(pair.source) > 1 ? "row" : "element";
  const Permutation& own = columns ? pair.converted.column_order : pair.converted.row_order;
  const std::string how = order == own ? "both files have one order, but Hugging Face's order is not GGUF's"
                                       : fmt::format("{0} {1} of {2} is {0} {3} of {4}", noun, moved,
                                                     pair.converted_label, order[moved], pair.source_label);
  if (whole_heads) return {"head_mapping", "its heads are reordered: " + how};
  const bool rotated = pair.source.stage == Stage::q_proj || pair.source.stage == Stage::k_proj;
  if (within_heads)
    return {rotated ? "rope_layout" : "layout", "the channels within its heads are reordered: " + how};
  return {"layout", fmt::format("its {}s are reordered: {}", noun, how)};
}

Found wrong_order(const WrongPair& pair) {
  for (const bool columns : {false, true}) {
    const Permutation order = recognise(pair, columns), none;
    if (!order.empty() &&
        weight_gap(pair.converted, rearranged(pair.source, columns ? none : order, columns ? order : none))
            .passes())
      return describe_order(pair, order, columns);
  }
  return {};
}

// A quick look before a whole comparison. Even one bit for each weight leaves a cosine of 0.8.
bool begins_alike(const Weight& a, const Weight& b) {
  const int64_t rows = sample_rows(a);
  const ErrorSums sums = ErrorSums::of(a.values(0, rows), b.values(0, rows));
  return sums.max_abs == 0 || sums.cosine_gap() < 0.5;
}

Found wrong_tensor(const WrongPair& pair) {
  for (const Weight& other : pair.source_weights.weights) {
    if (other.shape != pair.converted.shape || &other == &pair.source) continue;
    if (begins_alike(pair.converted, other) && weight_gap(pair.converted, other).passes())
      return Mistake{"swapped", fmt::format("in {} it has the values that {} has in {}", pair.converted_label,
                                            other.name, pair.source_label)};
  }
  return {};
}

Found missing_fold(const WrongPair& pair) {
  if (pair.folded_by.empty() || !weight_gap(pair.converted, pair.source, {.rows = pair.folded.rows}).passes())
    return {};
  return Mistake{"fold", fmt::format("{} has a scale for each channel folded into {}, but not into this "
                                     "matrix, which takes those channels in",
                                     pair.converted_label, pair.folded_by)};
}

// One side of a fold, without the other.
Found uncancelled_scales(const WrongPair& pair) {
  if (!pair.source.stored || !pair.converted.stored) return {};
  for (const bool columns : {true, false}) {
    Rescaling scaled = pair.folded;
    Rescaling::Factors& factors = columns ? scaled.columns : scaled.rows;
    if (!factors.empty()) continue;
    factors = channel_factors(pair.source, pair.converted, columns, pair.folded);
    const auto [least, greatest] = std::ranges::minmax(factors, {}, &Rescaling::Factor::value);
    const auto changed = std::ranges::count_if(
        factors, [](const auto& each) { return std::abs(std::log(each.value)) > each.uncertainty; });
    const bool are_known =
        std::ranges::all_of(factors, [](const auto& each) { return each.uncertainty < 0.5; });
    if (are_known && 2 * changed > std::ssize(factors) &&
        weight_gap(pair.converted, pair.source, scaled).passes()) {
      return Mistake{"fold",
                     fmt::format("in {} each {} is multiplied by its own scale, from {} to {}, and no "
                                 "other tensor cancels those",
                                 pair.converted_label, columns ? "column" : "row", three_digits(least.value),
                                 three_digits(greatest.value))};
    }
  }
  return {};
}

// Then the values are off by whole steps, all in one direction.
Found wrong_zero_points(const WrongPair& pair) {
  for (const bool in_source : {false, true}) {
    const Weight &coded = in_source ? pair.source : pair.converted,
                 &other = in_source ? pair.converted : pair.source;
    const StorageError storage(coded);
    if (!storage.can_take_apart() || !storage.quantisation()->has_zero_points) continue;
    const int64_t rows = sample_rows(coded);
    std::vector<QuantisedValue> codes(columns_of(coded));
    std::vector<double> moved;  // in levels
    for (int64_t r = 0; r < rows; ++r) {
      storage.take_apart(r, codes);
      const std::vector<double> wanted = other.values(r, 1);
      for (size_t i = 0; i < codes.size(); ++i) {
        if (codes[i].scale != 0) moved.push_back((wanted[i] - codes[i].value()) / codes[i].scale);
      }
    }
    if (moved.empty()) continue;
    const auto middle = moved.begin() + std::ssize(moved) / 2;
    std::ranges::nth_element(moved, middle);
    const double levels = std::round(*middle);
    if (std::abs(levels) != 1 || std::abs(*middle - levels) > 0.2) continue;
    Weight mended = coded;
    mended.scale = {};
    mended.row_order = {};
    mended.shape[0] = rows;
    for (int64_t r = 0; r < rows; ++r) {
      storage.take_apart(r, codes);
      for (size_t i = 0; i < codes.size(); ++i)
        mended.small.push_back(codes[i].value() + levels * codes[i].scale);
    }
    mended.column_order = {};
    if (weight_gap(mended, other, {}, rows).passes())
      return Mistake{
          "zero_point",
          fmt::format("in {} its zero points are 1 too {}; GPTQ's first format stores them less "
                      "one, and gptq_v2 does not",
                      in_source ? pair.source_label : pair.converted_label, levels > 0 ? "high" : "low")};
  }
  return {};
}

// Frequency m of n is θ^(-m/n), and scaling leaves the fastest pairs alone.
Mistake wrong_frequencies(const WrongPair& pair) {
  const auto base = [](const Weight& w) {
    return w.rows() > 1 ? std::pow(w.small[1] / w.small[0], -static_cast<double>(w.rows())) : 0;
  };
  const auto is_unscaled = [&](const Weight& w) {
    const double last = std::pow(base(w), 1 / static_cast<double>(w.rows()) - 1);
    return std::abs(w.small.back() / last - 1) < 1e-6;
  };
  if (!is_unscaled(pair.source) || !is_unscaled(pair.converted))
    return {"setting", "RoPE's frequencies differ: another base, or another scaling"};
  return {"setting", fmt::format("RoPE's base is {:.6g} in {}, but {:.6g} in {}", base(pair.source),
                                 pair.source_label, base(pair.converted), pair.converted_label)};
}

bool is_finite_throughout(const Weight& weight) {
  for (int64_t row = 0; row < weight.rows(); ++row) {
    if (!std::ranges::all_of(weight.values(row, 1), [](double value) { return std::isfinite(value); }))
      return false;
  }
  return true;
}

Mistake not_finite(const WrongPair& pair) {
  const std::string where = is_finite_throughout(pair.source)      ? pair.converted_label
                            : is_finite_throughout(pair.converted) ? pair.source_label
                                                                   : "both files";
  return {"non_finite", "it has NaN or infinity in " + where};
}

}  // namespace

Mistake find_mistake(const WrongPair& pair, const WeightGap& gap) {
  if (std::isnan(gap.score)) return not_finite(pair);
  if (pair.source.name.ends_with("rope.frequencies")) return wrong_frequencies(pair);
  for (const auto hypothesis :
       {missing_fold, wrong_offset, wrong_way_round, wrong_order, wrong_tensor, wrong_zero_points}) {
    if (const Found found = hypothesis(pair)) return *found;
  }
  // Where most levels are exactly right, a factor near 1 would only win the tensor looser bounds.
  const bool may_be_scaled = gap.rounding != Rounding::nearest;
  // Any one number is a multiple of another.
  if (may_be_scaled && std::isfinite(gap.factor) && element_count(pair.source.shape) > 1 &&
      fits_as(pair, gap.factor, 0)) {
    // Below three bits, the quantiser's own shrinking is a large part of the factor.
    const bool is_rough =
        std::min(StorageError(pair.source).intervals(), StorageError(pair.converted).intervals()) < 7;
    return {"scale",
            fmt::format("{} has the values of {} multiplied by {}{:.{}g}", pair.converted_label,
                        pair.source_label, is_rough ? "very roughly " : "", gap.factor, is_rough ? 2 : 4)};
  }
  if (const Found found = may_be_scaled ? uncancelled_scales(pair) : Found()) return *found;
  return {"unexplained", fmt::format("values differ by up to {}, and by {} in relative L2{}{}",
                                     three_digits(gap.max_abs), three_digits(gap.relative_l2),
                                     gap.worst_part.empty() ? "" : "; most in ", gap.worst_part)};
}

}  // namespace firstdiff
