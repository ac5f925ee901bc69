// Engines that crash, hang, lie or can do little.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

#include "tests/cli/cli.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Not;

Words toy(const std::string& does, const Words& more = {}) {
  Words words{"run",
              "--model",
              "tiny:llama",
              "--engine",
              build_dir() / "tests/toy_plugin.so",
              "--engine-option",
              "does=" + does,
              "--json"};
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

bool eventually(const std::function<bool()>& holds) {
  for (int tries = 0; tries < 3000 && !holds(); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return holds();
}

// The worker and the child that it forked.
bool both_are_gone(const fs::path& pid_file) {
  std::istringstream pids(read_file(pid_file));
  int gone = 0;
  for (std::string pid; pids >> pid;) {
    gone += eventually([&] {
      std::string number, name, state;
      return !(std::ifstream("/proc/" + pid + "/stat") >> number >> name >> state) || state == "Z";
    });
  }
  return gone == 2;
}

TEST(Watchdog, AFailureNamesItsStepAndTheStepsBeforeAreKeptAndJudged) {
  const std::tuple<const char*, const char*, const char*> cases[]{
      {"crash", "crash", "signal 11"},
      {"exit", "crash", "exited with status 0"},
      {"throw", "engine_error", "out of luck"},
      {"wrong-shape", "engine_error", "layers.0.input has shape [3]"},
      {"wrong-name", "engine_error", "no tensor layers.0.scan"}};
  for (const auto& [does, cause, message] : cases) {
    const TempDir out;
    const Outcome run = firstdiff(toy(does, {"--out", out.path()}));
    EXPECT_EQ(run.status, 1);
    EXPECT_EQ(run.first(), std::string("step 2: ") + cause);
    EXPECT_THAT(run.json()["first"]["message"].get<std::string>(), HasSubstr(message));
    EXPECT_EQ(run.json()["compared"], 2 * run.json()["coverage"]["tensors"].get<int>());
    EXPECT_EQ(firstdiff({"check", "--model", "tiny:llama", out.path() / "candidate.h5", "--json"}).first(),
              run.first());
  }
}

TEST(Watchdog, AFailureThatSaysNothingOfTheResultsIsNoVerdict) {
  const std::pair<const char*, const char*> cases[]{
      {"crash-loading", "cannot load the model: the engine was killed by signal 11"},
      {"throw-loading", "cannot load the model: unknown tensor"},
      {"adapter-throw", "which says nothing of the engine: unknown graph"},
      {"adapter-wrong-shape", "which says nothing of the engine: layers.0.input has shape [3]"},
      {"no-memory", "could not finish step 2 on this machine: out of memory"},
      {"no-memory-in-thread", "memory runs out"},
      {"killed", "memory runs out"}};
  for (const auto& [does, message] : cases) {
    const Outcome run = firstdiff(toy(does));
    EXPECT_EQ(std::pair(run.status, run.out), std::pair(2, std::string())) << does;
    EXPECT_THAT(run.err, HasSubstr(message));
  }
}

TEST(Watchdog, TheReferencesOwnCrashIsNoVerdict) {
  const TempDir prefix;
  const fs::path home = prefix.path() / "lib/firstdiff", copy = prefix.path() / "bin/firstdiff";
  fs::create_directories(home);
  fs::create_directories(copy.parent_path());
  fs::copy_file(program(), copy);
  fs::create_symlink(build_dir() / "lib/firstdiff/firstdiff-worker", home / "firstdiff-worker");
  fs::create_symlink(build_dir() / "tests/toy_plugin.so", home / "reference.so");
  const Outcome run =
      Started({copy, "run", "--model=tiny:llama", "--engine=reference", "--engine-option=does=crash"}).wait();
  EXPECT_EQ(run.status, 2);
  EXPECT_THAT(run.err, HasSubstr("own reference failed in step 2"));
}

TEST(Watchdog, AJobGoesOnWithoutTheThreadsThatCannotStart) {
  // Each thread's stack would be larger than all the memory allowed. The dump is right, and needs no engine.
  const fs::path dumps = fixtures_dir() / "dumps";
  const Outcome check =
      Started({"sh", "-c", R"(ulimit -s 4000000 && ulimit -v 2000000 && OMP_NUM_THREADS=4 exec "$@")", "sh",
               program(), "check", "--model", dumps / "model", dumps / "clean_fp32", "--json"})
          .wait();
  EXPECT_EQ(check.first(), "pass");
}

TEST(Watchdog, AnEngineMayPrintAfterTheReaderHasGone) {
  Words command = toy("flood");
  command.insert(command.begin(),
                 {"sh", "-c", R"({ "$@" 2>&1 >&3 | head -c 100000 >&2; } 3>&1)", "sh", program()});
  const Outcome run = Started(command).wait();
  EXPECT_EQ(run.first(), "pass");
  EXPECT_EQ(run.err.size(), 100000);
}

TEST(Watchdog, EveryEngineIsDestroyedAndMayCrashInThat) {
  const TempDir dir;
  const std::string farewell = "--engine-option=farewell=" + (dir.path() / "farewell").string();
  EXPECT_EQ(firstdiff(toy("nothing", {farewell, "--decode=1"})).status, 0);
  EXPECT_EQ(firstdiff(toy("little", {farewell, "--scenario=fork"})).status, 3);
  EXPECT_EQ(read_file(dir.path() / "farewell"), "3 steps\n0 steps\n");

  const Outcome run = firstdiff(toy("crash-destroying", {"--decode=1"}));
  EXPECT_EQ(run.first(), "step 2: crash");
  EXPECT_THAT(run.json()["first"]["message"].get<std::string>(), HasSubstr("in destroy"));
  EXPECT_EQ(firstdiff(toy("little-crash-destroying", {"--scenario=fork"})).status, 3);
}

TEST(Watchdog, ATensorInUnreadableMemoryIsTheEnginesCrash) {
  const Outcome run = firstdiff(toy("bad-pointer"));
  EXPECT_EQ(run.first(), "step 2: crash");
  EXPECT_THAT(run.err, HasSubstr("not in readable host memory"));
}

TEST(Watchdog, ADivergenceStandsThoughALaterScenarioCannotBeTested) {
  const TempDir dir;
  const Outcome run =
      firstdiff(toy("throw-then-no-batch", {"--scenario=all", "--stages=logits", "--out", dir.path()}));
  EXPECT_EQ(run.first(), "step 2: engine_error");
  EXPECT_THAT(read_file(dir.path() / "fork/report.md"), HasSubstr("cannot load the model"));
}

TEST(Watchdog, AHangIsAVerdictAndLeavesNoProcess) {
  const TempDir dir;
  const Outcome run =
      firstdiff(toy("hang", {"--timeout", "2", "--engine-option", "pids=" + (dir.path() / "pids").string()}));
  EXPECT_EQ(run.first(), "step 2: hang");
  EXPECT_TRUE(both_are_gone(dir.path() / "pids"));
}

TEST(Watchdog, NoChildOutlivesAHarnessThatIsKilled) {
  for (const int signal : {SIGKILL, SIGTERM}) {
    const TempDir dir, scratch;
    const fs::path pids = dir.path() / "pids";
    Words command = toy("hang", {"--engine-option", "pids=" + pids.string()});
    command.insert(command.begin(), {"env", "TMPDIR=" + scratch.path().string(), program()});
    const Started harness(command);
    ASSERT_TRUE(eventually([&] { return fs::exists(pids) && fs::file_size(pids) > 0; }));
    kill(harness.pid(), signal);
    EXPECT_EQ(harness.wait().status, 128 + signal);
    EXPECT_TRUE(both_are_gone(pids));
    EXPECT_TRUE(signal == SIGKILL || fs::is_empty(scratch.path()));
  }
}

TEST(Capabilities, WhatAnEngineCannotRunIsSkippedAndNeverPassed) {
  const Outcome one = firstdiff(toy("little", {"--scenario", "rollback"}));
  EXPECT_EQ(one.status, 3);
  EXPECT_EQ(one.json()["scenarios"][0]["verdict"], "skipped");
  EXPECT_EQ(one.json()["scenarios"][0]["reason"], "the engine rolls back at most 4 tokens, not 8");

  const Outcome all = firstdiff(toy("little", {"--scenario", "all", "--decode", "2"}));
  EXPECT_EQ(all.status, 0);
  std::map<std::string, nlohmann::json> by_name;
  const nlohmann::json& report = all.json();
  for (const auto& scenario : report["scenarios"]) by_name[scenario["name"]] = scenario;
  EXPECT_EQ(by_name["speculate"]["verdict"], "pass");
  EXPECT_EQ(by_name["fork"]["reason"], "the engine does not support several sequences, fork");
  EXPECT_EQ(firstdiff(toy("little", {"--scenario", "all", "--decode", "2", "--require-all"})).status, 3);
}

TEST(Capabilities, AnEngineThatShowsNothingDoesNotPass) { EXPECT_EQ(firstdiff(toy("silence")).status, 3); }

TEST(Capabilities, TokensAloneAreJudgedThroughTheReference) {
  const Outcome right = firstdiff(toy("silence", {"--scenario", "generate-same-prompt"}));
  EXPECT_EQ(right.first(), "pass");
  EXPECT_EQ(right.json()["scenarios"][0]["tokens_checked"], 6);
  EXPECT_EQ(firstdiff(toy("wrong-tokens", {"--scenario", "generate-same-prompt"})).first(),
            "step 0: wrong_tokens");
}

TEST(Terminal, AnEnginesOutputAndControlCharactersStayOutOfTheReport) {
  Words words = toy("nothing");
  words.pop_back();
  const Outcome run = firstdiff(words);
  EXPECT_EQ(run.status, 0);
  EXPECT_THAT(run.out, Not(testing::AnyOf(HasSubstr("\x1b"), HasSubstr("chatter"))));
  EXPECT_THAT(run.err, HasSubstr("chatter"));
}

}  // namespace
}  // namespace firstdiff::test
