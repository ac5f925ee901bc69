// The judge's rules, each on a real trace with one thing changed.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <omp.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "core/error.h"
#include "harness/jobs/model_source.h"
#include "harness/jobs/run.h"
#include "harness/judge/judge.h"
#include "harness/scenario/builtin.h"
#include "tests/harness/memory_trace.h"
#include "tests/support/support.h"

namespace firstdiff {
namespace {

using test::MemoryTrace;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using Values = std::vector<double>;

constexpr TensorId kLogits{kNoLayer, Stage::logits};

class Judge : public testing::Test {
 protected:
  void record_on(const std::string& preset, DType precision, const std::string& fault = "",
                 const std::string& scenario = "basic") {
    model = open_model(preset);
    trace = {};
    Launcher launcher({test::build_dir() / "lib/firstdiff", "cuda-sim", precision, fault});
    record(launcher, model, select_scenarios(scenario, model, {}).at(0), trace);
  }
  void keep_stages(const std::set<Stage>& stages) {
    trace.keep([&](const TensorKey& key) { return stages.contains(key.id.stage); });
  }
  void scale(const TensorKey& key, double factor) {
    trace.change(key, [&](Values& v) {
      for (double& x : v) x *= factor;
    });
  }
  ScenarioResult check(CheckOptions options = {}) const {
    options.impact = false;
    return check_trace(model, trace, options);
  }
  // "step tensor cause", or the verdict
  std::string first(const CheckOptions& options = {}) const {
    const ScenarioResult result = check(options);
    if (!result.first) return std::string(name_of(result.verdict));
    return std::to_string(result.first->step) + " " + name_of(*result.first->tensor) + " " +
           std::string(name_of(result.first->cause));
  }

