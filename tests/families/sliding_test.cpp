// A sliding window, with its cache held in each of the ways that engines hold one.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "harness/compare/diff.h"
#include "reference/schema.h"
#include "tests/families/rig.h"
#include "tests/support/on_model.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using testing::HasSubstr;

constexpr int kWindow = 8;
const std::set<Stage> kCachesAndOutputs{Stage::k_cache, Stage::v_cache, Stage::output, Stage::logits};

// Layers 0 and 2 slide.
Model sliding_model(int window = kWindow) {
  Model model = open_model("tiny:qwen3");
  model.layers.resize(3);
  for (const int layer : {0, 2}) model.layers[layer].get<Attention>().window = window;
  return model;
}

struct Holding {
  const char* name;
  int rows;
  int64_t (*row_of)(int64_t position, int64_t length, int64_t rows);
};

int64_t in_order(int64_t position, int64_t length, int64_t rows) { return position - (length - rows); }
int64_t in_ring(int64_t position, int64_t, int64_t rows) { return position % rows; }
int64_t in_turned_ring(int64_t position, int64_t, int64_t rows) { return (position + 3) % rows; }

constexpr Holding kHoldings[]{{"whole", INT32_MAX, in_order},      {"trimmed", kWindow - 1, in_order},
                              {"roomy", kWindow + 4, in_order},    {"ring", kWindow, in_ring},
                              {"wide_ring", kWindow + 5, in_ring}, {"turned_ring", kWindow, in_turned_ring}};

MemoryTrace held(MemoryTrace trace, const Holding& how,
                 const std::set<Stage>& caches = {Stage::k_cache, Stage::v_cache}) {
  for (const auto& [key, shape] : std::map(trace.shapes())) {
    if (!caches.contains(key.id.stage) || key.id.layer == 1 || shape[0] <= how.rows) continue;
    const Tensor whole = trace.read(key);
    Tensor kept = Tensor::copy_of(whole.view().slice_rows(0, how.rows));
    for (int64_t p = shape[0] - how.rows; p < shape[0]; ++p) {
      std::ranges::copy(whole.view().slice_rows(p, 1).bytes,
                        kept.bytes.begin() + how.row_of(p, shape[0], how.rows) * kept.view().row_bytes());
    }
    trace.add(key, kept.view());
  }
  return trace;
}

class Sliding : public testing::TestWithParam<Holding> {};

TEST_P(Sliding, ACorrectEnginePasses) {
  const Model model = sliding_model();
  std::vector<Simulated> runs{
      {DType::bf16, "basic"}, {DType::f32, "speculate"}, {DType::f16, "save-restore"}};
  for (const char* scenario :
       {"split-prefill", "ragged-batch", "fork", "rollback", "long-decode", "random"}) {
    if (full()) runs.push_back({DType::bf16, scenario});
  }
  for (const Simulated& run : runs) {
    const MemoryTrace trace = held(simulate(model, run), GetParam());
    EXPECT_EQ(outcome_of(check_with(model, trace)), "pass") << run.scenario;
    EXPECT_EQ(outcome_of(check_with(model, trace, kCachesAndOutputs)), "pass") << run.scenario;
  }
}

TEST_P(Sliding, AWindowOfAnotherLengthIsNamed) {
  for (const int off : {-1, 1}) {
    Holding how = GetParam();
    if (how.rows != INT32_MAX) how.rows += off;
    const MemoryTrace trace = held(simulate(sliding_model(kWindow + off)), how);
    const ScenarioResult result = check_with(sliding_model(), trace);
    ASSERT_EQ(outcome_of(result),
              how.rows < kWindow - 1 ? "0 layers.0.k_cache mask" : "0 layers.0.attn mask");
    EXPECT_THAT(result.first->message, HasSubstr(off > 0 ? "1 too long" : "1 too short"));
  }
}

TEST_P(Sliding, ARowThatALaterTokenSeesIsJudged) {
  const Model model = sliding_model();
  MemoryTrace trace = simulate(model);
  const TensorKey key{3, 0, {2, Stage::v_cache}};
  const int64_t width = element_count(trace.shapes().at(key)) / trace.shapes().at(key)[0];
  trace.change(key, [&](std::vector<double>& values) { values[values.size() - (kWindow - 1) * width] += 1; });
  EXPECT_THAT(outcome_of(check_with(model, held(trace, GetParam()))),
              testing::StartsWith("3 layers.2.v_cache"));
}

TEST_P(Sliding, APartStartsFromItWithoutAReplay) {
  const Model model = sliding_model();
  const auto part_of = [&](const MemoryTrace& trace, int step, const std::set<Stage>& stages) {
    return check_with(model, held(trace, GetParam()), stages, {.part = {.steps = Ranges(step, step + 1)}});
  };
  // The second step writes every row, so only the first one's own keys show how they lie.
  const MemoryTrace trace =
      simulate(model, {.steps = {Op::eval(0, {3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3, 8}),
                                 Op::eval(0, {4, 6, 2, 6, 4, 3, 3, 8, 3, 2, 7, 9, 5, 2}), Op::eval(0, {8, 8}),
                                 Op::eval(0, {4})}});
  for (const int step : {1, 2, 3}) {
    for (const std::set<Stage>& stages : {std::set<Stage>(), kCachesAndOutputs}) {
      const ScenarioResult result = part_of(trace, step, stages);
      EXPECT_EQ(outcome_of(result), "pass") << step;
      EXPECT_TRUE(result.part->replayed.empty() || (step == 1 && !stages.empty())) << result.part->replayed;
    }
  }
  MemoryTrace spoilt = trace;
  spoilt.change({3, 0, {2, Stage::v_cache}},
                [](std::vector<double>& values) { values[values.size() * 33 / 36] += 1; });
  EXPECT_THAT(outcome_of(part_of(spoilt, 3, kCachesAndOutputs)), testing::StartsWith("3 layers.2.v_cache"));
}

