#include "harness/result/measure.h"

#include <gtest/gtest.h>

#include "harness/result/logit_shift.h"

namespace firstdiff {
namespace {

using Values = std::vector<double>;

TEST(ErrorSums, GiveTheTextbookFiguresInOnePartOrTwo) {
  const Values actual{1, 2, 3, 4, 5, 6, 10}, expected{1, 2, 5, 4, 5, 6, 7};
  ErrorSums parts = ErrorSums::of(std::span(actual).first(2), std::span(expected).first(2));
  parts += ErrorSums::of(std::span(actual).subspan(2), std::span(expected).subspan(2));
  for (const ErrorSums& sums : {ErrorSums::of(actual, expected), parts}) {
    EXPECT_EQ(sums.max_abs, 3);
    EXPECT_DOUBLE_EQ(sums.relative_l2(), std::sqrt(13.0 / 156));
    EXPECT_NEAR(sums.cosine_gap(), 1 - 167 / std::sqrt(191.0 * 156), 1e-14);
  }
}

// From (1/2, 1/2) to (σ(d), σ(-d)), KL is log cosh(d / 2).
TEST(LogitShift, GivesTheKlOfSmallAndLargeShifts) {
  for (const double d : {5e-5, 2e-4, 0.1, 30.0})
    EXPECT_NEAR(LogitShift::of(Values{7, 7 - d}, Values{1, 1}).kl, std::log(std::cosh(d / 2)), 1e-14) << d;
  EXPECT_TRUE(LogitShift::of(Values{1, 9}, Values{1, 2}).same_top);
  EXPECT_FALSE(LogitShift::of(Values{3, 2}, Values{1, 2}).same_top);
}

TEST(LogitShift, LetsBothMaskATokenAndNeverLosesANan) {
  EXPECT_EQ(LogitShift::of(Values{2, -HUGE_VAL}, Values{1, -HUGE_VAL}).kl, 0);
  EXPECT_EQ(LogitShift::of(Values{1, -HUGE_VAL}, Values{1, 0}).kl, HUGE_VAL);
  EXPECT_EQ(LogitShift::of(Values{1, NAN}, Values{1, 0}).kl, HUGE_VAL);
}

TEST(ErrorSums, KeepTheDigitsOfACosineNearOne) {
  EXPECT_NEAR(ErrorSums::of(Values{1, 1e-9}, Values{1, 0}).cosine_gap(), 0.5e-18, 1e-24);
}

TEST(ErrorSums, NeverLoseANanAndLetEqualInfinitiesBe) {
  for (size_t i = 0; i < 6; ++i) {
    Values actual(6, 1.0), expected(6, 2.0);
    actual[i] = NAN;
    EXPECT_TRUE(std::isnan(ErrorSums::of(actual, expected).max_abs)) << i;
    actual[i] = expected[i] = -HUGE_VAL;
    EXPECT_EQ(ErrorSums::of(actual, expected).relative_l2(), 0.5) << i;
  }
}

TEST(Detail, PlacesAnErrorInItsBinAndHead) {
  constexpr int kRows = 100, kWidth = 200, kHead = 25;
  const Values expected(kRows * kWidth, 1.0), variance(kRows * kWidth, 0.25);
  Values actual = expected;
  actual[99 * kWidth + 130] = 6;
  actual[5 * kWidth + 3] = NAN;
  const Detail d = Detail::of({actual, expected, variance, kWidth, kHead, 40});

  ASSERT_EQ(std::pair(d.rows_per_bin, d.columns_per_bin), std::pair(4L, 4L));
  std::vector<float> grid(25 * 50);
  grid[24 * 50 + 32] = 10;
  grid[1 * 50 + 0] = INFINITY;
  EXPECT_EQ(d.grid, grid);
  EXPECT_EQ(d.heads, (std::vector<float>{INFINITY, 0, 0, 0, 0, 2, 0, 0}));
  ASSERT_EQ(d.worst.size(), 2);
  EXPECT_TRUE(std::isnan(d.worst[0].actual));
  const auto [row, column, value, wanted, error] = d.worst[1];
  EXPECT_EQ(std::tuple(row, column, value, wanted, error), std::tuple(99, 130, 6, 1, 10));
}

TEST(CacheRows, AreThoseThatChanged) {
  const Values before{1, 1, 2, 2, NAN, 3}, after{1, 1, 2, 9, NAN, 3, 0, 0, 0, 5, 6, 0};
  const CacheRows rows = cache_rows(before, after, 2, {3, 4});
  EXPECT_EQ(rows.rows, 6);
  EXPECT_EQ(rows.written, (std::vector<RowRun>{{1, 2}, {4, 6}}));
}

TEST(DetailKeeper, KeepsEachNamesFirstDivergenceAndWorstPassWithinItsCap) {
  const TensorId wrong{0, Stage::attn}, right{1, Stage::attn};
  DetailKeeper keeper;
  for (int moment = 999; moment >= 0; --moment) {
    keeper.offer({moment, wrong, Measured::diverged, 50}, [] { return Detail(); });
    keeper.offer({moment, right, Measured::pass, moment == 700 ? 2.0f : 1.0f}, [] { return Detail(); });
  }
  const std::vector<Detail> kept = std::move(keeper).take();
  ASSERT_EQ(kept.size(), DetailKeeper::kMostRepeats + 2);
  for (size_t i = 0; i + 1 < kept.size(); ++i) EXPECT_EQ(kept[i].moment, i);
  EXPECT_EQ(std::pair(kept.back().id, kept.back().moment), std::pair(right, 700));
}

}  // namespace
}  // namespace firstdiff
