#include "harness/compare/weight_survey.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace firstdiff::weighing {
namespace {

// Up to `most` rows, evenly spread. Returns their number.
template <class Visit>
double visit_rows(TwoForms& pair, int64_t rows, int64_t most, Visit visit) {
  double count = 0;
  for (int64_t row = 0; row < rows; row += (rows + most - 1) / most, ++count) {
    if (!pair.read(row)) continue;
    pair.find_steps();
    visit();
  }
  return count;
}

}  // namespace

double median_of(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

double rms_of(std::span<const double> values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
                   static_cast<double>(values.size()));
}

void spread_steps(std::span<double> steps) {
  const double typical = rms_of(steps);
  for (double& step : steps) step = std::max(step, typical);
}

double grid_roundoff(const QuantisedValue& code, double unit) {
  return unit * (std::abs(code.scale * code.level) + std::abs(code.scale) + std::abs(code.offset));
}

bool may_refit(const StorageError& gguf) {
  return gguf.superblock() == 0 && gguf.quantisation()->kind == Quantisation::integers &&
         gguf.intervals() > 7;
}

bool TwoForms::read(int64_t row, ErrorSums* sums) {
  row_ = row;
  coarse = (reversed_ ? expected_ : actual_).values(row, 1);
  fine = own_ = (reversed_ ? actual_ : expected_).values(row, 1);
  const bool is_rescaled = !rescaling_.rows.empty() || !rescaling_.columns.empty() || rescaling_.offset != 0;
  const double of_row = Rescaling::at(rescaling_.rows, row).value;
  for (int64_t i = 0; i < width && is_rescaled; ++i) {
    const double factor = of_row * Rescaling::at(rescaling_.columns, i).value;
    fine[i] = reversed_ ? (fine[i] - rescaling_.offset) / factor : factor * fine[i] + rescaling_.offset;
    factors_[i] = std::abs(reversed_ ? 1 / factor : factor);
  }
  const ErrorSums own_sums = ErrorSums::of(coarse, fine);
  if (sums) *sums += own_sums;
  is_equal = own_sums.max_abs == 0;
  return std::isfinite(own_sums.max_abs);
}

void TwoForms::find_steps() {
  for (int64_t i = 0; i < width; ++i) sizes[i] = std::abs(fine[i]);
  // A wrong block must not set its own allowance. So between equals, the sizes are the smaller block's.
  if (coarser.quantisation() && coarser.intervals() == finer.intervals()) {
    std::vector<double> excess(stripes());  // of the sum of squares
    for (int64_t i = 0; i < width; ++i) excess[stripe_of(i)] += fine[i] * fine[i] - coarse[i] * coarse[i];
    for (int64_t i = 0; i < width; ++i) sizes[i] = excess[stripe_of(i)] > 0 ? std::abs(coarse[i]) : sizes[i];
  }
  for (int64_t i = 0; i < width; ++i)
    steps[i] = factors_[i] == 1 || factors_[i] == 0 ? sizes[i] : sizes[i] / factors_[i];
  finer.steps(own_, steps, slack);
  coarser.steps(coarse, sizes, steps);
  const double of_row = Rescaling::at(rescaling_.rows, row_).uncertainty;
  for (int64_t i = 0; i < width; ++i) {
    slack[i] =
        slack[i] * factors_[i] + (of_row + Rescaling::at(rescaling_.columns, i).uncertainty) * sizes[i];
    steps[i] += slack[i];
  }
}

void TwoForms::take_apart() {
  codes.resize(width);
  coarser.take_apart(row_, codes);
  const Quantisation& q = *coarser.quantisation();
  ends_.assign(coarser.groups(), {q.levels.front(), q.levels.back()});
  if (coarser.freedom() != StorageError::feedback || q.kind != Quantisation::integers) return;
  // What is clipped may get the last level but one: a zero point is rounded after the range is cut, and a
  // symmetric quantiser may leave the lowest integer unused.
  ends_.assign(ends_.size(), {q.levels[1], q.levels.end()[-2]});
  for (int64_t i = 0; i < width; ++i) {
    auto& [lowest, highest] = ends_[coarser.group_of(i)];
    lowest = std::min(lowest, codes[i].level);
    highest = std::max(highest, codes[i].level);
  }
}

bool TwoForms::is_at_end(int64_t i) const {
  const auto& [lowest, highest] = ends_[coarser.group_of(i)];
  return (fine[i] > coarse[i]) == (codes[i].scale > 0) ? codes[i].level >= highest : codes[i].level <= lowest;
}

double TwoForms::excess_over_nearest(int64_t i, double unknown) const {
  const Quantisation& q = *coarser.quantisation();
  const QuantisedValue& code = codes[i];
  const double scale = std::abs(code.scale), distance = std::abs(fine[i] - coarse[i]) - unknown;
  if (scale == 0 || distance <= 0) return 0;
  double gap = 1;
  if (q.kind != Quantisation::integers) {
    if (is_at_end(i)) return 0;
    const auto own = std::ranges::lower_bound(q.levels, code.level);
    gap = std::abs(own[(fine[i] > coarse[i]) == (code.scale > 0) ? 1 : -1] - code.level);
  }
  return 2 * distance <= gap * scale || is_at_end(i) ? 0 : 2 * distance / (gap * scale) - 1;
}

Survey::Survey(TwoForms& pair, int64_t rows) : favoured(pair.stripes()), feedback(pair.stripes(), 1) {
  const StorageError::Freedom freedom = std::max(pair.coarser.freedom(), pair.finer.freedom());
  if (freedom == StorageError::none) return;
  if (is_nearest(pair, rows)) {
    rounding = Rounding::nearest;
  } else if (freedom == StorageError::feedback) {
    rounding = Rounding::feedback;
    find_feedback(pair, rows);
  } else {
    rounding = freedom == StorageError::lattice ? Rounding::lattice : Rounding::searched;
    find_favoured(pair, rows);
  }
}

