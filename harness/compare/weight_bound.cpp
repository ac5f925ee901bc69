// No one bound serves every quantiser. At 2 bits, rounding loses as much as zeroing a block does, and in any
// format a small column beside large ones is lost altogether. So a survey of some rows first finds out how
// the coarser form was made, and each way of making it has the tests that it must pass by construction.
#include "harness/compare/weight_bound.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/interrupt.h"
#include "harness/compare/weight_survey.h"

namespace firstdiff::weighing {
namespace {

// In steps. Rounding to the nearest level costs 0.29 in RMS, and 0.5 at worst.
constexpr double kRounding = 0.6;

// Sums over some elements, each in its own steps. a is the finer form's value, and b the coarser one's.
struct Part {
  double count = 0, aa = 0, ab = 0, bb = 0;
  double a = 0, b = 0;
  double sizes = 0;  // Σ size²
  double lost = 0;   // Σ (b - a)², where an element counts as lost at most

  Part& operator+=(const Part& other) {
    for (double Part::*sum :
         {&Part::count, &Part::aa, &Part::ab, &Part::bb, &Part::a, &Part::b, &Part::sizes, &Part::lost})
      this->*sum += other.*sum;
    return *this;
  }

  // These five are RMS values.
  double size() const { return std::sqrt(sizes / count); }
  double error() const { return std::sqrt(std::max(0.0, aa - 2 * ab + bb) / count); }
  double loss() const { return std::sqrt(lost / count); }
  double along() const {
    return aa > 0 ? std::abs(ab - aa) / std::sqrt(aa * count) : 0;
  }  // the error along a
  double across() const { return std::sqrt(std::max(0.0, error() * error() - along() * along())); }

  double cosine() const { return ab != 0 ? ab / std::sqrt(aa * bb) : 0; }
  double stretch() const { return std::abs(std::log(bb / aa)) / 2; }  // |ln| of the ratio of the sizes
  double drift() const { return std::abs(b - a) / count; }            // the mean error
  double correlation() const {
    return (ab - a * b / count) / std::sqrt((aa - a * a / count) * (bb - b * b / count));
  }
  double gain() const { return ab / aa; }

  // As a multiple of the least unlikeness of a part that is zeroed, replaced, negated, halved or doubled.
  // 32 random values have a cosine above 0.65 once in 40,000 times.
  // Noise can make up for a halved size, but in a row or a column the gain shows it.
  double unlikeness() const {
    const double of_gain = count > kBlockWidth && ab > 0 ? std::abs(std::log(gain())) : 0;
    return std::max((1 - cosine()) / 0.35, std::max(stretch(), of_gain) / std::log(1.65));
  }
};

class Scorer {
 public:
  Scorer(TwoForms& pair, int64_t rows)
      : pair_(pair), coarser_(pair.coarser), survey_(pair, rows), rows_(static_cast<double>(rows)) {
    gap_.rounding = survey_.rounding;
    if (!coarser_.quantisation()) return;
    columns_.resize(pair.width);
    // A part is too small to be held if it is below half a step. In the coarsest formats that goes for most,
    // so it must also be below an eighth of its group's largest weight.
    const double intervals = 1 / (1 / coarser_.intervals() + 1 / pair.finer.intervals());
    smallest_ = 0.5 * std::min(1.0, intervals / 8);
  }

  void add(int64_t row) {
    if (pair_.is_equal && !coarser_.quantisation()) return;
    row_ = row;
    pair_.find_steps();
    if (is(Rounding::plain)) check_elements();
    if (!coarser_.quantisation()) return;
    if (coarser_.can_take_apart() && (is(Rounding::nearest) || is(Rounding::feedback))) pair_.take_apart();
    if (is(Rounding::nearest)) check_levels();
    if (is(Rounding::lattice)) check_signs();
    if (is(Rounding::feedback)) spread_steps(pair_.steps);
    if (is(Rounding::nearest)) check_groups();
    check_parts();
  }

  WeightGap finish(const ErrorSums& sums) {
    for (size_t i = 0; i < columns_.size(); ++i) check_column(columns_[i], static_cast<int64_t>(i));
    gap_.max_abs = sums.max_abs;
    gap_.relative_l2 = sums.relative_l2();
    if (sums.expected > 0) gap_.factor = (sums.expected + sums.actual - sums.error) / (2 * sums.expected);
    if (coarser_.quantisation()) check_tensor(sums);
    if (pair_.is_reversed()) gap_.factor = 1 / gap_.factor;
    return gap_;
  }

