#include "harness/result/measure.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/simd.h"

namespace firstdiff {
namespace {

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

ErrorSums careful_sums(std::span<const double> actual, std::span<const double> expected) {
  ErrorSums sums;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double a = actual[i], e = expected[i];
    if (a != e || !std::isinf(a)) sums += {std::abs(a - e), (a - e) * (a - e), a * a, e * e};
  }
  return sums;
}

FIRSTDIFF_ALSO_AVX2 ErrorSums quick_sums(std::span<const double> actual, std::span<const double> expected) {
  // The compiler may not reorder a sum by itself, so the lanes are spelt out.
  constexpr size_t kLanes = 4;
  using Lanes = double __attribute__((vector_size(kLanes * sizeof(double))));
  Lanes largest{}, errors{}, actuals{}, expecteds{};
  const size_t whole = actual.size() / kLanes * kLanes;
  for (size_t i = 0; i < whole; i += kLanes) {
    Lanes a, e;
    std::memcpy(&a, &actual[i], sizeof a);
    std::memcpy(&e, &expected[i], sizeof e);
    const Lanes d = a - e, size = d < 0 ? -d : d;
    largest = size > largest ? size : largest;
    errors += d * d;
    actuals += a * a;
    expecteds += e * e;
  }
  ErrorSums sums = careful_sums(actual.subspan(whole), expected.subspan(whole));
  for (size_t i = 0; i < kLanes; ++i) sums += {largest[i], errors[i], actuals[i], expecteds[i]};
  return std::isfinite(sums.error) ? sums : careful_sums(actual, expected);
}

// Of one row, with infinity for NaN. `most` is raised to them.
void square_errors(const ValuePair& values, int64_t row, std::span<double> squares, std::span<double> most) {
  const int64_t width = values.width;
  const double *a = &values.actual[row * width], *e = &values.expected[row * width];
  for (int64_t i = 0; i < width; ++i) squares[i] = (a[i] - e[i]) * (a[i] - e[i]);
  if (!values.variance.empty()) {
    const double* variance = &values.variance[row * width];
    for (int64_t i = 0; i < width; ++i) squares[i] /= variance[i];
  }
  for (int64_t i = 0; i < width; ++i) {
    const double square = squares[i] < HUGE_VAL ? squares[i] : HUGE_VAL;
    squares[i] = a[i] == e[i] ? 0 : square;
    most[i] = most[i] > squares[i] ? most[i] : squares[i];
  }
}

// Returns the error that the next element must exceed.
double add_worst(std::vector<Detail::Element>& worst, const Detail::Element& element) {
  worst.insert(std::ranges::upper_bound(worst, element.error, std::greater(), &Detail::Element::error),
               element);
  if (worst.size() > Detail::kWorst) worst.pop_back();
  return worst.size() < Detail::kWorst ? 0 : worst.back().error;
}

}  // namespace

ErrorSums ErrorSums::of(std::span<const double> actual, std::span<const double> expected) {
  return quick_sums(actual, expected);
}

ErrorSums& ErrorSums::operator+=(const ErrorSums& other) {
  if (is_worse(other.max_abs, max_abs)) max_abs = other.max_abs;
  error += other.error;
  actual += other.actual;
  expected += other.expected;
  return *this;
}

double ErrorSums::relative_l2() const { return error == 0 ? 0 : std::sqrt(error / expected); }

// |a - e|² = (|a| - |e|)² + 2 |a| |e| (1 - cosine)
double ErrorSums::cosine_gap() const {
  if (error == 0) return 0;
  const double a = std::sqrt(actual), e = std::sqrt(expected);
  if (a == 0 || e == 0) return 1;
  return std::clamp((error - (a - e) * (a - e)) / (2 * a * e), 0.0, 2.0);
}

Measured Measured::of(int moment, TensorId id, Status status, double score, const ErrorSums& sums) {
  return {moment,
          id,
          status,
          static_cast<float>(score),
          static_cast<float>(sums.max_abs),
          static_cast<float>(sums.relative_l2()),
          static_cast<float>(sums.cosine_gap())};
}

CacheRows cache_rows(std::span<const double> before, std::span<const double> after, int64_t width,
                     RowRun due) {
  CacheRows cache{std::max(std::ssize(after) / width, due.end), due};
  for (int64_t row = 0; row < std::ssize(after) / width; ++row) {
    bool changed = false;
    for (int64_t i = row * width; i < (row + 1) * width && !changed; ++i) {
      const double old = i < std::ssize(before) ? before[i] : 0;
      changed = old != after[i] && !(std::isnan(old) && std::isnan(after[i]));
    }
    if (!changed) continue;
    if (cache.written.empty() ||
        (cache.written.back().end < row && cache.written.size() < CacheRows::kMostRuns))
      cache.written.push_back({row, row});
    cache.written.back().end = row + 1;
  }
  return cache;
}

