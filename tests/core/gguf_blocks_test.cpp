// GGUF's quantised types, with no need of llama.cpp. tests/llama/codecs_test.cpp compares them with ggml
// itself.
#include "tests/core/gguf_blocks.h"

#include <gtest/gtest.h>

#include <numeric>
#include <set>

#include "core/quantised/quantisation.h"

namespace firstdiff::test {
namespace {

// Of the first seeded blocks, which are enough to meet every level.
std::vector<QuantisedValue> seeded_factors(DType dtype) {
  std::vector<QuantisedValue> factors(8192);
  take_blocks_apart(dtype, seeded_blocks(dtype), factors);
  return factors;
}

TEST(GgufBlocks, DecodeAsGgmlDoesAtAnyAlignment) {
  ASSERT_EQ(kGgufTypes.size(), kDTypeCount - 5U);  // all but the four wide floats and f8_e5m2
  for (const GgufType& type : kGgufTypes) {
    std::vector<std::byte> bytes = seeded_blocks(type.dtype);
    bytes.insert(bytes.begin(), std::byte{});
    EXPECT_EQ(hash_of(decoded(type.dtype, std::span(bytes).subspan(1))), type.hash) << info(type.dtype).name;
  }
}

TEST(GgufBlocks, FactorsMultiplyOutToTheValues) {
  for (const GgufType& type : kGgufTypes) {
    const std::vector<QuantisedValue> factors = seeded_factors(type.dtype);
    const std::vector<double> values = decoded(type.dtype, seeded_blocks(type.dtype));
    for (size_t i = 0; i < factors.size(); ++i) {
      // The factors are exact, and the value has been rounded to float32.
      const double rounded = static_cast<float>(factors[i].value());
      if (std::isnan(values[i]) && std::isnan(rounded)) continue;
      ASSERT_EQ(rounded, values[i]) << info(type.dtype).name << ", value " << i;
    }
  }
}

TEST(GgufBlocks, HaveTheLevelsThatTheirQuantisationStates) {
  for (const GgufType& type : kGgufTypes) {
    std::set<double> met;
    for (const QuantisedValue& factors : seeded_factors(type.dtype)) {
      if (!std::isnan(factors.level)) met.insert(factors.level);
    }
    if (type.dtype == DType::tq2_0) met.erase(2);  // a ternary type's fourth code, which no quantiser writes
    EXPECT_EQ(std::vector(met.begin(), met.end()), quantisation_of(type.dtype)->levels)
        << info(type.dtype).name;
  }
}

TEST(GgufBlocks, HaveTheGroupsAndOffsetsThatTheirQuantisationStates) {
  for (const GgufType& type : kGgufTypes) {
    const std::vector<QuantisedValue> factors = seeded_factors(type.dtype);
    size_t group = 0;  // the largest that divides each place where a scale or an offset changes
    for (size_t i = 1; i < factors.size(); ++i) {
      if (bits_of(factors[i].scale) != bits_of(factors[i - 1].scale) ||
          bits_of(factors[i].offset) != bits_of(factors[i - 1].offset))
        group = std::gcd(group, i);
    }
    const Quantisation& stated = *quantisation_of(type.dtype);
    EXPECT_EQ(group, stated.group) << stated.name;
    const auto has_offset = [](const QuantisedValue& each) { return each.offset != 0; };
    EXPECT_EQ(std::ranges::any_of(factors, has_offset), stated.has_offsets) << stated.name;
  }
}

}  // namespace
}  // namespace firstdiff::test
