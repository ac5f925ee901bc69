// The wider search for a cause, and the pooled test. tests/second_engine has a bug of each kind that they
// name.
#include <bit>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "tests/families/rig.h"
#include "tests/harness/judge_fixture.h"

namespace firstdiff {
namespace {

class Causes : public Judge {
 protected:
  void scale_every_step(TensorId id, double factor) {
    for (int event = 0; event < std::ssize(trace.header().events); ++event) scale({event, 0, id}, factor);
  }
  // Errors of a third of the tensor's size, which follow nothing.
  void spoil(const TensorKey& key) {
    trace.change(key, [&](Values& v) {
      const double size = std::sqrt(std::inner_product(v.begin(), v.end(), v.begin(), 0.0) / std::ssize(v));
      for (double& x : v)
        x += x == 0 ? 0 : size * std::ldexp(static_cast<double>(random_() % 1024) - 511.5, -10);
    });
  }

 private:
  std::mt19937_64 random_;
};

TEST_F(Causes, RandomErrorsGetNone) {
  std::vector<std::string> names{"tiny:qwen3_5"};
  if (test::full()) {
    names = {"tiny:qwen3_5_moe", "tiny:granitemoehybrid", "tiny:lfm2",    "tiny:rwkv7",     "tiny:rwkv6qwen2",
             "tiny:gemma4",      "tiny:deepseek_v3",      "tiny:gpt_oss", "tiny:falcon_h1", "tiny:jamba",
             "tiny:kimi_linear"};
  }
  for (const std::string& name : names) {
    model = open_model(name);
    const MemoryTrace clean = test::simulate(model);
    const Schema schema = reference::schema_of(model);
    std::set<Stage> done;
    for (const StageInfo& stage : schema.all()) {
      if (!done.insert(stage.id.stage).second || (!test::full() && done.size() % 4 != 0)) continue;
      for (const int event : test::full() ? std::vector{0, 1, 2} : std::vector{1}) {
        if (!clean.has({event, 0, stage.id})) continue;
        trace = clean;
        trace.keep([&](const TensorKey& key) { return key.event <= event; });
        spoil({event, 0, stage.id});
        EXPECT_EQ(first(), std::to_string(event) + " " + name_of(stage.id) + " unexplained")
            << name << ": " << check().first->message;
      }
    }
  }
}

// Layers of several kinds, borrowed tensors and quantised weights each limit where a rival may be tried.
TEST_F(Causes, RandomErrorsBehindUntracedLayersGetNone) {
  std::vector<std::pair<const char*, std::set<Stage>>> cases{{"tiny:mimo_v2_flash", {Stage::logits}}};
  if (test::full()) {
    cases.insert(cases.end(), {{"tiny:gemma3", {Stage::logits}},
                               {"tiny:gemma4", {Stage::output, Stage::logits}},
                               {"tiny:rwkv7", {Stage::output, Stage::logits}},
                               {"tiny:qwen3_5:q4_0", {Stage::output, Stage::logits}}});
  }
  for (const auto& [name, stages] : cases) {
    model = open_model(name);
    trace = test::simulate(model, {.precision = DType::f32, .scenario = "prompt-3"});
    keep_stages(stages);
    const TensorId id =
        stages.size() > 1 ? TensorId{static_cast<int>(model.layers.size()) - 1, Stage::output} : kLogits;
    spoil({0, 0, id});
    EXPECT_EQ(first(), "0 " + name_of(id) + " unexplained") << name;
  }
}

TEST_F(Causes, AStateThatIsWrongAfterACopyGetsAVerdict) {
  record_on("tiny:llama", DType::bf16, "", "save-restore");
  const auto& events = trace.header().events;
  const int restore = static_cast<int>(
      std::ranges::find(events, OpKind::restore, [](const Event& e) { return e.op.kind; }) - events.begin());
  spoil({restore, 0, {1, Stage::v_cache}});
  EXPECT_EQ(first(), std::to_string(restore) + " layers.1.v_cache unexplained");
}

TEST_F(Causes, ABugInEveryLayerIsOneFinding) {
  model = open_model("tiny:llama");
  trace = test::simulate(
      model, {.departure = "gate and up have changed places, so the activation is applied to up"});
  const ScenarioResult result = check_trace(model, trace);
  ASSERT_EQ(result.divergences.size(), 1);
  EXPECT_EQ(result.first->cause, Cause::activation);
  EXPECT_EQ(result.first->layers.size(), model.layers.size());
}

TEST_F(Causes, ABugInEveryLayerIsNamedFromTheLogitsAlone) {
  model = open_model("tiny:llama");
  trace = test::simulate(
      model, {.departure = "gate and up have changed places, so the activation is applied to up"});
  keep_stages({Stage::logits});
  const Finding finding = check().first.value();
  EXPECT_THAT(finding.message, HasSubstr("in every layer"));
  EXPECT_EQ(finding.layers.size(), model.layers.size());
  // Without the taps, that is the same as an exchange of the two weights.
  EXPECT_TRUE(finding.cause == Cause::activation ||
              std::ranges::count(finding.candidates, Cause::activation) == 1);
}

TEST_F(Causes, ABugInSomeLayersIsAFindingInEach) {
  record_on("tiny:llama", DType::f32);
  for (const int layer : {0, 2}) scale({1, 0, {layer, Stage::k_cache}}, 1.1);
  const ScenarioResult result = check_trace(model, trace);
  EXPECT_EQ(std::ranges::count(result.divergences, Stage::k_cache,
                               [](const Finding& f) { return f.tensor->stage; }),
            2);
  EXPECT_TRUE(result.first->layers.empty());
}

TEST_F(Causes, AFactorUnderTheNoiseShowsWhenPooled) {
  record_on("tiny:llama", DType::bf16);
  scale_every_step({1, Stage::mlp_out}, 1.004);
  EXPECT_THAT(first(), testing::StartsWith("0 layers.1.mlp_out "));
  EXPECT_THAT(check().first->message, HasSubstr("each element is within noise"));
}

TEST_F(Causes, OneTokenRepeatedIsNotPooled) {
  model = open_model("tiny:llama");
  Launcher launcher({test::build_dir() / "lib/firstdiff", "cuda-sim", DType::bf16});
  record(launcher, model, Scenario{.steps = {Op::eval(0, Tokens(40, 7))}}, trace);
  scale_every_step({1, Stage::mlp_out}, 1.004);
  EXPECT_THAT(check().tapped, Contains(testing::Key(TensorId{1, Stage::mlp_out})));
  EXPECT_EQ(first(), "pass");
}

TEST_F(Causes, TruncationIsNamedUnlessItIsDeclared) {
  record_on("tiny:llama", DType::bf16);
  const TensorId id{static_cast<int>(model.layers.size()) - 1, Stage::mlp_act};
  const MemoryTrace clean = trace;
  for (int event = 0; event < std::ssize(trace.header().events); ++event) {
    const Values gate = clean.read({event, 0, {id.layer, Stage::mlp_gate}}).view().values();
    const Values up = clean.read({event, 0, {id.layer, Stage::mlp_up}}).view().values();
    trace.change({event, 0, id}, [&](Values& v) {
      for (size_t i = 0; i < v.size(); ++i) {
        const auto exact = static_cast<float>(gate[i] / (1 + std::exp(-gate[i])) * up[i]);
        v[i] = std::bit_cast<float>(std::bit_cast<uint32_t>(exact) & 0xffff0000);
      }
    });
  }
  trace.keep([&](const TensorKey& key) { return key.id != TensorId{id.layer, Stage::mlp_out}; });
  EXPECT_EQ(first(), "0 " + name_of(id) + " precision");
  EXPECT_THAT(check().first->message, HasSubstr(R"("rounding": "truncating")"));

  nlohmann::json declared = nlohmann::json::parse(trace.header().precision.json_text());
  declared["stages"]["mlp_act"]["rounding"] = "truncating";
  trace.mutable_header().precision = Precision::parse(declared, "the test");
  EXPECT_EQ(first(), "pass");
}

TEST_F(Causes, AWaiverForAFittedCauseNeedsABound) {
  record_on("tiny:llama", DType::f32);
  trace.change({0, 0, kLogits}, [](Values& v) {
    for (double& x : v) x = 7 * std::tanh(x / 7);
  });
  EXPECT_EQ(first(), "0 logits activation");
  EXPECT_EQ(first({.waivers = {{.cause = Cause::activation}}}), "0 logits activation");
  EXPECT_EQ(first({.waivers = {{.cause = Cause::activation, .max_error = 0.5}}}), "pass");
  EXPECT_EQ(first({.waivers = {{.cause = Cause::unexplained}}}), "pass");
}

}  // namespace
}  // namespace firstdiff
