// Decode's fused operations, against the same ones launched apart.
#include <gmock/gmock.h>

#include <cmath>

#include "optimized/kernels/sequel.h"
#include "optimized/memory/weights.h"
#include "optimized/sim/launch_log.h"
#include "tests/engine/changed_preset.h"
#include "tests/engine/device_values.h"
#include "tests/engine/rig.h"

namespace firstdiff::test {
namespace {

// An operation that launches nothing.
struct Spacer {};

void enqueue(const Spacer& /*params*/, const gpu::Device& /*device*/) {}

void keep_apart(gpu::Plan& plan) {
  std::vector<gpu::Operation> spaced;
  for (const gpu::Operation& operation : plan.operations) {
    spaced.insert(spaced.end(), {operation, gpu::Operation::of(operation.layer, "spacer", Spacer{})});
  }
  plan.operations = spaced;
}

struct DecodeStep {
  Tensors tensors;
  Tokens generated;
  size_t launches = 0;
};

// After 64 tokens, attention has two shares.
DecodeStep decode_with(const EngineConfig& config, const gpu::Hooks& hooks, int prompt) {
  const Rig rig = start(config, hooks);
  rig.eval(1, some_tokens(prompt));
  DecodeStep step{rig.step(1, {5}), rig.generate(some_tokens(1), 3).tokens};
  sim::LaunchLog log;
  rig.eval(1, {6});
  step.launches = log.take().size();
  return step;
}

void expect_fused(const EngineConfig& config, int prompt, size_t saved) {
  const DecodeStep fused = decode_with(config, {}, prompt), apart = decode_with(config, {keep_apart}, prompt);
  EXPECT_THAT(differing(apart.tensors, fused.tensors), testing::IsEmpty());
  EXPECT_EQ(fused.generated, apart.generated);
  EXPECT_EQ(fused.launches + saved, apart.launches);
}

TEST(EngineFusion, ConvAndArgmaxSaveALaunchEachAndChangeNoBit) {
  for (const auto& [preset, convs] : std::map<std::string, int>{
           {"tiny:qwen3_5", 4}, {"tiny:granitemoehybrid", 3}, {"tiny:lfm2", 3}, {"tiny:kimi_linear", 3}}) {
    SCOPED_TRACE(preset);
    expect_fused(settings(preset), 2, convs + 1);
  }
}

TEST(EngineFusion, RopeSavesALaunchAndChangesNoBit) {
  const TempDir folder;
  write_changed_preset(
      "tiny:qwen3",
      R"({"num_hidden_layers": 1, "head_dim": 64, "num_attention_heads": 10, "num_key_value_heads": 2})",
      folder.path());
  EngineConfig config = settings(folder.path());
  config.context = 80;
  expect_fused(config, 64, 2);
  config.options["kv_cache"] = "q8_0";
  expect_fused(config, 64, 2);
}

// The product is made to give `logits`, in several blocks. Each case finds the tally as the one before left
// it.
TEST(EngineFusion, TheHeadTakesTheFirstLargestAndSkipsNaN) {
  constexpr int kWidth = 2000, kColumns = 16;
  const gpu::Device device;
  gpu::Weights weights(device);
  const Tensor ones =
      Tensor::from_values(DType::f32, {kWidth, kColumns}, std::vector<double>(kWidth * kColumns, 1));
  const gpu::Buffer x = to_device(device, std::vector<float>(kColumns, 1.0f / kColumns));
  const gpu::Buffer y(kWidth * sizeof(float)), chosen(sizeof(int32_t));
  const gpu::Buffer tally = to_device(device, std::vector<float>(sizeof(gpu::ArgmaxTally) / sizeof(float)));
  const auto choose = [&](float usual, const std::map<int, float>& others) {
    std::vector<float> logits(kWidth, usual);
    for (const auto& [column, value] : others) logits[column] = value;
    const gpu::Buffer factors = to_device(device, logits);
    const gpu::Projection head{.weight = weights.matrix(ones.view()),
                               .input = {x.data()},
                               .out = {.buffer = {y.data()}},
                               .factors = factors.as<float>()};
    const gpu::Argmax argmax{1, kWidth, head.out.buffer, chosen.as<int32_t>(), tally.as<gpu::ArgmaxTally>()};
    sim::LaunchLog log;
    gpu::enqueue(gpu::MatVecAndSequel{{{}, 1, {head}}, {.projection = 0, .argmax = argmax}}, device);
    const double token = to_host<int32_t>(device, chosen).at(0);
    EXPECT_GT(log.take().at(0).blocks, 1);
    return token;
  };
  EXPECT_EQ(choose(-1, {{0, NAN}, {701, 2}, {702, 2}, {kWidth - 1, 2}}), 701);
  EXPECT_EQ(choose(-3, {{5, -2}, {kWidth - 1, -1}}), kWidth - 1);
  EXPECT_EQ(choose(-1, {{9, -0.0f}, {1500, 0.0f}}), 9);
  EXPECT_EQ(choose(NAN, {}), gpu::kNoToken);
  EXPECT_EQ(choose(NAN, {{1234, -INFINITY}}), 1234);
}

}  // namespace
}  // namespace firstdiff::test
