// Types, tensors, JSON and text.
#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/json.h"
#include "core/suggest.h"
#include "core/text.h"
#include "tests/core/edit.h"
#include "tests/support/oracle.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

uint64_t bits(double value) { return std::bit_cast<uint64_t>(value); }

double rounded(DType dtype, double value) {
  round_to(dtype, {&value, 1});
  return value;
}

// The value of every 16-bit pattern, in order.
std::vector<double> all_values(DType dtype) {
  std::vector<uint16_t> patterns(0x10000);
  for (size_t i = 0; i < patterns.size(); ++i) patterns[i] = i;
  return TensorView{dtype, {0x10000}, std::as_bytes(std::span(patterns))}.values();
}

TEST(Decode, QuantisedBlocksAreBitExactAtAnyAlignment) {
  const std::map<std::string, DType> types{
      {"Q4_0", DType::q4_0}, {"Q4_1", DType::q4_1}, {"Q5_0", DType::q5_0}, {"Q5_1", DType::q5_1},
      {"Q8_0", DType::q8_0}, {"Q4_K", DType::q4_k}, {"Q5_K", DType::q5_k}, {"Q6_K", DType::q6_k}};
  const auto file = fixtures_dir() / "oracles/quant_blocks.h5";
  for (const auto& [name, dtype] : types) {
    const std::vector<double> stored = read_dataset(file, name + "/blocks");
    const std::vector<double> expected = read_dataset(file, name + "/values");
    ASSERT_EQ(byte_size(dtype, std::ssize(expected)), std::ssize(stored)) << name;
    for (const size_t offset : {0, 1}) {
      std::vector<uint8_t> bytes(offset);
      bytes.insert(bytes.end(), stored.begin(), stored.end());
      std::vector<double> values(expected.size());
      decode(dtype, std::as_bytes(std::span(bytes)).subspan(offset), values);
      for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(bits(values[i]), bits(expected[i])) << name << i;
    }
  }
}

TEST(Decode, SixteenBitValuesFollowTheirDefinition) {
  for (const auto& [dtype, fraction_bits] : {std::pair(DType::f16, 10), std::pair(DType::bf16, 7)}) {
    const std::vector<double> values = all_values(dtype);
    const int one = 1 << fraction_bits, top = 0x7fff / one, bias = top / 2;
    for (int i = 0; i < 0x8000; ++i) {
      const int exponent = i / one, fraction = i % one;
      if (exponent == top && fraction != 0) {
        ASSERT_TRUE(std::isnan(values[i]));
        continue;
      }
      const double finite =
          std::ldexp(fraction + (exponent ? one : 0), std::max(exponent, 1) - bias - fraction_bits);
      const double expected = exponent == top ? kInfinity : finite;
      ASSERT_EQ(bits(values[i]), bits(expected)) << i;
      ASSERT_EQ(bits(values[i + 0x8000]), bits(-expected)) << i;
    }
  }
}

TEST(Decode, RefusesPartBlocksAndShortInput) {
  const std::vector<std::byte> bytes(34);
  std::vector<double> out(64);
  EXPECT_THROW(decode(DType::q8_0, bytes, out), std::invalid_argument);
  EXPECT_THROW(decode(DType::q8_0, bytes, std::span(out).first(31)), std::invalid_argument);
  EXPECT_THROW(round_to(DType::q8_0, out), std::invalid_argument);
}

// One double to either side of a tie is where rounding through float32 would go wrong.
TEST(Round, EveryTieGoesToEvenAndItsNeighboursToTheNearest) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const std::vector<double> grid = all_values(dtype);
    std::vector<double> inputs, expected;
    for (size_t i = 0; grid[i] != kInfinity; ++i) {
      const double low = grid[i], high = grid[i + 1];
      const double tie = low + (high == kInfinity ? low - grid[i - 1] : high - low) / 2;
      for (const double s : {1.0, -1.0}) {
        inputs.insert(inputs.end(),
                      {s * low, s * std::nextafter(tie, 0), s * tie, s * std::nextafter(tie, high)});
        expected.insert(expected.end(), {s * low, s * low, s * (i % 2 ? high : low), s * high});
      }
    }
    const std::vector<double> stored =
        Tensor::from_values(dtype, {std::ssize(inputs)}, inputs).view().values();
    round_to(dtype, inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      ASSERT_EQ(bits(inputs[i]), bits(expected[i])) << info(dtype).name << " " << i;
      ASSERT_EQ(bits(stored[i]), bits(expected[i])) << info(dtype).name << " " << i;
    }
  }
}