 private:
  struct Place {
    const char* format = "";
    int64_t first = 0, second = 0;

    std::string text() const { return fmt::format(fmt::runtime(format), first, second); }
  };

  bool is(Rounding rounding) const { return survey_.rounding == rounding; }
  bool is_pair() const { return pair_.finer.freedom() != StorageError::none; }  // of two free quantisers

  void note(double score, const Place& place) {
    if (score <= gap_.score || std::isnan(score)) return;
    gap_.score = score;
    gap_.worst_part = place.text();
  }

  // For a part that no test of its levels vouches for. `noise` is what its intact neighbours may have.
  void doubt(const Part& part, const Place& place, double noise = 0) {
    if (part.aa > 0 && part.unlikeness() > 1) count_unlike(part, place, noise);
  }

  void count_unlike(const Part& part, const Place& place, double noise = 0) {
    if (part.size() <= smallest_ || part.error() <= 2 * smallest_ * std::max(kRounding, noise)) {
      ++gap_.too_small;
      return;
    }
    ++gap_.doubtful;
    if (part.error() <= most_doubtful_) return;
    most_doubtful_ = part.error();
    gap_.most_doubtful = place.text();
  }

  // The error may reach `steps` in RMS, or `share` of the part's size, whichever is more.
  static double within(double error, const Part& part, double steps, double share) {
    return error / std::max(steps, share * part.size());
  }

  void check_elements() {
    for (int64_t i = 0; i < pair_.width; ++i)
      note(std::abs(pair_.coarse[i] - pair_.fine[i]) / pair_.steps[i], {"row {}, column {}", row_, i});
  }

  // This is as sharp at one bit as at eight: it fails for any damage that changes a level, or a scale by more
  // than the rounding allows.
  void check_levels() {
    const Quantisation& q = *coarser_.quantisation();
    const bool is_gguf = coarser_.freedom() == StorageError::scale;
    // In a folder, a tensor may have had feedback that was too slight for the survey to see. That can take a
    // few weights of a block to the second nearest level, or at 8 bits further.
    const double margin =
        is_gguf ? may_refit(coarser_) ? 0.3 : 0.05
                : std::max(1.0, q.kind == Quantisation::integers ? coarser_.intervals() / 32 : 0);
    const double fed = is_gguf ? coarser_.underflow() : (0.02 + 10 * survey_.misses) * rms_of(pair_.steps);
    std::vector<int> missed(pair_.stripes());
    for (int64_t i = 0; i < pair_.width; ++i) {
      const QuantisedValue& code = pair_.codes[i];
      const double unknown = grid_roundoff(code, is_gguf ? 0x1p-10 : 0x1p-7) + pair_.slack[i] + fed;
      const double excess = pair_.excess_over_nearest(i, unknown);
      if (excess == 0) continue;
      note(excess / margin, {"row {}, column {}", row_, i});
      if (excess > 0.1 * margin)
        note(++missed[pair_.stripe_of(i)] / 3.5, {"row {}, block {}", row_, pair_.stripe_of(i)});
    }
  }

  // IQ2 and IQ3 code magnitudes, and keep the signs, but for one in each eight to make their count even.
  void check_signs() {
    if (coarser_.intervals() < 4 || is_pair()) return;
    std::vector<int> wrong(pair_.width / 8);
    for (int64_t i = 0; i < pair_.width; ++i) {
      if (pair_.coarse[i] * pair_.fine[i] >= 0 || pair_.sizes[i] <= pair_.slack[i]) continue;
      if (++wrong[coarser_.stored_column(i) / 8] > 1) note(2, {"row {}, block {}", row_, pair_.stripe_of(i)});
    }
  }

