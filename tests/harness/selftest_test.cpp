// How many processes the CUDA engine takes, each of which would make a CUDA context, and when it has hung.
#include "harness/jobs/selftest.h"

#include <gtest/gtest.h>

#include "core/temp_dir.h"
#include "harness/jobs/model_source.h"
#include "harness/scenario/builtin.h"
#include "tests/support/on_model.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

// A copy of the program's folder of plugins, whose worker notes each time that it starts.
class CountedWorkers : public testing::Test {
 protected:
  CountedWorkers() {
    const std::filesystem::path real = build_dir() / "lib/firstdiff",
                                worker = home_.path() / "firstdiff-worker";
    for (const char* plugin : {"cuda-sim.so", "cuda-sim-mutant.so"})
      std::filesystem::create_symlink(real / plugin, home_.path() / plugin);
    write_file(worker, "#!/bin/sh\necho >> \"$0.starts\"\nexec '" + (real / "firstdiff-worker").string() +
                           "' \"$@\"\n");
    std::filesystem::permissions(worker, std::filesystem::perms::owner_all);
  }

  EngineOptions options(const std::string& engine, const std::string& fault = "") const {
    return {.home = home_.path(), .engine = engine, .precision = DType::f32, .fault = fault};
  }

  size_t processes() const { return read_file(home_.path() / "firstdiff-worker.starts").size(); }

  // The cause of the first divergence, or the verdict.
  static std::string outcome(Launcher& launcher, const std::string& preset, const std::string& scenario) {
    const Model model = open_model(preset);
    const Report report = try_scenario(launcher, model, select_scenarios(scenario, model, {}).at(0));
    const ScenarioResult& result = report.scenarios.at(0);
    return std::string(result.first ? name_of(result.first->cause) : name_of(result.verdict));
  }

 private:
  TempDir home_;
};

TEST_F(CountedWorkers, OneServesEveryModelAndScenarioOfTheCudaEngine) {
  Launcher launcher(options("cuda-sim"));
  EXPECT_EQ(outcome(launcher, "tiny:llama", "prompt-2"), "pass");
  EXPECT_EQ(outcome(launcher, "tiny:lfm2", "prompt-1"), "pass");
  EXPECT_EQ(processes(), 1);
}

TEST_F(CountedWorkers, AFaultDoesNotOutliveItsEngineNorAProcessItsFailure) {
  Launcher launcher(options("cuda-sim", "last-tile-overrun"));
  EXPECT_EQ(outcome(launcher, "tiny:qwen3", "prompt-3"), "engine_error");
  launcher.plant("missing-barrier");
  EXPECT_EQ(outcome(launcher, "tiny:qwen3", "prompt-3"), "non_finite");
  launcher.plant("stop-token-ignored");  // which this scenario does not meet
  EXPECT_EQ(outcome(launcher, "tiny:qwen3", "prompt-3"), "pass");
  EXPECT_EQ(processes(), 2);
}

TEST_F(CountedWorkers, AnyOtherPluginGetsOneForEachEngine) {
  Launcher launcher(options((build_dir() / "lib/firstdiff/cuda-sim.so").string()));
  for (int i = 0; i < 2; ++i) EXPECT_EQ(outcome(launcher, "tiny:llama", "prompt-1"), "pass");
  EXPECT_EQ(processes(), 2);
}

TEST_F(CountedWorkers, SelftestTakesOneToListTheFaultsOneWithoutThemAndOneWithThem) {
  EXPECT_TRUE(selftest(options("cuda-sim", "buffer-reused-without-taps"), 0, {}).sound());
  EXPECT_EQ(processes(), 3);
}

TEST(Selftest, OnlyAFaultThatIsMeantToHangIsGivenUpOnEarly) {
  EXPECT_EQ(timeout_for({.cause = Cause::crash}, 120, 0.1), 120);
  EXPECT_EQ(timeout_for({.cause = Cause::hang}, 120, 0.1), 5);
  EXPECT_GT(timeout_for({.cause = Cause::hang}, 120, 8), 8);
  EXPECT_EQ(timeout_for({.cause = Cause::hang}, 2, 8), 2);
}

}  // namespace
}  // namespace firstdiff::test