bool Survey::is_nearest(TwoForms& pair, int64_t rows) {
  const StorageError& coarser = pair.coarser;
  const bool is_gguf = coarser.freedom() == StorageError::scale;
  if (!coarser.can_take_apart() || (!is_gguf && coarser.freedom() != StorageError::feedback) || rows < 16 ||
      pair.finer.intervals() < std::max(128.0, coarser.intervals() + 1))
    return false;
  std::vector<std::vector<int64_t>> by_row;  // the columns that miss
  std::vector<double> by_column(pair.width), by_stripe(pair.stripes()), tried(pair.stripes(), 1e-9);
  const double count = visit_rows(pair, rows, 64, [&] {
    pair.take_apart();
    by_row.emplace_back();
    for (int64_t i = 0; i < pair.width; ++i) {
      const double unknown = grid_roundoff(pair.codes[i], 0x1p-10) + (is_gguf ? coarser.underflow() : 0);
      tried[pair.stripe_of(i)] += pair.fine[i] != 0 ? 1 : 0;
      if (pair.excess_over_nearest(i, unknown) > 0) by_row.back().push_back(i);
    }
  });
  const auto is_ruined = [&](const auto& row) { return std::ssize(row) > pair.width / 20; };
  if (std::ranges::count_if(by_row, is_ruined) <= std::ssize(by_row) / 16) std::erase_if(by_row, is_ruined);
  for (const std::vector<int64_t>& row : by_row) {
    for (const int64_t i : row) {
      ++by_column[i];
      by_stripe[pair.stripe_of(i)] += 1 / tried[pair.stripe_of(i)];
    }
  }
  misses = median_of(by_stripe);
  const int64_t worst = std::ranges::max_element(by_column) - by_column.begin();
  // A quantiser that works in bf16, or folds scales in, misses narrowly now and then. Where a few inputs
  // are huge, GPTQ's damping leaves feedback only among those, so one column may be all that shows it.
  if (!is_gguf) return misses <= 0.025 && by_column[worst] <= 4 + count * (0.05 + 8 * misses);
  // ggml rounds in f32, and misses none. A scale that is fitted last makes only a few miss.
  const auto misses_elsewhere = [&](const auto& row) {
    return std::ranges::count(row, worst) < std::ssize(row);
  };
  return misses == 0 && (!may_refit(coarser) || std::ranges::count_if(by_row, misses_elsewhere) <= 1);
}

void Survey::find_favoured(TwoForms& pair, int64_t rows) {
  std::vector<double> close(pair.width), errors(pair.width), held(pair.width), held_close(pair.width);
  const double count = visit_rows(pair, rows, 1024, [&] {
    for (int64_t i = 0; i < pair.width; ++i) {
      const double error = std::abs(pair.coarse[i] - pair.fine[i]) / pair.steps[i];
      close[i] += error < 1.0 / 16 ? 1 : 0;
      errors[i] += std::min(error, 1.0);
      held[i] += pair.coarse[i] != 0 ? 1 : 0;
      held_close[i] += pair.coarse[i] != 0 && error < 1.0 / 16 ? 1 : 0;
    }
  });
  // No scale can fit a weight that rounds to zero, so a small column's importance may seldom show.
  for (int64_t i = 0; i < pair.width; ++i) may_matter.push_back(held[i] < 32 || held_close[i] > held[i] / 4);
  std::vector<int64_t> best(pair.stripes(), -1);
  std::vector<double> mean(pair.stripes());
  for (int64_t i = 0; i < pair.width; ++i) {
    int64_t& own = best[pair.stripe_of(i)];
    if (own < 0 || close[i] > close[own]) own = i;
    mean[pair.stripe_of(i)] += close[i] / count / kBlockWidth;
  }
  const double chance = std::max(0.1, 1.8 / std::sqrt(count));  // 4.5 σ of a rate of one in five
  for (size_t s = 0; s < favoured.size(); ++s) {
    if (close[best[s]] / count > mean[s] + chance) favoured[s] = best[s];
    favoured_share += favoured[s] ? 1.0 / pair.stripes() : 0;
  }
  // A milder favour lowers a column's mean error. Too few rows would show neither.
  const double least = median_of(errors) * (1 - std::max(0.15, 3 / std::sqrt(count)));
  is_even = count >= 32 && std::ranges::min(errors) > least && favoured_share == 0;
}

void Survey::find_feedback(TwoForms& pair, int64_t rows) {
  std::vector<std::vector<double>> errors(pair.width);
  visit_rows(pair, rows, 128, [&] {
    spread_steps(pair.steps);
    for (int64_t i = 0; i < pair.width; ++i)
      errors[i].push_back(std::abs(pair.coarse[i] - pair.fine[i]) / pair.steps[i]);
  });
  std::vector<double> squares(pair.stripes());
  double most = 0;
  for (int64_t i = 0; i < pair.width && !errors[i].empty(); ++i) {
    const double own = median_of(errors[i]) / 0.25;
    squares[pair.stripe_of(i)] += own * own / kBlockWidth;
    most_feedback = std::max(most_feedback, std::min(own, most));
    most = std::max(most, own);
  }
  for (size_t s = 0; s < squares.size(); ++s) feedback[s] = std::max(1.0, std::sqrt(squares[s]));
}

}  // namespace firstdiff::weighing
