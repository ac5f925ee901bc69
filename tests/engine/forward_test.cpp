// The arithmetic of a forward pass, and its taps.
#include <gmock/gmock.h>

#include <algorithm>

#include "core/error.h"
#include "optimized/kernels/argmax.h"
#include "optimized/kernels/gather.h"
#include "optimized/kernels/matvec.h"
#include "optimized/memory/weights.h"
#include "optimized/sim/order.h"
#include "tests/engine/rig.h"
#include "tests/support/oracle.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using testing::IsEmpty;

constexpr double kOracleTolerance = 5e-4;

class Oracles : public testing::TestWithParam<Oracle> {};

TEST_P(Oracles, MatchInTwoPrefillsAndDecodeSteps) {
  const auto expected = [](const std::string& name) { return read_dataset(GetParam().expected, name); };
  const std::vector<double> ids = expected("tokens");
  EngineConfig config = settings(GetParam().model, DType::f32);
  config.context = static_cast<int>(ids.size());
  const Rig rig = start(config);

  int done = 0;
  for (const int length : {74, 2, 1, 1, 1, 1}) {
    const Tensors got = rig.eval(1, Tokens(ids.begin() + done, ids.begin() + done + length));
    done += length;
    for (const auto& [id, tensor] : got) {
      if (id != kLogits && id.stage != Stage::output) continue;
      const auto all = expected(id == kLogits ? "logits" : "layer_out/" + std::to_string(id.layer));
      const std::vector<double> values = tensor.view().values();
      const auto wanted = std::span(all).first(done * tensor.view().row_elements()).last(values.size());
      EXPECT_LT(largest_gap(values, wanted), kOracleTolerance) << name_of(id) << " after " << done;
    }
    ASSERT_TRUE(got.contains(kLogits));
  }

  const std::map<Stage, std::string> datasets{{Stage::k_cache, "k"},
                                              {Stage::v_cache, "v"},
                                              {Stage::conv_state, "conv"},
                                              {Stage::shift_state, "shift"},
                                              {Stage::recurrent_state, "recurrent"}};
  for (const auto& [id, tensor] : rig.states(1)) {
    const auto wanted = expected("state/" + std::to_string(id.layer) + "/" + datasets.at(id.stage));
    EXPECT_LT(largest_gap(tensor.view().values(), wanted), kOracleTolerance) << name_of(id);
  }
}

INSTANTIATE_TEST_SUITE_P(Engine, Oracles, testing::ValuesIn(oracles()),
                         [](const auto& each) { return each.param.name; });

gpu::Buffer to_device(const gpu::Device& device, const std::vector<float>& values) {
  gpu::Buffer buffer(values.size() * sizeof(float));
  device.upload(buffer.data(), values.data(), buffer.size());
  return buffer;
}

template <class T = float>
std::vector<double> to_host(const gpu::Device& device, const gpu::Buffer& buffer) {
  std::vector<T> values(buffer.size() / sizeof(T));
  device.download(values.data(), buffer.data(), buffer.size());
  return {values.begin(), values.end()};
}

