// The judge's rules, each on a real trace with one thing changed.

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "core/error.h"
#include "harness/judge/judge.h"
#include "reference/linalg/parallel.h"
#include "reference/schema.h"
#include "tests/harness/judge_fixture.h"
#include "tests/support/on_model.h"

namespace firstdiff {
namespace {

TEST_F(Judge, AnErrorInAnyTensorIsPlacedThere) {
  for (const char* preset : {"tiny:qwen3_5", "tiny:rwkv6qwen2"}) {
    record_on(preset, DType::bf16);
    trace.keep([](const TensorKey& key) { return key.event <= 2; });
    const MemoryTrace clean = trace;
    const Schema table = reference::schema_of(model);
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
              HasSubstr("step 1 has nothing after layers.5.input"));
  EXPECT_THAT(
      reason_keeping([](const TensorKey& key) { return key.event < 2 || key.id.stage == Stage::input; }),
      HasSubstr("step 2 has nothing after layers.5.input"));

  trace = whole;
  trace.mutable_header().steps += 1;
  EXPECT_THAT(check().reason, HasSubstr("partial"));

  trace = whole;
  keep_stages({Stage::logits});
  trace.mutable_header().precision =
      Precision::parse(R"({"activations": "bf16", "accumulate": "bf16"})"_json, "test");
  EXPECT_THAT(check().reason, HasSubstr("too coarse"));
}

TEST_F(Judge, NoStepVouchesForAnother) {
  record_on("tiny:llama", DType::f32);
  const MemoryTrace whole = trace;
  const Schema table = reference::schema_of(model);
  const auto cut_step = [&](int step, Stage last) {
    trace = whole;
    trace.keep([&](const TensorKey& key) {
      return key.event != step || table.order(key.id) <= table.order({3, last});
    });
    return first();
  };
  for (const int step : {1, 3, 5}) EXPECT_EQ(cut_step(step, Stage::mlp_out), "inconclusive") << step;
  EXPECT_EQ(cut_step(0, Stage::v_cache), "pass");  // more of the prompt follows, which needs only the caches
  EXPECT_THAT(headline(), HasSubstr("the last layer's output was not checked in step 0"));

  trace = whole;
  trace.keep([](const TensorKey& key) { return key.event <= 2 || key.id == TensorId{3, Stage::k_cache}; });
  EXPECT_THAT(check().reason, HasSubstr("step 3 has nothing after layers.3.k_cache"));
}

TEST_F(Judge, APassSaysWhatItHasNotSeenOfTheHead) {
  record_on("tiny:llama", DType::f32);
  EXPECT_THAT(headline(), testing::EndsWith("within rounding noise"));
  trace.keep([](const TensorKey& key) { return key.event != 5 || key.id != kLogits; });
  EXPECT_THAT(headline(), HasSubstr("the head was not checked in 1 of 6 passes"));
  keep_stages({Stage::output});
  EXPECT_EQ(first(), "pass");
  EXPECT_THAT(headline(),
              HasSubstr("the final norm and the head were not checked, as the trace has no logits"));
}

TEST_F(Judge, WithEveryStageTappedThePrecisionIsBlamedAndNotTheTaps) {
  record_on("tiny:llama", DType::bf16, "", "prompt-129");
  trace.mutable_header().precision = Precision::parse(
      R"({"activations": "bf16", "accumulate": "bf16", "accumulator": "truncating"})"_json, "test");
  EXPECT_THAT(check().reason, testing::StartsWith("the declared precision hides too much"));
}

TEST_F(Judge, ATraceOfAnEngineThatNeverLoadedIsNoDivergence) {
  record_on("tiny:llama", DType::f32);
  keep_stages({});
  trace.mutable_header().events.clear();
  trace.mutable_header().failure = {0, 0, Cause::engine_error, "while loading: no such architecture"};
  EXPECT_EQ(check().verdict, Verdict::inconclusive);
}

TEST_F(Judge, TheEngineLineGivesTheTypesThatAreInForce) {
  const auto line = [](const nlohmann::json& declared) {
    return engine_facts({.precision = Precision::parse(declared, "test")}).activations;
  };
  EXPECT_EQ(
      line(
          R"({"activations": "f32", "prefill": {"activations": "bf16"}, "decode": {"activations": "bf16"}})"_json),
      "bf16");
  EXPECT_EQ(line(R"({"activations": "f32", "prefill": {"activations": "bf16"}})"_json),
            "bf16 prefill and f32 decode");
  EXPECT_EQ(line(R"({"activations": "f32", "stages": {"attn": "f16"}})"_json), "f32 (partly f16)");
  EXPECT_EQ(line(R"({"activations": "bf16", "kv_cache": "f16", "stages": {"logits": "f32"}})"_json), "bf16");
  for (const char* key : {"approximate", "accumulator"}) {
    for (const auto& bad : {R"("fast")"_json, R"(["exp"])"_json, R"([1])"_json})
      EXPECT_THROW(line({{"activations", "f32"}, {key, bad}}), InputError);
  }
}

TEST_F(Judge, ADivergenceThatWasNotDiagnosedIsNotCalledUnexplained) {
  record_on("tiny:llama", DType::f32);
  const Schema table = reference::schema_of(model);
  for (const StageInfo& stage : table.layer(1)) {
    if (!stage.is_state()) scale({2, 0, stage.id}, 2);
  }
  const auto found = check_trace(model, trace).divergences;
  EXPECT_EQ(std::ranges::count(found, Cause::undiagnosed, &Finding::cause), std::ssize(found) - 6);
}

TEST_F(Judge, AFactorIsAScaleOnlyIfEveryRowHasTheSame) {
  record_on("tiny:llama", DType::bf16, "", "prompt-64");
  const MemoryTrace clean = trace;
  const auto with_factors = [&](double spread) {
    trace = clean;
    trace.change({0, 0, {1, Stage::mixer_norm}}, [&](Values& v) {
      for (size_t i = 0; i < v.size(); ++i) v[i] *= 1.03 + (i / model.hidden % 2 == 0 ? spread : -spread);
    });
    return first();
  };
  EXPECT_EQ(with_factors(0), "0 layers.1.mixer_norm scale");
  EXPECT_EQ(with_factors(0.002),
            "0 layers.1.mixer_norm unexplained");  // less than one rounding of an element
  EXPECT_THAT(check().first->message, HasSubstr("a factor that is not constant"));
}

TEST_F(Judge, OneRowOfANormCannotShowThatItsFactorIsConstant) {
  record_on("tiny:llama", DType::f32);
  scale({3, 0, {1, Stage::mlp_norm}}, 1.02);
  EXPECT_EQ(first(), "3 layers.1.mlp_norm unexplained");
  EXPECT_THAT(check().first->candidates, ElementsAre(Cause::scale));
}

TEST_F(Judge, SitesThatFitEquallyWellAreListed) {
  record_on("tiny:llama", DType::f32);
  scale({1, 0, {2, Stage::attn}}, 1.02);
  const Finding finding = check().first.value();
  EXPECT_EQ(finding.sites.at(0), "attn");
  EXPECT_THAT(finding.sites, Contains("each softmax weight (in attn)"));
  EXPECT_THAT(finding.message, HasSubstr("v_cache, as it is read, times 1.02"));
}

// They are all within the noise of an approximate tanh, but none has its pattern.
TEST_F(Judge, ASmallBugIsNotCalledUndeclaredArithmetic) {
  record_on("tiny:llama", DType::f32);
  const MemoryTrace clean = trace;
  std::mt19937 random(1);
  std::normal_distribution<double> normal;
  const std::vector<std::function<double(size_t, double)>> errors{
      [&](size_t, double x) { return 2e-5 * x * normal(random); },
      [&](size_t i, double x) { return i % 64 == 0 ? 1e-4 * x : 0; },
      [&](size_t, double x) { return 1e-5 * x * std::min(x, 5.0); }};
  for (const auto& error : errors) {
    trace = clean;
    trace.change({0, 0, {1, Stage::mlp_act}}, [&](Values& v) {
      for (size_t i = 0; i < v.size(); ++i) v[i] += error(i, v[i]);
    });
    EXPECT_EQ(first(), "0 layers.1.mlp_act unexplained");
  }
}

TEST_F(Judge, ASoftcapIsNotCalledUndeclaredArithmetic) {
  record_on("tiny:llama", DType::f32);
  const MemoryTrace clean = trace;
  const Values gate = trace.read({0, 0, {1, Stage::mlp_gate}}).view().values();
  const auto silu = [](double x) { return x / (1 + std::exp(-x)); };
  for (const auto& wrong :
       std::vector<std::function<double(double)>>{[&](double x) { return silu(100 * std::tanh(x / 100)); },
                                                  [](double x) { return x / (1 + std::exp(-1.0005 * x)); }}) {
    trace = clean;
    trace.change({0, 0, {1, Stage::mlp_act}}, [&](Values& v) {
      for (size_t i = 0; i < v.size(); ++i) v[i] *= wrong(gate[i]) / silu(gate[i]);
    });
    EXPECT_EQ(first(), "0 layers.1.mlp_act activation");
  }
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

TEST_F(Judge, OneMatchingRowIsNotAnOffset) {
  record_on("tiny:qwen3_5", DType::bf16);
  const MemoryTrace clean = trace;
  const auto with_rows = [&](int step, TensorId id,
                             const std::function<size_t(size_t row, size_t rows)>& source) {
    const size_t width = reference::schema_of(model).at(id).width();
    trace = clean;
    trace.change({step, 0, id}, [&](Values& v) {
      const Values old = v;
      for (size_t i = 0; i < v.size(); ++i)
        v[i] = old[source(i / width, v.size() / width) * width + i % width];
    });
    return first();
  };
  const auto reversed = [](size_t row, size_t rows) { return rows - 1 - row; };
  EXPECT_EQ(with_rows(0, {1, Stage::k_cache}, reversed), "0 layers.1.k_cache wrong_row");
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
  const Builtin builtin(model);
  const Evidence evidence(builtin, trace);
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
  const Builtin builtin(model);
  const Evidence evidence(builtin, trace);
  const Judgement judgement = judge(evidence);
  ASSERT_NE(judgement.first(), nullptr);
  EXPECT_EQ(judgement.first()->test, Comparison::bias);
  EXPECT_EQ(judgement.first()->id, (TensorId{0, Stage::recurrent_state}));
  EXPECT_THAT(judgement.first()->note, HasSubstr("too large"));
}

TEST_F(Judge, ScoresDoNotDependOnTheNumberOfThreads) {
  record_on("tiny:qwen3_5", DType::bf16);
  const Builtin builtin(model);
  const Evidence evidence(builtin, trace);
  const auto scores = [&](int threads) {
    Values all;
    const auto collect = [&] {
      for (const Comparison& c : judge(evidence).comparisons) all.push_back(c.score);
    };
    reference::with_threads(collect, threads);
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
  EXPECT_THAT(check({.conventions = {"l2-norm-floor"}}).first->message,
              HasSubstr("divides by √(Σx² + 1e-06), not max(√Σx², 1e-06)"));
}

TEST_F(Judge, APassNamesEachConventionAndItsEffect) {
  record_on("tiny:llama", DType::bf16);
  trace.mutable_header().conventions = {"rope-frequencies-f16", "l2-norm-floor"};
  const double effect = check_trace(model, trace).convention_effects.at("rope-frequencies-f16");
  EXPECT_GT(effect, 1e-5);  // frequencies are off by up to 2⁻¹¹
  EXPECT_LT(effect, 1e-2);
  EXPECT_THAT(headline(),
              testing::AllOf(HasSubstr("within rounding noise; the engine departs from the model by"),
                             HasSubstr("rope-frequencies-f16, which moves the last layer's output by up to " +
                                       three_digits(100 * effect)),
                             HasSubstr("l2-norm-floor, which changes nothing here")));
}

}  // namespace
}  // namespace firstdiff