TEST_P(Sliding, DiffComparesItWithAWholeCache) {
  const Model model = sliding_model();
  const Schema schema = reference::schema_of(model);
  const auto diff = [&](const Trace& a, const Trace& b) {
    return outcome_of(diff_traces(a, b, {.details = true, .schema = &schema}).scenarios.at(0));
  };
  const MemoryTrace whole = simulate(model), right = held(whole, GetParam());
  EXPECT_EQ(diff(whole, right), "pass");
  EXPECT_EQ(diff(right, whole), "pass");

  MemoryTrace spoilt = whole;
  const TensorKey key{3, 0, {2, Stage::v_cache}};
  const int64_t width = element_count(whole.shapes().at(key)) / whole.shapes().at(key)[0];
  spoilt.change(key,
                [&](std::vector<double>& values) { values[values.size() - (kWindow - 1) * width] += 1; });
  const MemoryTrace wrong = held(spoilt, GetParam());
  EXPECT_EQ(diff(whole, wrong), "3 layers.2.v_cache undiagnosed");
  EXPECT_EQ(diff(wrong, whole), "3 layers.2.v_cache undiagnosed");
}

INSTANTIATE_TEST_SUITE_P(Held, Sliding, testing::ValuesIn(kHoldings),
                         [](const auto& each) { return each.param.name; });

TEST(SlidingCache, AWindowThatIsTooLongOnlyInDecodeIsNamedFromATrimmedCache) {
  // The prompt is as long as the window, so the first token that can see too far is decoded.
  const Model model = sliding_model(22);
  const MemoryTrace trace = held(simulate(sliding_model(23)), {"trimmed", 22, in_order});
  const ScenarioResult result = check_with(model, trace);
  ASSERT_EQ(outcome_of(result), "2 layers.0.attn mask");
  EXPECT_THAT(result.first->message, HasSubstr("1 too long"));
}

TEST(SlidingCache, AWindowThatIsIgnoredIsNamed) {
  const ScenarioResult result = check_with(sliding_model(), simulate(sliding_model(0)));
  ASSERT_EQ(outcome_of(result), "0 layers.0.attn mask");
  EXPECT_THAT(result.first->message, HasSubstr("is ignored"));
}

TEST(SlidingCache, KeysAndValuesMustBeInOneOrder) {
  const Model model = sliding_model();
  const MemoryTrace keys = held(simulate(model), {"ring", kWindow, in_ring}, {Stage::k_cache});
  const MemoryTrace both = held(keys, {"ring", kWindow, in_turned_ring}, {Stage::v_cache});
  EXPECT_THAT(outcome_of(check_with(model, both)), testing::ContainsRegex("^0 layers.0.._cache"));
}

TEST(SlidingCache, RowsThatNoTokenSeesAnyMoreMayHoldAnything) {
  const Model model = sliding_model();
  MemoryTrace trace = simulate(model);
  trace.change({3, 0, {0, Stage::k_cache}}, [](std::vector<double>& values) { values[0] = NAN; });
  EXPECT_EQ(outcome_of(check_with(model, trace)), "pass");
}

// Fills the rows of layer 0's caches that are more than `age` positions behind the longest that the sequence
// has been.
MemoryTrace with_old_rows(MemoryTrace trace, int age, double value) {
  int64_t longest = 0;
  for (const auto& [key, shape] : std::map(trace.shapes())) {
    if (key.id.layer != 0 || (key.id.stage != Stage::k_cache && key.id.stage != Stage::v_cache)) continue;
    longest = std::max(longest, shape[0]);
    const int64_t spoilt = std::clamp<int64_t>(longest - age, 0, shape[0]) * element_count(shape) / shape[0];
    if (key.event > 1)  // No token of a later step sees them.
      trace.change(key, [&](std::vector<double>& values) { std::fill_n(values.begin(), spoilt, value); });
  }
  return trace;
}

TEST(SlidingCache, SoMayThoseOfARing) {
  const Model model = sliding_model();
  for (const auto row_of : {in_ring, in_turned_ring}) {
    const MemoryTrace trace = held(with_old_rows(simulate(model), kWindow, NAN), {"", 2 * kWindow, row_of});
    EXPECT_EQ(outcome_of(check_with(model, trace)), "pass");
  }
}

TEST(SlidingCache, ARollbackMustBringBackTheRowsThatWereGivenUp) {
  const Model model = sliding_model(3);  // The scenario has 8 tokens.
  const MemoryTrace right = simulate(model, {.scenario = "rollback"}), trace = with_old_rows(right, 4, 0);
  EXPECT_EQ(outcome_of(check_with(model, right)), "pass");
  const ScenarioResult result = check_with(model, trace);
  ASSERT_THAT(outcome_of(result), HasSubstr("layers.0.k_cache"));
  const auto& events = trace.header().events;
  EXPECT_EQ(std::ranges::find(events, result.first->step, &Event::step)->op.kind, OpKind::rollback);
}

TEST(SlidingCache, TooFewRowsDivergeThoughAttentionIsRight) {
  const Model model = sliding_model();
  const ScenarioResult result = check_with(model, held(simulate(model), {"", 3, in_order}));
  ASSERT_EQ(outcome_of(result), "0 layers.0.k_cache mask");
  EXPECT_THAT(result.first->message, HasSubstr("keeps 3 positions, but the next token sees 7"));
  EXPECT_THAT(outcome_of(check_with(model, held(simulate(model), {"", 0, in_order}))),
              testing::StartsWith("0 layers.0.k_cache"));
}

}  // namespace
}  // namespace firstdiff::test
