// Single kernels, at sizes and in types that no tiny model has.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "optimized/kernels/argmax.h"
#include "optimized/kernels/experts.h"
#include "optimized/kernels/gather.h"
#include "optimized/kernels/matvec.h"
#include "optimized/memory/weights.h"
#include "tests/engine/device_values.h"
#include "tests/support/oracle.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

const std::map<std::string, DType> kBlockTypes{
    {"Q4_0", DType::q4_0}, {"Q4_1", DType::q4_1}, {"Q5_0", DType::q5_0}, {"Q5_1", DType::q5_1},
    {"Q8_0", DType::q8_0}, {"Q4_K", DType::q4_k}, {"Q5_K", DType::q5_k}, {"Q6_K", DType::q6_k}};

std::vector<double> block_data(const std::string& name) {
  return read_dataset(fixtures_dir() / "oracles" / "quant_blocks.h5", name);
}

// The parameter says whether the tuned kernels are on.
class Kernels : public testing::TestWithParam<bool> {};

TEST_P(Kernels, DecodeEveryBlockTypeExactly) {
  const gpu::Device device({.tuned = GetParam()});
  for (const auto& [name, type] : kBlockTypes) {
    const std::vector<double> blocks = block_data(name + "/blocks");
    const std::vector<double> wanted = block_data(name + "/values");
    const std::vector<uint8_t> bytes(blocks.begin(), blocks.end());
    const int rows = 2, columns = static_cast<int>(wanted.size()) / rows;
    gpu::Weights weights(device);
    const gpu::Matrix matrix = weights.matrix({type, {rows, columns}, std::as_bytes(std::span(bytes))});

    const gpu::Buffer decoded(wanted.size() * sizeof(float));
    enqueue(gpu::Gather{{.rows = rows}, matrix, {.buffer = {decoded.data(), columns}}}, device);
    EXPECT_EQ(to_host(device, decoded), wanted) << name;

    // A unit vector picks out one column, with no rounding.
    for (int column = 0; column < columns; column += 29) {
      std::vector<float> unit(columns);
      unit[column] = 1;
      const gpu::Buffer x = to_device(device, unit), y(rows * sizeof(float));
      enqueue(gpu::MatVec{{}, 1, {{.weight = matrix, .input = {x.data()}, .out = {.buffer = {y.data()}}}}},
              device);
      EXPECT_THAT(to_host(device, y), testing::ElementsAre(wanted[column], wanted[columns + column])) << name;
    }
  }
}

// A few rows of the real widths, and more rows than the partial sums of one block for each multiprocessor.
TEST_P(Kernels, MultiplyQuantisedMatricesOfAnyShape) {
  const gpu::Device device({.tuned = GetParam()});
  std::mt19937 random(1);
  for (const auto& [name, type] : kBlockTypes) {
    const std::vector<double> numbers = block_data(name + "/blocks");
    const std::vector<uint8_t> blocks(numbers.begin(), numbers.end());
    const int size = info(type).block_bytes, unit = info(type).block_elements;
    std::vector<std::pair<int, int>> shapes{{1, unit}, {7, 3 * unit}, {37, 2560}, {5, 27648}};
    if (type == DType::q4_0) shapes.emplace_back(70001, unit);
    for (const auto& [rows, columns] : shapes) {
      std::vector<uint8_t> bytes;
      for (int i = 0; i < rows * columns / unit; ++i) {
        const uint8_t* block = &blocks[random() % (blocks.size() / size) * size];
        bytes.insert(bytes.end(), block, block + size);
      }
      const TensorView stored{type, {rows, columns}, std::as_bytes(std::span(bytes))};
      std::vector<float> input(columns);
      for (float& x : input) x = std::normal_distribution<float>()(random);
      gpu::Weights weights(device);
      const gpu::Buffer x = to_device(device, input), y(rows * sizeof(float));
      const gpu::Projection product{
          .weight = weights.matrix(stored), .input = {x.data()}, .out = {.buffer = {y.data()}}};
      enqueue(gpu::MatVec{{}, 1, {product}}, device);

      const std::vector<double> w = stored.values(), got = to_host(device, y);
      int wrong = 0;
      for (int row = 0; row < rows; ++row) {
        double sum = 0, squares = 0;
        for (int i = 0; i < columns; ++i) {
          const double term = w[row * columns + i] * input[i];
          sum += term;
          squares += term * term;
        }
        wrong += !(std::abs(got[row] - sum) <= 1e-5 * std::sqrt(squares));
      }
      EXPECT_EQ(wrong, 0) << name << " " << rows << " x " << columns;
    }
  }
}