  Model model;
  MemoryTrace trace;
};

TEST_F(Judge, AnErrorInAnyTensorIsPlacedThere) {
  for (const char* preset : {"tiny:qwen3_5", "tiny:rwkv6qwen2"}) {
    record_on(preset, DType::bf16);
    trace.keep([](const TensorKey& key) { return key.event <= 2; });
    const MemoryTrace clean = trace;
    const StageTable table(model);
    std::set<Stage> done;
    for (const StageInfo& stage : table.all()) {
      if (!done.insert(stage.id.stage).second) continue;
      trace = clean;
      scale({2, 0, stage.id}, 1.2);
      EXPECT_THAT(first(), testing::StartsWith("2 " + name_of(stage.id) + " ")) << preset;
    }
  }
}

TEST_F(Judge, OneBugDoesNotCondemnWhatFollows) {
  record_on("tiny:qwen3_5", DType::bf16, "dropped-mlp-residual:2");
  EXPECT_EQ(check().diverged, 4);  // that layer's output, in each decode step
}

TEST_F(Judge, IndependentBugsAreEachDiagnosed) {
  record_on("tiny:qwen3_5", DType::f32, "dropped-mlp-residual:2");
  scale({4, 0, {1, Stage::attn}}, 1.02);
  const ScenarioResult result = check_trace(model, trace);
  ASSERT_GE(result.divergences.size(), 2);
  EXPECT_EQ(result.divergences[0].cause, Cause::term_dropped);
  EXPECT_EQ(result.divergences[1].tensor, (TensorId{1, Stage::attn}));
  EXPECT_EQ(result.divergences[1].cause, Cause::scale);
}

TEST_F(Judge, AccumulatedErrorSpreadsWhereLocalErrorDoesNot) {
  record_on("tiny:qwen3_5", DType::f32, "dropped-mlp-residual:2");
  const ScenarioResult result = check_trace(model, trace);
  ASSERT_EQ(std::ssize(result.tensors), result.compared);
  for (const Measured& tensor : result.tensors) {
    if (tensor.id.stage != Stage::output && tensor.id != kLogits) continue;
    const bool decoding = result.moments.at(tensor.moment).step >= 2;
    EXPECT_EQ(tensor.relative_l2 > 0.01, decoding && tensor.id.layer == 2);
    EXPECT_EQ(tensor.accumulated.value() > 0.01, decoding && (tensor.id.layer >= 2 || tensor.id == kLogits));
  }
  EXPECT_LT(result.moments.at(1).kl.value(), 1e-6);
  EXPECT_GT(result.moments.at(2).kl.value(), 1e-3);
}

TEST_F(Judge, AConstantFactorIsNamedWithItsValue) {
  record_on("tiny:llama", DType::f32);
  scale({1, 0, {2, Stage::attn}}, 1.02);
  EXPECT_EQ(first(), "1 layers.2.attn scale");
  EXPECT_THAT(check().first->message, HasSubstr("scale 1.02"));
}

TEST_F(Judge, AnErrorThatNoHypothesisFitsIsUnexplainedAndLocated) {
  record_on("tiny:llama", DType::bf16);
  trace.change({3, 0, {1, Stage::attn}}, [](Values& v) { v[40] += 3; });
  EXPECT_EQ(first(), "3 layers.1.attn unexplained");
  EXPECT_EQ(check().first->extent, "head 1; channel 40");
}

TEST_F(Judge, NanAndInfinityDiverge) {
  for (const double value : {NAN, INFINITY}) {
    record_on("tiny:llama", DType::bf16);
    trace.change({5, 0, kLogits}, [&](Values& v) { v[7] = value; });
    EXPECT_EQ(first(), "5 logits non_finite");
    EXPECT_EQ(check_trace(model, trace).impact->max_kl, INFINITY);
  }
}

TEST_F(Judge, ACopyMayNotBeOffByOnePlace) {
  const auto nudge = [](Values& v) { v[3] += std::ldexp(1, std::ilogb(v[3]) - 7); };
  for (const TensorId id :
       {TensorId{2, Stage::input}, TensorId{1, Stage::k_cache}, TensorId{0, Stage::conv_state}}) {
    record_on("tiny:qwen3_5", DType::bf16);
    trace.change({3, 0, id}, nudge);
    EXPECT_EQ(first(), "3 " + name_of(id) + " unexplained");
    EXPECT_GT(*check().first->score, 4);
  }
}

TEST_F(Judge, AnIdleSequencesStateMayNotChange) {
  record_on("tiny:qwen3_5", DType::bf16, "", "interleaved");
  trace.change({2, 1, {0, Stage::recurrent_state}}, [](Values& v) { v[0] *= 1 + 0x1p-22; });
  const Finding finding = *check().first;
  EXPECT_EQ(std::tuple(finding.step, finding.seq, finding.tensor->stage),
            std::tuple(2, 1, Stage::recurrent_state));
  EXPECT_THAT(finding.during, HasSubstr("sequence 1 idle"));
}

TEST_F(Judge, AStateNarrowerThanDeclaredDiverges) {
  record_on("tiny:qwen3_5", DType::bf16);
  trace.change({0, 0, {2, Stage::recurrent_state}}, [](Values& v) { round_to(DType::bf16, v); });
  EXPECT_EQ(first(), "0 layers.2.recurrent_state precision");
}

TEST_F(Judge, AnEngineNarrowerThanDeclaredIsToldSo) {
  record_on("tiny:llama", DType::bf16);
  trace.mutable_header().precision = Precision::of(DType::f32);
  EXPECT_EQ(first(), "0 embed precision");
}

TEST_F(Judge, CoarseTapsPassACleanRun) {
  for (const char* preset : {"tiny:qwen3_5", "tiny:rwkv6qwen2", "tiny:llama"}) {
    for (const DType precision : {DType::f32, DType::bf16}) {
      record_on(preset, precision);
      keep_stages({Stage::output, Stage::logits, Stage::k_cache, Stage::recurrent_state});
      EXPECT_EQ(first(), "pass") << preset;
      keep_stages({Stage::output, Stage::logits});
      EXPECT_EQ(first(), "pass") << preset;
      keep_stages({Stage::logits});
      EXPECT_EQ(check().first.has_value(), false) << preset;
    }
  }
}

TEST_F(Judge, CoarseTapsStillPlaceABugAndSayWhatToTapNext) {
  record_on("tiny:qwen3_5", DType::f32, "dropped-mlp-residual:2");
  keep_stages({Stage::output, Stage::logits});
  EXPECT_EQ(first(), "2 layers.2.output term_dropped");
  EXPECT_EQ(check().first->untapped.front(), (TensorId{2, Stage::input}));
  EXPECT_THAT(check().first->next_taps, Contains(TensorId{2, Stage::mlp_out}));

  keep_stages({Stage::logits});
  EXPECT_EQ(first(), "2 logits unexplained");
  EXPECT_EQ(check().first->next_taps.size(), model.layers.size());
}

TEST_F(Judge, CausesThatTheTapsCannotSeparateAreOnlyListed) {
  record_on("tiny:rwkv6qwen2", DType::f32, "stale-token-shift:1");
  keep_stages({Stage::output, Stage::logits});
  EXPECT_EQ(first(), "1 layers.1.output unexplained");
  EXPECT_THAT(check().first->candidates,
              testing::UnorderedElementsAre(Cause::state_not_read, Cause::state_not_written));
}

TEST_F(Judge, AStateThatWasNotTracedAfterAForkIsNotCalledRight) {
  record_on("tiny:rwkv6qwen2", DType::bf16, "fork-skips-state", "fork");
  trace.keep([&](const TensorKey& key) {
    return trace.header().events[key.event].op.kind == OpKind::eval &&
           trace.header().events[key.event].op.pieces[0].seq == key.seq;
  });
  const Finding finding = check().first.value();
  EXPECT_EQ(finding.cause, Cause::unexplained) << finding.message;
  EXPECT_THAT(finding.candidates, Contains(Cause::state_not_written));
}

TEST_F(Judge, SilenceIsInconclusive) {
  record_on("tiny:qwen3_5", DType::bf16);
  const MemoryTrace whole = trace;
  const auto reason_keeping = [&](const std::function<bool(const TensorKey&)>& wanted) {
    trace = whole;
    trace.keep(wanted);
    EXPECT_EQ(first(), "inconclusive");
    return check().reason;
  };
  EXPECT_THAT(reason_keeping([](const TensorKey&) { return false; }), HasSubstr("nothing was compared"));
  EXPECT_THAT(reason_keeping([](const TensorKey& key) { return key.event != 3; }),
              HasSubstr("step 3 has no tensors"));
  EXPECT_THAT(reason_keeping([](const TensorKey& key) { return key.id.layer == 0; }),
              HasSubstr("nothing after layers.0.output"));
  EXPECT_THAT(reason_keeping([](const TensorKey& key) { return key.id.stage == Stage::input; }),
              HasSubstr("an error at the end"));
  EXPECT_THAT(
      reason_keeping([](const TensorKey& key) { return key.event < 2 || key.id.stage == Stage::input; }),
      HasSubstr("no decode step"));

  trace = whole;
  trace.mutable_header().steps += 1;
  EXPECT_THAT(check().reason, HasSubstr("partial"));

  trace = whole;
  keep_stages({Stage::logits});
  trace.mutable_header().precision =
      Precision::parse(R"({"activations": "bf16", "accumulate": "bf16"})"_json, "test");
  EXPECT_THAT(check().reason, HasSubstr("too coarse"));
}

TEST_F(Judge, FineStepsDoNotVouchForCoarseOnes) {
  record_on("tiny:qwen3_5", DType::bf16);
  const double fine = check().sensitivity.at(kLogits);
  trace.keep([](const TensorKey& key) { return key.event < 5 || key.id == kLogits; });
  EXPECT_GT(check().sensitivity.at(kLogits), 3 * fine);
  EXPECT_FALSE(check().tapped.at({0, Stage::output}));
}

TEST_F(Judge, TokensAloneAreInconclusiveWhereNoiseSwampsTheLogits) {
  record_on("tiny:qwen3_5", DType::f32, "", "generate-same-prompt");
  keep_stages({});
  std::erase_if(trace.mutable_header().events, [](const Event& event) { return event.inner; });
  EXPECT_EQ(first(), "pass");
  trace.mutable_header().precision =
      Precision::parse(R"({"activations": "bf16", "accumulate": "bf16"})"_json, "test");
  EXPECT_THAT(check().reason, HasSubstr("too coarse"));
}

TEST_F(Judge, WaivingEverythingIsNoPass) {
  record_on("tiny:llama", DType::f32);
  keep_stages({Stage::logits});
  for (int step = 0; step < 6; ++step) scale({step, 0, kLogits}, -1);
  EXPECT_EQ(first({.waivers = {{.stage = Stage::logits, .reason = "r"}}}), "inconclusive");
}

TEST_F(Judge, ATruncatedCacheNeedsNoSecondWaiver) {
  record_on("tiny:llama", DType::f32, "norm-in-place", "speculate");
  EXPECT_EQ(first({.waivers = {{0, Stage::mixer_residual, {}, "r"}}}), "pass");
}

TEST_F(Judge, OneMatchingRowIsNotAnOffset) {
  record_on("tiny:qwen3_5", DType::bf16);
  const MemoryTrace clean = trace;
  const auto with_rows = [&](int step, TensorId id,
                             const std::function<size_t(size_t row, size_t rows)>& source) {
    const size_t width = StageTable(model).at(id).width();
    trace = clean;
    trace.change({step, 0, id}, [&](Values& v) {
      const Values old = v;
      for (size_t i = 0; i < v.size(); ++i)
        v[i] = old[source(i / width, v.size() / width) * width + i % width];
    });
    return first();
  };
  const auto reversed = [](size_t row, size_t rows) { return rows - 1 - row; };
  EXPECT_EQ(with_rows(0, {1, Stage::k_cache}, reversed), "0 layers.1.k_cache unexplained");
  EXPECT_EQ(with_rows(2, {0, Stage::conv_state}, reversed), "2 layers.0.conv_state layout");
  EXPECT_EQ(with_rows(2, {0, Stage::conv_state}, [](size_t, size_t rows) { return rows - 1; }),
            "2 layers.0.conv_state unexplained");
  EXPECT_EQ(with_rows(2, {0, Stage::conv_state}, [](size_t row, size_t rows) { return (row + 1) % rows; }),
            "2 layers.0.conv_state cache_offset");

  record_on("tiny:qwen3_5", DType::bf16, "rollback-one-too-many", "speculate");
  EXPECT_EQ(first(), "2 layers.0.conv_state state_stale");
}

TEST_F(Judge, AKernelThatNeverRanIsNotBlamedOnAFormula) {
  record_on("tiny:llama", DType::bf16);
  scale({0, 0, {1, Stage::attn}}, 0);
  EXPECT_EQ(first(), "0 layers.1.attn unexplained");
  EXPECT_EQ(check().first->message, "attn is all zeros");
}

TEST_F(Judge, AnotherModelsTraceIsRefused) {
  record_on("tiny:qwen3_5", DType::bf16);
  model = open_model("tiny:qwen3_5:outliers");
  EXPECT_THROW(check(), InputError);
}

// After the outlier, a serial float32 sum drops the small squares altogether, all in one direction.
TEST_F(Judge, ASerialNormWithAnOutlierIsNoAlarm) {
  constexpr int kWidth = 4096, kTokens = 8;
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  Values x(static_cast<size_t>(kTokens) * kWidth), y(x.size());
  for (size_t first = 0; first < x.size(); first += kWidth) {
    float sum = 0;
    for (int c = 0; c < kWidth; ++c) {
      const float value = c == 3 ? 1500.0F : normal(random);
      x[first + c] = value;
      sum += value * value;
    }
    for (int c = 0; c < kWidth; ++c)
      y[first + c] = static_cast<float>(x[first + c]) / std::sqrt(sum / kWidth + 1e-6F);
  }
  const Tensor table = Tensor::from_values(DType::f32, {kTokens, kWidth}, x);
  model = {.hidden = kWidth,
           .vocab = kTokens,
           .embedding = table.view(),
           .final_norm = {Parameters(kWidth, 1), 0, 1e-6},
           .head = {table.view()}};
  Tokens tokens(kTokens);
  std::iota(tokens.begin(), tokens.end(), 0);
  trace.add({0, 0, {kNoLayer, Stage::final_norm}}, Tensor::from_values(DType::f32, table.shape, y).view());
  trace.finish({.precision = Precision::of(DType::f32), .steps = 1, .events = {{0, Op::eval(0, tokens)}}});
  const Evidence evidence(model, trace);
  EXPECT_LT(judge(evidence).comparisons.at(0).score, 2);

  scale({0, 0, {kNoLayer, Stage::final_norm}}, 1.0001);
  EXPECT_NE(judge(evidence).first(), nullptr);
}

// Some gates here are below -88, where exp(-x) overflows and SiLU gives 0 for a value that f32 could hold.
TEST_F(Judge, AGateThatUnderflowsIsNoAlarm) {
  record_on("tiny:rwkv6qwen2:outliers", DType::f32, "", "prompt-129");
  EXPECT_LT(std::ranges::min(trace.read({0, 0, {3, Stage::mlp_gate}}).view().values()), -89);
  EXPECT_EQ(first(), "pass");
}

// The next step starts from the changed state, so a growing factor is a steady bias for each step.
TEST_F(Judge, ASteadyBiasUnderEachStepsNoiseShowsWhenPooled) {
  record_on("tiny:rwkv6qwen2", DType::bf16, "", "long-decode");
  keep_stages({Stage::output, Stage::logits, Stage::recurrent_state});
  for (int step = 1; step <= 8; ++step) scale({step, 0, {0, Stage::recurrent_state}}, std::pow(1.001, step));
  const Evidence evidence(model, trace);
  const Judgement judgement = judge(evidence);
  ASSERT_NE(judgement.first(), nullptr);
  EXPECT_EQ(judgement.first()->test, Comparison::bias);
  EXPECT_EQ(judgement.first()->id, (TensorId{0, Stage::recurrent_state}));
  EXPECT_THAT(judgement.first()->note, HasSubstr("too large"));
}

TEST_F(Judge, ScoresDoNotDependOnTheNumberOfThreads) {
  record_on("tiny:qwen3_5", DType::bf16);
  const Evidence evidence(model, trace);
  const auto scores = [&](int threads) {
    omp_set_num_threads(threads);
    Values all;
    for (const Comparison& c : judge(evidence).comparisons) all.push_back(c.score);
    return all;
  };
  EXPECT_EQ(scores(1), scores(3));
}

TEST_F(Judge, AConventionIsWhatGetsReplayed) {
  record_on("tiny:rwkv6qwen2:strong-decay", DType::f32);
  EXPECT_EQ(first({.conventions = {"rwkv6-decay-floor"}}), "0 layers.0.log_decay unexplained");
  trace.mutable_header().conventions = {"rwkv6-decay-floor"};
  EXPECT_THAT(first(), HasSubstr("log_decay"));
  EXPECT_EQ(first({.no_conventions = true}), "pass");

  record_on("tiny:llama", DType::f32);
  EXPECT_THAT(first({.conventions = {"rope-frequencies-bf16"}}), HasSubstr("0 layers.0.q_rope"));
  record_on("tiny:qwen3_5:small-qk", DType::f32);
  EXPECT_EQ(first({.conventions = {"l2-norm-floor"}}), "0 layers.0.scan norm_eps");
}

TEST_F(Judge, AWaiverCoversOnlyItsOwnLayerStageAndCause) {
  record_on("tiny:qwen3_5", DType::bf16, "k-norm-stride:4");
  const auto waiving = [](const char* waiver) {
    return CheckOptions{.waivers = parse_waivers(
                            {{"waivers", nlohmann::json::array({nlohmann::json::parse(waiver)})}}, "test")};
  };
  const CheckOptions right =
      waiving(R"({"layer": 4, "stage": "k_norm", "cause": "norm_axis", "reason": "known"})");
  EXPECT_EQ(first(right), "pass");
  EXPECT_THAT(check(right).waived, ElementsAre(4));
  for (const char* other : {R"({"layer": 1, "reason": "r"})", R"({"stage": "q_norm", "reason": "r"})",
                            R"({"cause": "norm_eps", "reason": "r"})"}) {
    EXPECT_EQ(first(waiving(other)), "2 layers.4.k_norm norm_axis") << other;
  }
  scale({3, 0, kLogits}, 2);
  EXPECT_EQ(first(right), "3 logits scale");

  for (const char* bad : {R"({"layer": 1})", R"({"layer": 1, "reason": " "})", R"({"reason": "r"})",
                          R"({"cause": "crash", "reason": "r"})"}) {
    EXPECT_THROW(waiving(bad), InputError) << bad;
  }
}

}  // namespace
}  // namespace firstdiff
