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
  EXPECT_EQ(firstdiff(toy("crash-loading")).first(), "step 0: crash");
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
  const nlohmann::json report = all.json();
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
