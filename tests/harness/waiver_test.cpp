// A waiver lets the bug that it was written for pass, and no other.
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "tests/harness/judge_fixture.h"

namespace firstdiff {
namespace {

CheckOptions waiving(const char* waiver) {
  return {.waivers = parse_waivers({{"waivers", nlohmann::json::array({nlohmann::json::parse(waiver)})}},
                                   "waivers.json")};
}

TEST_F(Judge, AWaiverCoversOnlyItsOwnLayerStageAndCause) {
  record_on("tiny:qwen3_5", DType::bf16, "k-norm-stride:4");
  const CheckOptions right =
      waiving(R"({"layer": 4, "stage": "k_norm", "cause": "norm_axis", "reason": "known"})");
  EXPECT_EQ(first(right), "pass");
  EXPECT_EQ(check(right).waived.at(0).count, 4);
  for (const char* other : {R"({"layer": 1, "reason": "r"})", R"({"stage": "q_norm", "reason": "r"})",
                            R"({"cause": "norm_eps", "reason": "r"})"}) {
    EXPECT_EQ(first(waiving(other)), "2 layers.4.k_norm norm_axis") << other;
  }
  scale({3, 0, kLogits}, 2);
  EXPECT_EQ(first(right), "3 logits scale");

  for (const char* bad :
       {R"({"layer": 1})", R"({"layer": 1, "reason": " "})", R"({"reason": "r"})",
        R"({"cause": "crash", "reason": "r"})", R"({"cause": "undiagnosed", "reason": "r"})",
        R"({"max_error": 1, "reason": "r"})", R"({"layer": 1, "max_error": 0, "reason": "r"})",
        R"({"layer": 1, "max_error": "1", "reason": "r"})"}) {
    EXPECT_THROW(waiving(bad), InputError) << bad;
  }
}

TEST_F(Judge, WaivingEverythingIsNoPass) {
  record_on("tiny:llama", DType::f32);
  keep_stages({Stage::logits});
  for (int step = 0; step < 6; ++step) scale({step, 0, kLogits}, 0.5);
  EXPECT_EQ(first({.waivers = {{.cause = Cause::scale, .reason = "r", .max_error = 1}}}), "inconclusive");
}

TEST_F(Judge, ATruncatedCacheNeedsNoSecondWaiver) {
  record_on("tiny:llama", DType::f32, "norm-in-place", "speculate");
  EXPECT_EQ(first({.waivers = {{0, Stage::mixer_residual, {}, "r"}}}), "pass");
}

TEST_F(Judge, AWaiverForASlightErrorDoesNotCoverAGrossOne) {
  record_on("tiny:llama", DType::f32);
  const MemoryTrace clean = trace;
  const auto with_factor = [&](double factor, const char* waiver) {
    trace = clean;
    scale({1, 0, kLogits}, factor);
    return first(waiving(waiver));
  };
  const char* for_scale = R"({"stage": "logits", "cause": "scale", "reason": "r"})";
  EXPECT_EQ(with_factor(1.02, for_scale), "pass");
  EXPECT_NEAR(check(waiving(for_scale)).waived.at(0).largest_error, 0.02, 1e-5);
  for (const double factor : {0.5, 2.0, -50.0}) EXPECT_EQ(with_factor(factor, for_scale), "1 logits scale");
  EXPECT_THAT(check(waiving(for_scale)).first->message,
              HasSubstr("the relative error is 51, and its max_error is 0.1"));

  EXPECT_EQ(with_factor(2, R"({"stage": "logits", "reason": "r"})"), "pass");
  EXPECT_EQ(with_factor(-50, R"({"stage": "logits", "reason": "r"})"), "1 logits scale");
  EXPECT_EQ(with_factor(8, R"({"cause": "scale", "max_error": 7.5, "reason": "r"})"), "pass");
  EXPECT_EQ(with_factor(1.02, R"({"stage": "logits", "max_error": 0.01, "reason": "r"})"), "1 logits scale");
}

TEST_F(Judge, AWaiverCoversNanOnlyByName) {
  record_on("tiny:llama", DType::f32);
  for (const double value : {NAN, INFINITY}) {
    trace.change({5, 0, kLogits}, [&](Values& v) { v[7] = value; });
    EXPECT_EQ(first(waiving(R"({"stage": "logits", "max_error": 1e300, "reason": "r"})")),
              "5 logits non_finite");
    EXPECT_EQ(first(waiving(R"({"stage": "logits", "cause": "non_finite", "reason": "r"})")), "pass");
  }
}

TEST_F(Judge, AWaiverDoesNotCoverTheUntappedLayersBeforeItsTensor) {
  record_on("tiny:llama", DType::f32, "dropped-mlp-residual:2");
  const MemoryTrace whole = trace;
  keep_stages({Stage::output, Stage::logits});
  EXPECT_EQ(first(waiving(R"({"layer": 2, "stage": "output", "reason": "r"})")), "pass");

  trace.keep([](const TensorKey& key) { return key.id.layer != 2; });
  const CheckOptions next_layer = waiving(R"({"layer": 3, "reason": "r"})");
  EXPECT_EQ(first(next_layer), "2 layers.3.output term_dropped");
  EXPECT_THAT(check(next_layer).first->message, HasSubstr("may come from layer 2"));

  keep_stages({Stage::logits});
  for (const char* waiver : {R"({"stage": "logits", "reason": "r"})",
                             R"({"stage": "logits", "cause": "unexplained", "reason": "r"})"})
    EXPECT_EQ(first(waiving(waiver)), "2 logits unexplained");

  trace = whole;
  keep_stages({Stage::input, Stage::logits});
  EXPECT_EQ(first(waiving(R"({"layer": 3, "stage": "input", "reason": "r"})")), "pass");
  EXPECT_THAT(first(waiving(R"({"layer": 3, "reason": "r"})")), testing::StartsWith("2 layers.3.input"));
}

TEST_F(Judge, AWaiverForNoTensorOfTheModelIsRefused) {
  record_on("tiny:qwen3_5", DType::f32);
  for (const char* waiver :
       {R"({"layer": 6, "reason": "r"})", R"({"layer": 0, "stage": "k_rope", "reason": "r"})",
        R"({"stage": "router", "reason": "r"})", R"({"layer": 0, "stage": "logits", "reason": "r"})"}) {
    EXPECT_THAT(
        [&] { start_report("model", Builtin(model), waiving(waiver)); },
        testing::ThrowsMessage<InputError>(HasSubstr("waivers.json: waiver 0: the model has no tensor")));
    EXPECT_THROW(check(waiving(waiver)), InputError);
  }
}

}  // namespace
}  // namespace firstdiff
