// The bounds for quantised weights. tests/python/test_quantised.py tries them on llama.cpp's own quantisers.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "harness/compare/weight_bound.h"

namespace firstdiff::test {
namespace {

constexpr int kRows = 32, kColumns = 1024;

Weight matrix_of(DType stored, Parameters values) {
  return {.shape = {kRows, kColumns}, .stored = stored, .small = std::move(values)};
}

Parameters normal_values() {
  std::mt19937 random(1);
  std::normal_distribution<double> normal(0, 0.05);
  Parameters values(size_t{kRows} * kColumns);
  for (double& value : values) value = normal(random);
  return values;
}

// Rounds each block to `levels` on either side of zero. If `favour` is set, the scale is then fitted to the
// block's first element, as an importance matrix can have it.
Parameters quantised(Parameters values, double levels, bool favour = false) {
  for (size_t first = 0; first < values.size(); first += 32) {
    const auto block = std::span(values).subspan(first, 32);
    const double step = std::abs(std::ranges::max(block, {}, [](double v) { return std::abs(v); })) / levels;
    if (step == 0) continue;
    const double code = std::round(block[0] / step), scale = favour && code != 0 ? block[0] / code : step;
    for (double& value : block) value = scale * std::round(value / step);
  }
  return values;
}

struct Ruin {
  int first_row, rows, first_column, columns;
  double factor;

  Parameters operator()(Parameters values) const {
    for (int r = first_row; r < first_row + rows; ++r) {
      for (int c = first_column; c < first_column + columns; ++c) values[r * kColumns + c] *= factor;
    }
    return values;
  }
};

TEST(QuantisedWeights, PassWhenTheirScalesFavourAColumn) {
  const Parameters source = normal_values();
  for (const bool favour : {false, true}) {
    const Weight b = matrix_of(DType::q4_0, quantised(source, 8, favour));
    EXPECT_TRUE(weight_gap(b, matrix_of(DType::f32, source)).passes()) << favour;
    EXPECT_TRUE(weight_gap(b, matrix_of(DType::q8_0, quantised(source, 127))).passes()) << favour;
  }
}

TEST(QuantisedWeights, NeverPassWithARuinedPartInEitherFile) {
  const Parameters source = normal_values();
  const Weight right = matrix_of(DType::q4_0, quantised(source, 8)), exact = matrix_of(DType::f32, source);
  for (const auto& [ruin, part] : {std::pair(Ruin{5, 1, 64, 32, 1e4}, "row 5, block 2"),
                                   {Ruin{5, 1, 64, 32, 0}, "row 5, block 2"},
                                   {Ruin{5, 1, 64, 32, -1}, "row 5, block 2"},
                                   {Ruin{5, 1, 0, kColumns, 0.5}, "row 5"},
                                   {Ruin{0, kRows, 7, 1, 0}, "column 7"}}) {
    const Weight wrong = matrix_of(DType::q4_0, quantised(ruin(source), 8));
    EXPECT_EQ(weight_gap(wrong, exact).worst_part, part);
    EXPECT_FALSE(weight_gap(wrong, exact).passes()) << part;
    EXPECT_FALSE(weight_gap(wrong, right).passes()) << part;
    EXPECT_FALSE(weight_gap(right, wrong).passes()) << part;
    EXPECT_FALSE(weight_gap(right, matrix_of(DType::f32, ruin(source))).passes()) << part;
  }
}

}  // namespace
}  // namespace firstdiff::test