  // What the levels cannot show about the weights that share a scale.
  void check_groups() {
    struct Group {
      double largest = 0, step = 0, low = INFINITY, high = -INFINITY, fine_low = INFINITY,
             fine_high = -INFINITY;
      double fine_sum = 0, coarse_sum = 0, slack_sum = 0;
    };
    std::vector<Group> groups(coarser_.groups());
    for (int64_t i = 0; i < pair_.width; ++i) {
      Group& g = groups[coarser_.group_of(i)];
      g.low = std::min(g.low, pair_.coarse[i]);
      g.high = std::max(g.high, pair_.coarse[i]);
      g.fine_low = std::min(g.fine_low, pair_.fine[i] + pair_.slack[i]);
      g.fine_high = std::max(g.fine_high, pair_.fine[i] - pair_.slack[i]);
      g.fine_sum += std::abs(pair_.fine[i]);
      g.coarse_sum += std::abs(pair_.coarse[i]);
      g.slack_sum += pair_.slack[i];
    }
    const std::vector<double> least = coarser_.least_steps(pair_.sizes);
    const bool has_two_levels = coarser_.quantisation()->levels.size() == 2;
    for (int64_t index = 0; index < std::ssize(groups); ++index) {
      const Group& g = groups[index];
      const Place place{"row {}, group {}", row_, index};
      if (has_two_levels && !coarser_.quantisation()->has_offsets) {
        // Signs are the same under any scale. The one that loses least is the mean magnitude.
        note(std::abs(g.coarse_sum - g.fine_sum) /
                 (0.05 * g.fine_sum + g.slack_sum + coarser_.quantisation()->group * least[index]),
             place);
      } else if (g.low == g.high) {
        // Every level is the nearest under a scale of 0, or under a huge one.
        const double farthest = std::max(g.fine_high - g.low, g.low - g.fine_low);
        note(std::min(farthest, g.low == 0 ? farthest : g.fine_high - g.fine_low) / (4 * least[index]),
             place);
      }
    }
  }

  // A quantiser may cut a group's range down to a fifth. What lies beyond then has the first or the last
  // level.
  bool is_clipped(int64_t i) const {
    if (pair_.codes.empty()) return false;
    const double kept = pair_.coarse[i] / pair_.fine[i];
    return kept >= 0.2 && kept < 1 && pair_.is_at_end(i);
  }

  void check_parts() {
    std::vector<Part> blocks(pair_.stripes());
    peaks_.assign(blocks.size(), 0);
    for (int64_t i = 0; i < pair_.width; ++i) {
      const double per_step = 1 / pair_.steps[i], b = pair_.coarse[i] * per_step;
      const bool clipped = is(Rounding::feedback) && is_clipped(i);
      const double a = clipped ? b : pair_.fine[i] * per_step, size = pair_.sizes[i] * per_step;
      const double lost = std::min(std::abs(b - a), std::max(size, 1.0));
      const Part one{1, a * a, a * b, b * b, a, b, size * size, lost * lost};
      blocks[pair_.stripe_of(i)] += one;
      columns_[i] += one;
      peaks_[pair_.stripe_of(i)] = std::max(peaks_[pair_.stripe_of(i)], pair_.sizes[i]);
    }
    Part whole;
    for (const Part& block : blocks) whole += block;
    tensor_ += whole;
    std::vector<double> noises;  // of the row's blocks, beyond what their stripes explain
    for (size_t s = 0; s < blocks.size() && is(Rounding::feedback); ++s)
      noises.push_back(blocks[s].across() / survey_.feedback[s]);
    row_noise_ = noises.empty() ? 0 : std::max(0.33, median_of(noises));
    for (int s = 0; s < std::ssize(blocks); ++s) check_block(blocks[s], s);
    const int run = coarser_.superblock() / kBlockWidth;
    for (int s = 0; is(Rounding::lattice) && run > 0 && s + run <= std::ssize(blocks); s += run) {
      Part superblock;
      for (const Part& block : std::span(blocks).subspan(s, run)) superblock += block;
      check_lattice_run(superblock, {"row {}, superblock {}", row_, s / run});
    }
    check_row(whole);
  }

  // Feedback adds noise, which may be larger than a small part, but is unrelated to the part's own values. So
  // its share along them, and its mean, shrink with the root of their count. Damage is not like that.
  void check_unrelated(const Part& part, double steps, double noise, double sigmas, const Place& place) {
    // Strong feedback follows a few directions of the inputs, which some rows of weights follow too.
    const double leeway = std::clamp(survey_.most_feedback - 0.5, 1.0, part.count > kBlockWidth ? 1.5 : 2.5);
    const double chance = leeway * (steps + sigmas * noise / std::sqrt(part.count));
    note(within(part.along(), part, chance, is_pair() ? 0.7 : 0.1), place);
    note(within(part.drift(), part, chance + 0.1, is_pair() ? 0.7 : 0), place);
  }

  // Enough elements show that their source is still there, however large the noise on it.
  void doubt_unless_related(const Part& part, const Place& place) {
    const double chance = part.across() / std::sqrt(part.aa);
    const double off = std::abs(part.gain() - 1);
    if (off > std::max(0.3, 4 * chance)) {
      count_unlike(part, place);
    } else if (off + 4 * chance > 0.4) {
      doubt(part, place);
    }
  }