Detail Detail::of(const ValuePair& values) {
  Detail d{.in_noise = !values.variance.empty(),
           .first_row = values.first_row,
           .rows = std::ssize(values.actual) / values.width,
           .width = values.width,
           .head_width = values.head_width};
  const int64_t head_count = d.width / d.head_width;
  d.rows_per_bin = std::max<int64_t>(1, divide_up(d.rows, kRowBins));
  d.columns_per_bin = divide_up(d.width, kColumnBins);
  d.heads_per_bin = divide_up(head_count, kHeadBins);
  if (head_count > 1) d.heads.resize(divide_up(head_count, d.heads_per_bin));

  // All of this is in squares until the end.
  std::vector<double> squares(d.width), by_column(d.width), by_head(d.heads.size());
  for (int64_t row = 0; row < d.rows; ++row) {
    square_errors(values, row, squares, by_column);
    double least = d.worst.size() < kWorst ? 0 : d.worst.back().error;
    for (int64_t column = 0, i = row * d.width; column < d.width; ++column, ++i) {
      if (squares[column] > least)
        least = add_worst(d.worst, {row, column, values.actual[i], values.expected[i], squares[column]});
    }
    for (int64_t head = 0; head < head_count && head_count > 1; ++head) {
      const auto first = squares.begin() + head * d.head_width;
      double& most = by_head[head / d.heads_per_bin];
      most = std::max(most, std::reduce(first, first + d.head_width));
    }
    if ((row + 1) % d.rows_per_bin != 0 && row + 1 != d.rows) continue;
    for (int64_t first = 0; first < d.width; first += d.columns_per_bin) {
      const auto bin = std::span(by_column).subspan(first, std::min(d.columns_per_bin, d.width - first));
      d.grid.push_back(static_cast<float>(std::sqrt(std::ranges::max(bin))));
    }
    std::ranges::fill(by_column, 0);
  }
  for (size_t i = 0; i < by_head.size(); ++i)
    d.heads[i] = static_cast<float>(std::sqrt(by_head[i] / static_cast<double>(d.head_width)));
  for (Element& element : d.worst) element.error = std::sqrt(element.error);
  return d;
}

std::vector<int> layers_alike(std::span<const Measured> tensors, int moment, Stage stage) {
  std::vector<int> layers;
  for (const Measured& each : tensors) {
    if (each.moment != moment || each.id.stage != stage || each.id.layer == kNoLayer) continue;
    if (each.status != Measured::diverged) return {};
    layers.push_back(each.id.layer);
  }
  return layers.size() > 1 ? layers : std::vector<int>();
}

std::optional<int> layers_all_diverging(std::span<const Measured> tensors, int moment) {
  std::map<int, bool> diverges;  // by layer
  for (const Measured& each : tensors) {
    if (each.moment == moment && each.id.layer != kNoLayer)
      diverges[each.id.layer] |= each.status == Measured::diverged;
  }
  if (std::ranges::any_of(diverges, [](const auto& layer) { return !layer.second; })) return std::nullopt;
  return static_cast<int>(diverges.size());
}

void DetailKeeper::offer(const Measured& tensor, const std::function<Detail()>& make) {
  const auto made = [&] {
    Kept kept{tensor.score, make()};
    kept.detail.moment = tensor.moment;
    kept.detail.id = tensor.id;
    return kept;
  };
  const auto keep_worse = [&](auto& all, const auto& key) {
    const auto found = all.find(key);
    if (found == all.end() || is_worse(tensor.score, found->second.score)) all[key] = made();
  };
  if (tensor.status != Measured::diverged) return keep_worse(worst_pass_, tensor.id);

  const Place place{tensor.moment, tensor.id};
  const auto first = earliest_.find(tensor.id);
  if (first == earliest_.end() || first->second.detail.moment == tensor.moment) {
    keep_worse(earliest_, tensor.id);
  } else if (tensor.moment < first->second.detail.moment) {
    const Place later{first->second.detail.moment, tensor.id};
    repeats_[later] = std::exchange(first->second, made());
  } else if (repeats_.size() < kMostRepeats || place <= repeats_.rbegin()->first) {
    keep_worse(repeats_, place);
  }
  if (repeats_.size() > kMostRepeats) repeats_.erase(std::prev(repeats_.end()));
}

std::vector<Detail> DetailKeeper::take() && {
  std::vector<Detail> all;
  all.reserve(earliest_.size());
  for (auto& [id, kept] : earliest_) all.push_back(std::move(kept.detail));
  std::ranges::stable_sort(all, {}, &Detail::moment);
  for (auto& [place, kept] : repeats_) all.push_back(std::move(kept.detail));
  for (auto& [id, kept] : worst_pass_) {
    // One part of a tensor may pass where another diverges.
    const auto first = earliest_.find(id);
    const bool diverged = repeats_.contains({kept.detail.moment, id}) ||
                          (first != earliest_.end() && first->second.detail.moment == kept.detail.moment);
    if (!diverged) all.push_back(std::move(kept.detail));
  }
  return all;
}

}  // namespace firstdiff
