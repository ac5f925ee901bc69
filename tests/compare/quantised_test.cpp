// The bounds for quantised weights. tests/python/test_quantised.py tries them on real quantisers.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "core/temp_dir.h"
#include "fixtures/models/presets.h"
#include "harness/compare/weights.h"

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

// Rounds each group of 64 to the nearest of four levels, which loses a third of it.
class TwoBits : public Codec {
 public:
  explicit TwoBits(const Parameters& values) {
    for (size_t first = 0; first < values.size(); first += kGroup) {
      const auto group = std::span(values).subspan(first, kGroup);
      const auto [low, high] = std::ranges::minmax(group);
      const double scale = (high - low) / 3;
      for (const double value : group) codes.push_back({std::round((value - low) / scale), scale, low});
    }
  }

  void decode(int64_t line, int64_t first, std::span<double> out) const override {
    for (size_t i = 0; i < out.size(); ++i) out[i] = codes[line * kColumns + first + i].value();
  }
  const Quantisation* quantisation() const override { return &quantisation_; }
  void take_apart(int64_t line, int64_t first, std::span<QuantisedValue> out) const override {
    std::copy_n(&codes[line * kColumns + first], out.size(), out.begin());
  }

  static constexpr int kGroup = 64;
  std::vector<QuantisedValue> codes;

 private:
  Quantisation quantisation_{"two bits", Quantisation::integers, whole_levels(0, 3), kGroup, 1, true};
};

TEST(QuantisedWeights, AtTwoBitsAGroupsScaleOffsetAndLevelsAreEachChecked) {
  const Weight exact = matrix_of(DType::f32, normal_values());
  const auto gap_after = [&](const std::function<void(QuantisedValue&)>& change) {
    const auto codec = std::make_shared<TwoBits>(exact.small);
    std::ranges::for_each(std::span(codec->codes).subspan(5 * kColumns + 128, TwoBits::kGroup), change);
    return weight_gap(
        {.shape = exact.shape, .stored = DType::f64, .matrix = {DType::f64, exact.shape, {}, codec}}, exact);
  };
  const WeightGap intact = gap_after([](QuantisedValue&) {});
  EXPECT_TRUE(intact.passes());
  EXPECT_EQ(intact.rounding, Rounding::nearest);
  EXPECT_GT(intact.relative_l2, 0.4);
  const std::vector<std::function<void(QuantisedValue&)>> changes{
      [](QuantisedValue& code) { code.scale *= 0.75; },
      [](QuantisedValue& code) { code.scale *= 1e4; },
      [](QuantisedValue& code) { code.scale = 0; },
      [](QuantisedValue& code) { code.offset += code.scale; },
      [](QuantisedValue& code) { code.level = 3 - code.level; },
      [](QuantisedValue& code) {
        code = {0, 0, 0};
      },
      [](QuantisedValue& code) {
        code = {0, 1e4, 0};
      }};
  for (size_t i = 0; i < changes.size(); ++i) {
    const WeightGap gap = gap_after(changes[i]);
    EXPECT_FALSE(gap.passes()) << i;
    EXPECT_TRUE(gap.worst_part.starts_with("row 5, ")) << i << ": " << gap.worst_part;
  }
}

TEST(QuantisedWeights, PresetsPassBesideTheirSourceAndReportTheirLoss) {
  struct Case {
    std::string source, format;
    double loss;  // of rounding normal values
  };
  for (const auto& [source, format, loss] : {Case{"tiny:qwen3", "fp8", 0.026},
                                             {"tiny:qwen3", "fp8-channel", 0.026},
                                             {"tiny:qwen3", "fp8-block", 0.026},
                                             {"tiny:gpt_oss", "mxfp4", 0.115}}) {
    const TempDir dir;
    models::write_preset(source, dir.path() / "a");
    models::write_preset(fmt::format("{}:{}", source, format), dir.path() / "b");
    const WeightsReport report = compare_weights(dir.path() / "a", dir.path() / "b",
                                                 [](const std::string& path) { return load_model(path); });
    EXPECT_EQ(report.verdict(), Verdict::pass) << to_terminal_text(report);
    EXPECT_GT(report.quantised.size(), 10) << format;
    for (const QuantisedWeight& weight : report.quantised) {
      EXPECT_NEAR(weight.gap.relative_l2 / loss, 1, 0.15) << format << " " << weight.name;
      EXPECT_EQ(weight.gap.rounding, Rounding::nearest) << format << " " << weight.name;
    }
  }
}

}  // namespace
}  // namespace firstdiff::test