TEST(Round, Float32AtTiesSubnormalsAndOverflow) {
  const double most = std::numeric_limits<float>::max();
  const std::pair<double, double> cases[] = {
      {1 + 0x1p-24, 1},       {1 + 0x3p-24, 1 + 0x1p-22}, {1 + 0x1p-24 + 0x1p-52, 1 + 0x1p-23},
      {0x1p-150, 0},          {0x3p-150, 0x1p-148},       {0x1.01p-150, 0x1p-149},
      {most + 0x1p102, most}, {most + 0x1p103, kInfinity}};
  for (const auto& [value, expected] : cases) EXPECT_EQ(rounded(DType::f32, value), expected) << value;
  EXPECT_EQ(rounded(DType::f64, 0.1), 0.1);
}

TEST(Round, ExtremesKeepTheirSignAndNanSurvives) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    std::vector<double> values{1.7e308, -kInfinity, -5e-324, std::nan("")};
    const std::vector<double> stored = Tensor::from_values(dtype, {4}, values).view().values();
    round_to(dtype, values);
    for (const auto& result : {values, stored}) {
      EXPECT_THAT(result, ElementsAre(kInfinity, -kInfinity, 0, testing::IsNan()));
      EXPECT_TRUE(std::signbit(result[2]));
    }
  }
}

TEST(DType, SpellingsAndContainment) {
  for (const char* name : {"bf16", "BF16", "bfloat16", "torch.bfloat16"})
    EXPECT_EQ(parse_float_type(name), DType::bf16);
  EXPECT_EQ(parse_float_type("half"), DType::f16);
  EXPECT_EQ(parse_float_type("fp32"), DType::f32);
  EXPECT_EQ(parse_float_type("q4_0"), std::nullopt);
  EXPECT_TRUE(holds(DType::f32, DType::bf16) && holds(DType::f32, DType::q4_k) &&
              holds(DType::f64, DType::f32));
  EXPECT_FALSE(holds(DType::bf16, DType::f16) || holds(DType::f16, DType::bf16) ||
               holds(DType::f32, DType::f64));
}

TEST(Tensor, SlicesRows) {
  const Tensor tensor = Tensor::from_values(DType::bf16, {3, 2}, std::vector<double>{1, 2, 3, 4, 5, 6});
  const Tensor tail = Tensor::copy_of(tensor.view().slice_rows(1, 2));
  EXPECT_EQ(to_string(tail.shape), "[2, 2]");
  EXPECT_THAT(tail.view().values(), ElementsAre(3, 4, 5, 6));
  EXPECT_EQ(tensor.view().slice_rows(3, 0).row_elements(), 2);
  EXPECT_THROW(tensor.view().slice_rows(2, 2), std::out_of_range);
  EXPECT_THROW(Tensor::from_values(DType::f32, {2}, {}), std::invalid_argument);
}

TEST(Json, TakesAByteOrderMarkAndComments) {
  EXPECT_EQ(parse_json("\xef\xbb\xbf{// note\r\n\"a\": /* one */ 1}", "here").dump(), R"({"a":1})");
}

TEST(Json, SaysWhereItIsWrong) {
  const auto error = [](const std::string& text) { return input_error([&] { parse_json(text, "here"); }); };
  EXPECT_THAT(error("{\n\"a\": \x1b}"), StartsWith("here: not valid JSON: parse error at line 2"));
  EXPECT_THAT(error("1e999"), HasSubstr("overflow"));
  EXPECT_THAT(error(""), StartsWith("here: not valid JSON"));
  EXPECT_EQ(error(std::string(100000, '[')), "here: JSON is nested more than 64 deep");
  std::string many = "[";
  for (int i = 0; i < 1'500'000; ++i) many += "0,";
  EXPECT_EQ(error(many + "0]"), "here: JSON has more than 1500000 values");
}

TEST(Json, AMisspeltKeyGetsASuggestion) {
  const auto error = [](const char* text) {
    return input_error([&] { require_keys(parse_json(text, ""), {"steps", "engine"}, "here"); });
  };
  EXPECT_EQ(error(R"({"steps": 1})"), "no error");
  EXPECT_EQ(error(R"({"setps": 1})"), "here: unknown key 'setps'; did you mean 'steps'?");
  EXPECT_EQ(error("[]"), "here: expected an object, not array");
  EXPECT_EQ(suggest("banana", {"steps", "engine"}), "");
}

TEST(Text, EscapesControlsAndKeepsAccents) {
  EXPECT_EQ(printable("modèle\n\x1b\x7f\xc2\x9b\xff"), R"(modèle\x0a\x1b\x7f\xc2\x9b\xff)");
  EXPECT_EQ(printable("abcdef", 3), "abc...");
}

TEST(TempDir, IsRemovedWithItsContent) {
  std::filesystem::path path;
  {
    const TempDir dir;
    path = dir.path();
    write_file(path / "file", "content");
  }
  EXPECT_FALSE(std::filesystem::exists(path));
  EXPECT_THAT(input_error([&] { const TempDir inside(path); }), HasSubstr("cannot make a folder here"));
}

}  // namespace
}  // namespace firstdiff::test
