// Two forms of one weight side by side, and what a survey of some rows shows of how the coarser was rounded.
#pragma once

#include "harness/compare/weight_bound.h"
#include "harness/result/measure.h"

namespace firstdiff::weighing {

// A block is this many neighbours in a stored row, and a stripe is the blocks of the same columns.
constexpr int kBlockWidth = 32;

double median_of(std::vector<double> values);  // the lower of two
double rms_of(std::span<const double> values);

// Feedback brings a weight the errors of its whole row, which are as large as the steps where they arose.
void spread_steps(std::span<double> steps);

// Levels are chosen under a scale and an offset in f32, which are then stored with a roundoff of `unit`.
double grid_roundoff(const QuantisedValue& code, double unit);

// With an importance matrix, Q4_0, Q4_1, Q5_0 and Q5_1 fit the scale after they choose the levels.
bool may_refit(const StorageError& gguf);

// One row of both forms at a time, in the coarser one's units.
class TwoForms {
 public:
  TwoForms(const Weight& actual, const Weight& expected, const Rescaling& rescaling)
      : actual_(actual),
        expected_(expected),
        rescaling_(rescaling),
        of_actual_(actual),
        of_expected_(expected),
        reversed_(of_expected_.intervals() < of_actual_.intervals()),
        width(columns_of(actual)),
        coarser(reversed_ ? of_expected_ : of_actual_),
        finer(reversed_ ? of_actual_ : of_expected_),
        sizes(width),
        steps(width),
        slack(width),
        factors_(width, 1) {}

  // False if a value is not finite. To `sums`, the coarser form is the actual one.
  bool read(int64_t row, ErrorSums* sums = nullptr);

  bool is_reversed() const { return reversed_; }  // the coarser form is the expected one

  void find_steps();

  void take_apart();

  // Whether this weight has its group's last level on the side where its source lies.
  bool is_at_end(int64_t i) const;

  // By how much another level under the same scale would have been nearer to the source, in gaps between
  // levels. `unknown` is how far the quantiser's input, or its grid, may have been from those known here.
  double excess_over_nearest(int64_t i, double unknown) const;

  int stripes() const { return static_cast<int>((width + kBlockWidth - 1) / kBlockWidth); }
  int stripe_of(int64_t column) const { return coarser.stored_column(column) / kBlockWidth; }

 private:
  const Weight &actual_, &expected_;
  const Rescaling& rescaling_;
  const StorageError of_actual_, of_expected_;
  const bool reversed_;

 public:
  const int64_t width;
  const StorageError &coarser, &finer;
  std::vector<double> coarse, fine;
  bool is_equal = false;
  std::vector<double> sizes, steps;   // a step is the sum of both forms'
  std::vector<double> slack;          // the part of it by which the quantiser's input is unknown
  std::vector<QuantisedValue> codes;  // of `coarse`

 private:
  int64_t row_ = 0;
  std::vector<std::pair<double, double>> ends_;  // by group: the levels that a clipped weight gets
  std::vector<double> own_, factors_;            // the finer form as it is stored, and what has multiplied it
};

struct Survey {
  Survey(TwoForms& pair, int64_t rows);

  Rounding rounding = Rounding::plain;
  double misses = 0;  // the share of a typical stripe's weights that lack the nearest level
  std::vector<std::optional<int64_t>> favoured;  // by stripe: the column to which it was fitted
  std::vector<bool> may_matter;                  // by column: a scale may have been fitted to it
  double favoured_share = 0;                     // of the stripes
  bool is_even = false;                          // no column shows any favour
  std::vector<double> feedback;                  // by stripe: its errors, as a multiple of rounding's
  double most_feedback = 1;                      // of any column but one, which may be ruined

 private:
  // Damage must not win a tensor looser bounds, so a few rows or stripes of misses do not decide.
  bool is_nearest(TwoForms& pair, int64_t rows);

  // An importance matrix weights the same columns in every row. So a stripe in which one column is much
  // closer than rounding needs, more often than chance explains, was quantised in that column's favour.
  // Damage leaves no such mark.
  void find_favoured(TwoForms& pair, int64_t rows);

  // How much error a column takes over depends on the inputs alone, so it is the same in every row.
  void find_feedback(TwoForms& pair, int64_t rows);
};

}  // namespace firstdiff::weighing
