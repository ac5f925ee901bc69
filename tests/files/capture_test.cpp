// Limits on capture, and the sizes of traces.
#include "harness/runner/trace_size.h"
#include "tests/files/rig.h"
#include "tests/support/on_model.h"

namespace firstdiff::test {
namespace {

using testing::ElementsAre;

class Captured : public testing::Test {
 protected:
  Report run(const Capture& capture, const std::string& scenario, const std::string& fault = "") {
    Launcher launcher = launcher_of("cuda-sim", capture, fault);
    const RunOptions options{.out = out.path(),
                             .note = [&](const std::string& text) { notes.push_back(text); }};
    return run_scenarios(launcher, "m", model, select_scenarios(scenario, model, {}), options);
  }

  // The events at which each name is there.
  std::map<std::string, std::vector<int>> held(const char* file) const {
    const auto trace = open_hdf5_trace(out.path() / file);
    std::map<std::string, std::vector<int>> events;
    for (const auto& [key, shape] : trace->shapes()) events[name_of(key.id)].push_back(key.event);
    return events;
  }

  const Model model = open_model("tiny:qwen3_5");
  const TempDir out;
  std::vector<std::string> notes;
};

TEST_F(Captured, BothTracesHoldWhatWasAskedForAndNoMore) {
  EXPECT_EQ(run(parse_capture("[0, 4-4]", "output, k_cache conv_state,logits", 4), "basic").verdict(),
            Verdict::pass);
  const std::vector<int> all{0, 1, 2, 3, 4, 5}, some{0, 4, 5};
  const std::map<std::string, std::vector<int>> expected{{"layers.0.output", all},
                                                         {"layers.4.output", all},
                                                         {"logits", all},
                                                         {"layers.0.conv_state", some},
                                                         {"layers.4.k_cache", some}};
  EXPECT_EQ(held("candidate.h5"), expected);
  EXPECT_EQ(held("reference.h5"), expected);
  EXPECT_THAT(
      notes,
      ElementsAre(testing::ContainsRegex("about [0-9.]+ kB in .* for candidate.h5 and .* for reference.h5")));

  EXPECT_EQ(run({.states_every = 0}, "basic").verdict(), Verdict::pass);
  EXPECT_FALSE(held("candidate.h5").contains("layers.4.k_cache"));
  EXPECT_EQ(run(parse_capture("0", "output", 1), "basic").verdict(), Verdict::inconclusive);
  EXPECT_EQ(run(parse_capture({}, "output", 1), "taps-off").verdict(), Verdict::pass);
}

TEST_F(Captured, ALimitRaisesNoFalseAlarmAndHidesNoBug) {
  for (const char* scenario :
       {"fork", "ragged-batch", "save-restore", "speculate", "generate-two-checkpoints"}) {
    const Report report = run({.states_every = 3}, scenario);
    EXPECT_EQ(report.verdict(), Verdict::pass) << scenario;
  }
  const Report report = run(parse_capture("1", {}, 0), "basic", "dropped-mlp-residual:1");
  ASSERT_EQ(report.verdict(), Verdict::diverged);
  EXPECT_EQ(name_of(report.scenarios[0].first->tensor.value()), "layers.1.output");
  EXPECT_EQ(run(parse_capture("0", {}, 0), "basic", "dropped-mlp-residual:1").verdict(), Verdict::diverged);
}

TEST_F(Captured, AListThatSelectsNothingIsAnError) {
  const std::tuple<const char*, const char*, const char*> cases[]{
      {"3-1", "output", "'3-1' is not a layer"},
      {"-1", "output", "'-1' is not a layer"},
      {"0-99999999999", "output", "is not a layer"},
      {",", "output", "--layers: the list is empty"},
      {"99", "output", "no layer 99"},
      {"0", "ouput", "did you mean 'output'?"},
      {"0", "k_cache", "no k_cache in those layers"}};
  for (const auto& each : cases) {
    EXPECT_THAT(input_error([&] { run(parse_capture(std::get<0>(each), std::get<1>(each), 1), "basic"); }),
                HasSubstr(std::get<2>(each)));
  }
}

TEST_F(Captured, TheEstimateIsWithinATenthOfBothTraces) {
  const std::pair<const char*, Capture> cases[]{
      {"basic", {}},
      {"prompt-65", {}},
      {"long-decode", parse_capture("3-4", {}, 8)},
      {"ragged-batch", {}},
      {"fork", {}},
      {"speculate", {}},
      {"generate-stop-token", parse_capture({}, "output,logits", 0)}};
  for (const auto& [name, capture] : cases) {
    Scenario scenario = select_scenarios(name, model, {}).at(0);
    scenario.steps.back().stop.clear();  // the estimate cannot know of a stop token
    Launcher launcher = launcher_of("cuda-sim", capture);
    run_scenarios(launcher, "m", model, {scenario}, {.out = out.path()});
    for (const char* file : {"candidate.h5", "reference.h5"}) {
      const fs::path path = out.path() / file;
      const auto estimate = static_cast<double>(
          trace_bytes(Builtin(model), scenario, capture, open_hdf5_trace(path)->header().precision));
      EXPECT_NEAR(estimate / static_cast<double>(fs::file_size(path)), 1, 0.1) << name << ", " << file;
    }
  }
  EXPECT_EQ(size_text(999'600), "1 MB");
  EXPECT_EQ(size_text(12'345'678'901), "12.3 GB");
}

TEST_F(Captured, TenTimesTheStepsTakeTenTimesTheRoomAndTheReading) {
  const auto measure = [&](int steps) {
    Launcher launcher = launcher_of("reference", parse_capture({}, "k_cache,v_cache,k_rope", 1));
    const fs::path path = out.path() / "t.h5";
    record_to_file(launcher, model, {"s", std::vector(steps, Op::eval(0, {1}))}, path, {});
    const auto trace = open_hdf5_trace(path);
    const auto reader = trace->reader();
    size_t bytes = 0;
    for (const auto& [key, shape] : trace->shapes()) {
      if (key.id.layer != 4) continue;
      for (const StoredRows& rows : reader->read_changes(key)) bytes += rows.values.bytes.size();
    }
    return std::pair(fs::file_size(path), bytes);
  };
  const auto [short_file, short_read] = measure(25);
  const auto [long_file, long_read] = measure(250);
  EXPECT_LE(long_file, 10 * short_file);
  EXPECT_EQ(long_read, 10 * short_read);
}

}  // namespace
}  // namespace firstdiff::test
