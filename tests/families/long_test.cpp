// A long step is judged in pieces, and its attention in tiles. Neither may change what is found.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "harness/jobs/model_source.h"
#include "harness/jobs/run.h"
#include "harness/judge/handover.h"
#include "harness/judge/judge.h"
#include "harness/judge/lane.h"
#include "reference/builtin.h"
#include "reference/engine.h"
#include "tests/families/rig.h"
#include "tests/support/support.h"

namespace firstdiff {
namespace {

using test::MemoryTrace;

// Past the first edge of a piece, which a tiny model has at 512 rows.
constexpr int kLongStep = 600;

Model first_layers(const std::string& preset, size_t count) {
  Model model = open_model(preset);
  model.layers.resize(count);
  return model;
}

std::vector<Op> long_steps(const Model& model, int length = kLongStep) {
  std::mt19937 random(1);
  Tokens prompt(length);
  for (int32_t& token : prompt) token = static_cast<int32_t>(random() % model.vocab);
  return {Op::eval(0, prompt), Op::eval(0, {3}), Op::eval(0, {4})};
}

std::string outcome_with(const Model& model, const test::Simulated& how, const std::set<Stage>& stages = {}) {
  return test::outcome_of(test::check_with(model, test::simulate(model, how), stages));
}

// The engine takes the step whole and in float64, so the pieces must come to the very same values.
TEST(LongSteps, PiecesAddUpToTheWholeStep) {
  for (const auto& [preset, layers] : {std::pair("tiny:qwen3_5", 2),
                                       {"tiny:gemma2", 1},
                                       {"tiny:phi3", 1},
                                       {"tiny:deepseek_v3", 1},
                                       {"tiny:rwkv7", 2}}) {
    const Builtin model(first_layers(preset, layers));
    const Model plain = first_layers(preset, layers);
    Launcher launcher({.engine = "exact",
                       .make = [&](const EngineConfig&) { return reference::make_engine(plain, true); }});
    MemoryTrace trace, written;
    record(launcher, plain, Scenario{"long", long_steps(plain)}, trace);
    const Evidence evidence(model, trace);
    ASSERT_EQ(piece_rows(evidence), 512);
    FreeRun free_run(evidence, &written);
    const Judgement judgement = judge(evidence, {.free_run = &free_run});
    EXPECT_EQ(judgement.comparisons.size(), trace.shapes().size()) << preset;
    for (const Comparison& c : judgement.comparisons) {
      EXPECT_FALSE(c.diverged()) << preset << " " << name_of(c.id);
      EXPECT_LT(c.errors.relative_l2(), 1e-10) << preset << " " << name_of(c.id);
      if (model.schema.at(c.id).in_head) continue;
      const TensorKey key = evidence.key(c.node, c.id);
      EXPECT_LT(free_run.drift(c.node, c.id).value_or(1), 1e-10) << preset << " " << name_of(c.id);
      EXPECT_LT(
          ErrorSums::of(written.read(key).view().values(), trace.read(key).view().values()).relative_l2(),
          1e-10)
          << preset << " " << name_of(c.id);
    }
  }
}

TEST(LongSteps, AttentionsClosedFormIsNearTheLanesVarianceAndNotAboveIt) {
  for (const auto& [preset, precision] :
       {std::pair("tiny:llama", DType::bf16), {"tiny:llama", DType::f32}, {"tiny:gemma2", DType::f16}}) {
    const Model plain = first_layers(preset, 1);
    const Builtin model(plain);
    const MemoryTrace trace =
        test::simulate(plain, {.precision = precision, .steps = long_steps(plain, 300)});
    const Evidence evidence(model, trace);
    const RowsByNode all = Selection::all(evidence).rows;
    const Case c(evidence, Handover(evidence).scene(block_windows(evidence, 1, all, all).at(0)));
    ASSERT_TRUE(has_closed_attention(c));
    const auto variance = [&](bool closed) {
      return replay(c, {.only = Stage::attn, .closed_attention = closed}).checks.at(0).variance;
    };
    const Eigen::ArrayXd ratios =
        variance(true).rowwise().sum().cwiseQuotient(variance(false).rowwise().sum());
    EXPECT_THAT(ratios.mean(), testing::AllOf(testing::Gt(0.3), testing::Lt(1))) << preset;
    EXPECT_LT(ratios.maxCoeff(), 2) << preset;  // sixteen lanes know a row's variance only roughly
  }
}

TEST(LongSteps, AMistakeThatBeginsInALaterPieceIsPlacedAndNamed) {
  const Model model = first_layers("tiny:llama", 1);
  const auto late_keys = [](reference::Site site, reference::Edits::Subject subject) {
    auto* rotation = reference::as<reference::Rotation>(subject);
    if (!rotation || site.stage != Stage::k_rope) return;
    for (double& position : rotation->positions) position += position >= 1100 ? 1 : 0;
  };
  const MemoryTrace trace = test::simulate(model, {.steps = long_steps(model, 1130), .edit = late_keys});
  const ScenarioResult result = test::check_with(model, trace);
  EXPECT_EQ(test::outcome_of(result), "0 layers.0.k_rope rope_position");
  EXPECT_THAT(result.first.value().extent, testing::StartsWith("first at position 1100;"));
}

TEST(LongSteps, AStateThatIsLostBetweenAnEnginesOwnChunksIsNamed) {
  const Model model = first_layers("tiny:qwen3_5", 1);
  const auto forget = [](reference::Site, reference::Edits::Subject subject) {
    auto* decay = reference::as<reference::Decay>(subject);
    if (decay && decay->value.rows() > 512) decay->value.row(512).setZero();
  };
  EXPECT_EQ(outcome_with(model, {.steps = long_steps(model), .edit = forget}),
            "0 layers.0.scan state_not_read");
}

TEST(LongSteps, AMistakeThatInvolvesLaterPiecesIsNamedFromTheWholeStep) {
  if (!test::full()) GTEST_SKIP() << "it tries each rival on the whole step";
  const Model model = first_layers("tiny:llama", 1);
  const auto see_all = [](reference::Site, reference::Edits::Subject subject) {
    if (auto* mask = reference::as<reference::Mask>(subject)) std::ranges::fill(mask->end, mask->length);
  };
  EXPECT_EQ(outcome_with(model, {.steps = long_steps(model, 520), .edit = see_all}), "0 layers.0.attn mask");
}

// Each row of the cache then has the same rounding error, which attention does not average.
TEST(LongSteps, OneRepeatedTokenPassesWhereAStepReadsItsOwnRowsUnrounded) {
  const Model model = first_layers("tiny:llama", 1);
  MemoryTrace trace =
      test::simulate(model, {.precision = DType::f32, .steps = {Op::eval(0, Tokens(300, 7))}});
  for (const Stage cache : {Stage::k_cache, Stage::v_cache})
    trace.change({0, 0, {0, cache}}, [](std::vector<double>& values) { round_to(DType::bf16, values); });
  trace.mutable_header().precision =
      Precision::parse({{"activations", "f32"}, {"kv_cache", "bf16"}}, "the test");
  EXPECT_EQ(test::outcome_of(test::check_with(model, trace)), "pass");
}

TEST(LongSteps, ASelectionReplaysOnlyWhatTheTraceLacks) {
  const Model plain = first_layers("tiny:qwen3_5", 3);  // attention between two delta nets
  const Builtin model(plain);
  MemoryTrace trace = test::simulate(plain, {.steps = long_steps(plain)});
  trace.change({0, 0, {1, Stage::attn}},
               [&](std::vector<double>& values) { values[values.size() / 2] += 1; });
  const Evidence evidence(model, trace);
  const auto first_in = [&](RowRange rows) {
    const Selection part{{rows, std::nullopt, std::nullopt}, {false, false, true, true, false}};
    const std::vector<RowsByNode> replayed = rows_to_replay(evidence, part);
    EXPECT_EQ(replayed[1], RowsByNode(3));
    EXPECT_EQ(replayed[3][0], (RowRange{0, rows.end}));  // no running state is traced within a step
    EXPECT_EQ(replayed[2][0], rows);
    const Judgement judgement = judge(evidence, {.selection = &part});
    for (const Comparison& c : judgement.comparisons)
      EXPECT_TRUE(c.node == 0 && (c.id.layer == 1 || c.id.layer == 2));
    EXPECT_GT(judgement.comparisons.size(), 30);
    return judgement.first() ? name_of(judgement.first()->id) : "none";
  };
  EXPECT_EQ(first_in({256, 320}), "layers.1.attn");
  EXPECT_EQ(first_in({320, kLongStep}), "none");
}

}  // namespace
}  // namespace firstdiff