  // A lattice has the scale of its important columns, but over 256 weights it keeps a likeness to the rest.
  void check_lattice_run(const Part& part, const Place& place) {
    if (part.size() > 0.5) note((1 - part.gain()) / 0.85, place);
    note(within(part.error(), part, 1.5, 0.8), place);
    if (part.bb == 0) note(part.size() / smallest_, place);
  }

  // Whether nothing gives a quantiser a reason to treat this block badly: no column of the tensor is
  // favoured, no weight is over 3.2 times the block's RMS, and the block's scale has enough bits in its
  // superblock.
  bool is_ordinary(const Part& block, int stripe) const {
    if (!survey_.is_even || is_pair() || block.size() < coarser_.intervals() / 6.4) return false;
    const size_t run = std::max(1, coarser_.superblock() / kBlockWidth), first = stripe / run * run;
    return peaks_[stripe] >= 0.3 * std::ranges::max(std::span(peaks_).subspan(first, run));
  }

  std::vector<int64_t> columns_in(int stripe) const {
    std::vector<int64_t> columns;
    for (int64_t i = 0; i < pair_.width; ++i) {
      if (pair_.stripe_of(i) == stripe) columns.push_back(i);
    }
    return columns;
  }

  // A type that fits an offset as well as a scale can match the favoured column exactly, and leave the rest
  // of the block anywhere, though in the order of the source. With importances up to 10⁸ apart, llama.cpp
  // made 12 times the usual error in Q4_1 and Q5_1, and 1.7 times in the K types.
  double sacrifice(const Part& block, int stripe) const {
    const std::optional<int64_t> kept = survey_.favoured[stripe];
    if (!coarser_.quantisation()->has_offsets || !kept || block.bb < 1e-6 * block.sizes ||
        std::abs(pair_.coarse[*kept] - pair_.fine[*kept]) >
            pair_.steps[*kept] / (coarser_.superblock() > 0 || is_pair() ? 1 : 8))
      return 1;
    return coarser_.superblock() > 0 ? 2.5 : is_pair() || std::abs(block.correlation()) > 0.8 ? 32 : 1;
  }

  // A scale that is fitted to one important element can be off by half, and does that to all of its block.
  void check_searched_block(const Part& block, int stripe, const Place& place) {
    const double times = sacrifice(block, stripe);
    note(within(block.error(), block, kRounding, 0.7 * times), place);
    if (block.unlikeness() <= 1) return;
    const auto is_fitted = [&](int64_t i) {
      return survey_.may_matter[i] && std::abs(pair_.fine[i] / pair_.coarse[i] - 1) < 0.25;
    };
    const bool is_explained =
        times > 1 || (block.cosine() > 0.9 && std::ranges::any_of(columns_in(stripe), is_fitted));
    if (!is_explained || coarser_.intervals() < 7) doubt(block, place);
  }

  void check_block(const Part& block, int stripe) {
    const Place place{"row {}, block {}", row_, stripe};
    switch (survey_.rounding) {
      case Rounding::plain:
        return note(block.error() / kRounding, place);
      case Rounding::nearest:
        if (block.size() <= smallest_) doubt(block, place);
        return note(within(block.error(), block, 2, 2.5), place);
      case Rounding::searched:
        return check_searched_block(block, stripe, place);
      case Rounding::feedback: {
        const double usual = row_noise_ * survey_.feedback[stripe];
        note(block.error() / (24 * usual), place);
        check_unrelated(block, 0.5, std::min(block.across(), 4 * usual), 5, place);
        return doubt(block, place, 2 * usual);
      }
      case Rounding::lattice:
        note(within(block.error(), block, 3, 1.5), place);
        if (is_ordinary(block, stripe)) {
          note((1 - block.cosine()) / 0.7, place);
          if (coarser_.intervals() >= 4) note(block.stretch() / std::log(1.8), place);
        }
        return doubt(block, place);
    }
  }

  void check_row(const Part& row) {
    const Place place{"row {}", row_};
    switch (survey_.rounding) {
      case Rounding::plain:
      case Rounding::nearest:
        return;
      case Rounding::searched:  // over many blocks, the errors of their scales average out
        note(within(row.loss(), row, kRounding, 0.3 + 0.45 / std::sqrt(pair_.stripes())), place);
        return doubt(row, place);
      case Rounding::feedback:
        note(row.across() / (24 * std::ranges::max(survey_.feedback)), place);
        check_unrelated(row, 0.25, row.across(), 6, place);
        return doubt_unless_related(row, place);
      case Rounding::lattice:
        check_lattice_run(row, place);
        if (row.size() > 0.5 && !is_pair())
          note(std::abs(std::log(std::max(row.gain(), 1e-3))) / (0.4 + 0.3 / std::sqrt(row.count / 256)),
               place);
        return doubt(row, place);
    }
  }

