// What the products of experts and of batches launch, and that a batch keeps its sequences apart.
#include <gmock/gmock.h>

#include <algorithm>

#include "optimized/kernels/matvec.h"
#include "optimized/plan/lookahead.h"
#include "optimized/sim/launch_log.h"
#include "tests/engine/rig.h"

namespace firstdiff::test {
namespace {

// With and without a shared expert, biases, a gate and a latent space, and quantised.
TEST(Plans, AnExpertLayersPrefillMakesFewLaunchesAndNoWait) {
  const std::map<std::string, size_t> launches{{"tiny:qwen3_5_moe", 6},
                                               {"tiny:qwen3_5_moe:gguf", 6},
                                               {"tiny:gpt_oss:mxfp4", 6},
                                               {"tiny:deepseek_v3", 6},
                                               {"tiny:nemotron_h:latent", 8}};
  for (const auto& [preset, wanted] : launches) {
    for (const DType precision : {DType::bf16, DType::f32}) {
      sim::LaunchLog log(sim::LaunchLog::kDryRun);
      gpu::Plan plan;
      const Rig rig = start(settings(preset, precision), {[&](gpu::Plan& newest) { plan = newest; }});
      rig.eval(0, some_tokens(30));
      auto& all = plan.operations;
      all.erase(all.begin(), std::ranges::find(all, "router", &gpu::Operation::name));
      std::erase_if(all,
                    [layer = all.at(0).layer](const gpu::Operation& each) { return each.layer != layer; });

      log.take();
      const gpu::Device device;
      const gpu::Graph graph(device, [&] { plan.launch(device); });  // a capture refuses any wait
      graph.replay();
      device.synchronise();
      EXPECT_EQ(log.take().size(), wanted) << preset;
    }
  }
}

TEST(Plans, AProductAsksForTheStartOfEachBlockOfTheNext) {
  const sim::LaunchLog log(sim::LaunchLog::kDryRun);
  const gpu::Device device;
  const gpu::Buffer memory(16);
  const gpu::Projection up{.weight = {memory.data(), 5120, 9216, 2560, DType::bf16},
                           .input = {memory.data()}};
  const gpu::Lookahead ahead = first_reads(gpu::GatedMatVec{{}, up, up}.both(), 2, device);
  ASSERT_EQ(ahead.count, 2);
  for (const auto& stretch : std::span(ahead.stretches, 2)) {
    EXPECT_EQ(stretch.bytes, 9216 * 5120);
    EXPECT_EQ(stretch.block_bytes, 72 * 5120);  // the least number of whole groups that 132 blocks can share
  }

  gpu::Plan plan;
  const auto product = gpu::Operation::of(0, "first", gpu::MatVec{{}, 1, {up}});
  plan.operations = {product, gpu::Operation::of(0, "norm", gpu::RmsNorm{}),
                     gpu::Operation::of(0, "last", gpu::GatedMatVec{{}, up, up})};
  link_products(plan, device);
  EXPECT_EQ(plan.get<gpu::MatVec>(0, "first").next.count, 2);
  EXPECT_EQ(plan.get<gpu::GatedMatVec>(0, "last").next.count, 0);
}

class Batches : public testing::TestWithParam<std::string> {};

// Ten sequences are a step of eight and one of two. Their sums go in another order than one sequence's.
TEST_P(Batches, GiveEachSequenceWhatItGetsAlone) {
  EngineConfig config = settings(GetParam(), DType::f32);
  config.sequences = 10;
  const Rig alone = start(config), together = start(config);
  for (const int seq : {1, 8}) {
    for (const Rig* rig : {&alone, &together}) rig->eval(seq, some_tokens(1 + seq, seq));
  }
  std::vector<Piece> pieces;
  for (int seq = config.sequences - 1; seq >= 0; --seq) pieces.push_back({seq, {3 + seq}});
  for (int step = 0; step < 2; ++step) {
    Recorder got = together.apply({.pieces = pieces});
    for (Piece& piece : pieces) {
      Tensors& own = got.tensors[piece.seq];
      own.merge(together.states(piece.seq));
      if (piece.seq == 1 || piece.seq == 2 || piece.seq == 8) {
        for (const auto& [id, tensor] : alone.step(piece.seq, piece.tokens)) {
          EXPECT_LT(largest_gap(tensor.view().values(), own.at(id).view().values()), 5e-4)
              << name_of(id) << " of sequence " << piece.seq << " in step " << step;
        }
      }
      // The greedy token, which the device has already put in its batch.
      const std::vector<double> logits = own.at(kLogits).view().values();
      piece.tokens = {static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin())};
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Engine, Batches, testing::ValuesIn(kEveryKindOfLayer),
                         [](const auto& each) { return each.param.substr(each.param.find(':') + 1); });

}  // namespace
}  // namespace firstdiff::test