TEST_P(Kernels, MultiplyRowsOfAnyLengthInEachFloatType) {
  const gpu::Device device({.tuned = GetParam()});
  for (const DType type : {DType::f32, DType::f16, DType::bf16}) {
    for (const int columns : {1, 31, 32, 33, 264, 272, 27648, 49152}) {
      const int rows = 3;
      std::vector<double> w(rows * columns), wanted(rows);
      std::vector<float> input(columns);
      for (int i = 0; i < rows * columns; ++i) {  // small integers, so every sum is exact
        w[i] = i % 13 - 6;
        input[i % columns] = static_cast<float>(i % columns % 5 - 2);
        wanted[i / columns] += w[i] * input[i % columns];
      }
      const Tensor stored = Tensor::from_values(type, {rows, columns}, w);
      gpu::Weights weights(device);
      const gpu::Buffer x = to_device(device, input), y(rows * sizeof(float));
      const gpu::Projection product{
          .weight = weights.matrix(stored.view()), .input = {x.data()}, .out = {.buffer = {y.data()}}};
      enqueue(gpu::MatVec{{}, 1, {product}}, device);
      EXPECT_EQ(to_host(device, y), wanted) << info(type).name << " " << columns;
    }
  }
}

TEST_P(Kernels, ArgmaxTakesTheFirstLargestAndSkipsNaN) {
  constexpr int kWidth = 248320;
  std::vector<float> logits(2 * kWidth, NAN);
  std::fill_n(logits.begin() + 1, kWidth - 1, -1.0f);
  logits[200001] = logits[200704] = logits[kWidth - 1] = 2;
  const gpu::Device device({.tuned = GetParam()});
  const gpu::Buffer x = to_device(device, logits), chosen(2 * sizeof(int32_t));
  enqueue(gpu::Argmax{2, kWidth, {x.data(), kWidth}, chosen.as<int32_t>()}, device);
  EXPECT_THAT(to_host<int32_t>(device, chosen), testing::ElementsAre(200001, gpu::kNoToken));
}

TEST(EngineKernels, RouteTakesTheEarlierOfEqualExpertsAndValidOnesAfterNaN) {
  const gpu::Device device;
  const gpu::Buffer logits = to_device(device, {1, 3, 3, 3, 0, NAN, 2, NAN});
  const gpu::Buffer experts(4 * sizeof(int)), weights(4 * sizeof(float)), dense(8 * sizeof(float));
  const gpu::Picks picks{2, 2, experts.as<int>(), weights.as<float>()};
  enqueue(gpu::Route{picks, 4, {logits.data(), 4}, {.buffer = {dense.data(), 4}}}, device);
  EXPECT_THAT(to_host<int>(device, experts), testing::ElementsAre(1, 2, 1, 3));
  EXPECT_THAT(to_host(device, dense),
              testing::ElementsAre(0, 0.5, 0.5, 0, 0, testing::IsNan(), 0, testing::IsNan()));
}

INSTANTIATE_TEST_SUITE_P(Engine, Kernels, testing::Bool(),
                         [](const auto& each) { return each.param ? "tuned" : "general"; });

}  // namespace
}  // namespace firstdiff::test