  void check_column(const Part& column, int64_t index) {
    const Place place{"column {}", index};
    switch (survey_.rounding) {
      case Rounding::plain:
        return note(column.error() / kRounding, place);
      case Rounding::nearest:
        if (column.size() <= smallest_) doubt(column, place);
        return;
      case Rounding::searched:
        note(within(column.loss(), column, kRounding, 0.5 + 0.5 / std::sqrt(rows_)), place);
        if (!is_pair() && coarser_.intervals() >= 7)
          note(within(column.along(), column, 0.3 + 6 * column.across() / std::sqrt(rows_), 0.4), place);
        return doubt(column, place);
      case Rounding::feedback:
        // With GPTQ's usual damping of 1 %, no column took over more than 14 steps.
        note(column.error() / 48, place);
        check_unrelated(column, 0.25, column.across(), 8, place);
        return doubt_unless_related(column, place);
      case Rounding::lattice:
        note(within(column.error(), column, 3, 1.5), place);
        // The sign that IQ2 and IQ3 give up is always the least important column's, but IQ1 has no such
        // column.
        if (coarser_.intervals() < 4 && !survey_.favoured[pair_.stripe_of(index)] && column.size() > 0.5 &&
            rows_ >= 64 && !is_pair())
          note((1 - column.cosine()) / 0.85, place);
        return doubt(column, place);
    }
  }

  void check_tensor(const ErrorSums& sums) {
    if (is(Rounding::feedback)) {
      note(tensor_.error() / 3, {});
      note(tensor_.drift() / (0.3 + 6 * tensor_.error() / std::sqrt(tensor_.count)), {});
    } else if (!is(Rounding::nearest)) {
      note(tensor_.loss() / (kRounding * (1 + survey_.favoured_share)), {});
    }
    if (sums.expected == 0) return;
    const double elements = tensor_.count, rms = std::sqrt(sums.expected / elements);
    const double lost = (coarser_.underflow() + pair_.finer.underflow()) / rms;
    if (is(Rounding::nearest)) {
      if (sums.actual == 0 || tensor_.bb == 0)
        note(coarser_.quantisation()->group_rows != 1 ? 2 : 1 / lost, {});
      return;
    }
    // A wrong factor can hide in a quantiser's steps, but not in the whole tensor. A least-squares fit
    // shrinks it by its noise, and clipping by a part of the noise's root.
    const double noise = std::max(0.0, sums.error / sums.expected - (gap_.factor - 1) * (gap_.factor - 1));
    const double bias = std::min(0.15, 0.6 / coarser_.intervals()) +
                        std::min(0.15, 0.6 / pair_.finer.intervals()) +
                        (is(Rounding::feedback) ? 0.3 * std::sqrt(noise) : 0);
    note(std::abs(gap_.factor - 1) /
             (std::min(0.7, bias + 2 * noise) + 6 * std::sqrt(noise / elements) + lost),
         {});
  }

  TwoForms& pair_;
  const StorageError& coarser_;
  const Survey survey_;
  const double rows_;
  double smallest_ = 0;  // in steps, the RMS of a part that the format need not hold
  int64_t row_ = 0;
  double row_noise_ = 0;
  std::vector<double> peaks_;  // the largest magnitude in each of the row's blocks
  std::vector<Part> columns_;
  Part tensor_;
  double most_doubtful_ = 0;
  WeightGap gap_;
};

}  // namespace
}  // namespace firstdiff::weighing

namespace firstdiff {

std::string_view name_of(Rounding rounding) {
  constexpr std::array kNames{"plain", "nearest", "searched", "feedback", "lattice"};
  return kNames.at(static_cast<size_t>(rounding));
}

WeightGap weight_gap(const Weight& actual, const Weight& expected, const Rescaling& rescaling,
                     std::optional<int64_t> rows) {
  weighing::TwoForms pair(actual, expected, rescaling);
  weighing::Scorer scorer(pair, rows.value_or(actual.rows()));
  ErrorSums sums;
  for (int64_t row = 0; row < rows.value_or(actual.rows()); ++row) {
    if (row % 64 == 0) poll_interrupt();
    if (!pair.read(row, &sums)) return {NAN, sums.max_abs, NAN};
    scorer.add(row);
  }
  return scorer.finish(sums);
}

}  // namespace firstdiff