TEST(EngineKernels, DecodeEveryBlockTypeExactly) {
  const std::map<std::string, DType> types{
      {"Q4_0", DType::q4_0}, {"Q4_1", DType::q4_1}, {"Q5_0", DType::q5_0}, {"Q5_1", DType::q5_1},
      {"Q8_0", DType::q8_0}, {"Q4_K", DType::q4_k}, {"Q5_K", DType::q5_k}, {"Q6_K", DType::q6_k}};
  const auto file = fixtures_dir() / "oracles" / "quant_blocks.h5";
  const gpu::Device device;
  for (const auto& [name, type] : types) {
    const std::vector<double> blocks = read_dataset(file, name + "/blocks");
    const std::vector<double> wanted = read_dataset(file, name + "/values");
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

TEST(EngineKernels, MultiplyRowsOfAnyLengthInEachFloatType) {
  const gpu::Device device;
  for (const DType type : {DType::f32, DType::f16, DType::bf16}) {
    for (const int columns : {1, 31, 32, 33, 264, 27648}) {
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

TEST(EngineKernels, ArgmaxTakesTheFirstLargestAndSkipsNaN) {
  constexpr int kWidth = 248320;
  std::vector<float> logits(2 * kWidth, NAN);
  std::fill_n(logits.begin() + 1, kWidth - 1, -1.0f);
  logits[200001] = logits[200704] = logits[kWidth - 1] = 2;
  const gpu::Device device;
  const gpu::Buffer x = to_device(device, logits), chosen(2 * sizeof(int32_t));
  enqueue(gpu::Argmax{2, kWidth, {x.data(), kWidth}, chosen.as<int32_t>()}, device);
  EXPECT_THAT(to_host<int32_t>(device, chosen), testing::ElementsAre(200001, gpu::kNoToken));
}

TEST(EngineForward, AttentionSplitAcrossBlocksAgreesWithPrefill) {
  EngineConfig config = settings(oracle("llama3_rope").model, DType::f32);
  config.context = 400;
  config.taps = false;
  const Rig rig = start(config);
  const Tokens tokens = some_tokens(258);
  const auto wanted = rig.eval(0, tokens).at(kLogits).view().values();
  rig.apply({.kind = OpKind::rollback, .count = 3});
  rig.eval(0, {tokens[255]});  // two full shares
  rig.eval(0, {tokens[256]});  // and a third of one position
  EXPECT_LT(largest_gap(rig.eval(0, {tokens[257]}).at(kLogits).view().values(), wanted), kOracleTolerance);
}

TEST(EngineForward, DecodeIsOnePlanOfFewLaunches) {
  for (const std::string& name : kOneModelPerMixer) {
    std::map<int, int> launches;
    const auto count = [&](gpu::Plan& plan) {
      for (const auto& operation : plan.operations)
        launches[operation.layer] += plan.kind == gpu::PlanKind::decode;
    };
    const Rig rig = start(settings(name), {count});
    for (const int seq : {0, 2, 0}) rig.eval(seq, {5});
    for (const auto& [layer, number] : launches) {
      EXPECT_EQ(number, layer == kNoLayer ? 3 : name == "tiny:rwkv6qwen2" ? 8 : 6) << name << " " << layer;
    }
  }
}

TEST(EngineForward, RefusesFloat64BeforeReadingTheModel) {
  EXPECT_THAT([] { gpu::open_model(settings("missing", DType::f64)); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("bf16, f16 or f32")));
}

struct Variant {
  std::string name, model;
  DType precision;
};

std::vector<Variant> variants() {
  const std::vector<std::string> families{"qwen3_5", "rwkv6qwen2", "qwen3", "qwen2", "llama"};
  const std::vector<DType> precisions{DType::bf16, DType::f16, DType::f32};
  std::vector<Variant> all;
  for (size_t f = 0; f < families.size(); ++f) {
    for (size_t p = 0; p < precisions.size(); ++p) {
      const std::string name = families[f] + "_" + std::string(info(precisions[p]).name);
      if (full() || p == f % precisions.size()) all.push_back({name, "tiny:" + families[f], precisions[p]});
    }
  }
  return all;
}

class Taps : public testing::TestWithParam<Variant> {
 protected:
  static std::vector<Tensors> run(bool taps) {
    EngineConfig config = settings(GetParam().model, GetParam().precision);
    config.taps = taps;
    const Rig rig = start(config);
    std::vector<Tensors> steps;
    for (const int length : {2, 5, 1, 1}) steps.push_back(rig.step(1, some_tokens(length, steps.size())));
    return steps;
  }
};

TEST_P(Taps, HaveEveryStageInItsShapeWithExactCopies) {
  const StageTable table(load_model(settings(GetParam().model).model));
  std::map<TensorId, std::vector<double>> copies;  // everything that a state has taken in, after any zeros
  for (const Tensors& step : run(true)) {
    ASSERT_EQ(step.size(), table.all().size());
    for (const StageInfo& stage : table.all()) {
      SCOPED_TRACE(name_of(stage.id));
      const Tensor& tensor = step.at(stage.id);
      const std::vector<double> values = tensor.view().values();
      EXPECT_EQ(tensor.dtype, stage.kind == StageKind::accumulated ? DType::f32 : GetParam().precision);
      EXPECT_EQ(Shape(tensor.shape.begin() + 1, tensor.shape.end()), stage.row);
      EXPECT_EQ(largest_gap(values, values), 0) << "not finite";
      if (!stage.source) continue;

      auto& wanted = copies.try_emplace(stage.id, stage.rows * stage.width()).first->second;
      if (!stage.is_state()) wanted.clear();
      std::ranges::copy(step.at(*stage.source).view().values(), std::back_inserter(wanted));
      if (stage.kind == StageKind::window)
        wanted.erase(wanted.begin(), wanted.end() - stage.rows * stage.width());
      EXPECT_EQ(values, wanted);
    }
  }
}

TEST_P(Taps, ChangeNoBitAndNeitherDoesThreadOrder) {
  const std::vector<Tensors> tapped = run(true), untapped = run(false);
  sim::set_order(sim::Order{sim::Order::kReverse});
  const std::vector<Tensors> reversed = run(true);
  sim::set_order(std::nullopt);
  for (size_t i = 0; i < tapped.size(); ++i) {
    EXPECT_TRUE(untapped[i].contains(kLogits));
    EXPECT_FALSE(untapped[i].contains({0, Stage::output}));
    EXPECT_THAT(differing(untapped[i], tapped[i]), IsEmpty()) << "step " << i;
    EXPECT_THAT(differing(tapped[i], reversed[i]), IsEmpty()) << "step " << i;
  }
}

INSTANTIATE_TEST_SUITE_P(Engine, Taps, testing::ValuesIn(variants()),
                         [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace firstdiff::test
