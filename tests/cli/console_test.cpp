// What a terminal gets, and a pipe does not.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>

#include "harness/cli/console.h"
#include "tests/cli/cli.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

const Words kFaultyRun{
    "run", "--model", "tiny:llama", "--engine", "cuda-sim", "--fault", "dropped-mlp-residual:1"};

// Both streams, as a terminal receives them.
std::string on_terminal(const std::string& variable, const Words& arguments) {
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  EXPECT_EQ(unlockpt(terminal), 0);
  Words words{
      "sh",     "-c",     R"(exec "$@" >"$0" 2>&1)", ptsname(terminal), "env", "-u", "NO_COLOR", "TERM=xterm",
      variable, program()};
  words.insert(words.end(), arguments.begin(), arguments.end());
  const Started child(words);
  std::string text;
  std::array<char, 4096> buffer{};
  for (ssize_t count = 0; (count = read(terminal, buffer.data(), buffer.size())) > 0;)
    text.append(buffer.data(), count);
  child.wait();
  close(terminal);
  return text;
}

TEST(Console, ColourAndProgressAreForTerminals) {
  EXPECT_THAT(on_terminal("NO_COLOR=", kFaultyRun),
              AllOf(HasSubstr("\033[1;31mDIVERGED\033[0m"), HasSubstr("\rrunning basic")));
  EXPECT_THAT(on_terminal("NO_COLOR=1", kFaultyRun),
              AllOf(HasSubstr("\nDIVERGED  "), Not(HasSubstr("\033"))));
  EXPECT_THAT(on_terminal("TERM=dumb", kFaultyRun), AllOf(Not(HasSubstr("running")), Not(HasSubstr("\033"))));
  const Outcome piped = firstdiff(kFaultyRun);
  EXPECT_EQ((piped.out + piped.err).find_first_of("\033\r"), std::string::npos);
}

TEST(Console, ALogGetsNoLineForAShortJobAndThenOneAtGrowingGaps) {
  cli::ProgressLog log;
  std::string lines;
  for (int second = 0; second <= 200; ++second) lines += log.line_at(second, "judging").value_or("");
  EXPECT_EQ(lines,
            "firstdiff: [0:10] judging\nfirstdiff: [0:20] judging\nfirstdiff: [0:40] judging\n"
            "firstdiff: [1:20] judging\nfirstdiff: [2:20] judging\nfirstdiff: [3:20] judging\n");
  EXPECT_FALSE(log.line_at(1000, ""));  // The job has ended, and is printing its result.
}

TEST(Console, TheTableHasARowForEachLayer) {
  EXPECT_THAT(
      firstdiff(kFaultyRun).out,
      AllOf(ContainsRegex("\nlayer +mixer +tensors +stage +step +score +max abs +rel L2 +accumulated"),
            ContainsRegex("\n +0 +attention +[0-9]+ ok [^\n]* \\.{6}\n"),
            ContainsRegex("\n +1 +attention +4 DIVERGED +output +2 [^\n]* \\.\\.XXXX\n")));
}

TEST(Console, ControlCharactersOfADumpNeverReachIt) {
  const TempDir dir;
  const std::filesystem::path dump = dir.path() / "d\033]0;title\a\xff";
  std::filesystem::copy(fixtures_dir() / "dumps/clean_fp32", dump);
  std::string manifest = read_file(dump / "manifest.json");
  std::filesystem::remove(dump / "manifest.json");
  write_file(dump / "manifest.json",
             manifest.replace(manifest.find("transformers"), 12, R"(e\u001b[2J\u009b\u007f\u0008)"));
  for (const Words& words :
       {Words{"diff", dump, dump}, {"diff", dump, dump, "--json"}, {"diff", dump, dump / "0"}}) {
    const std::string text = on_terminal("NO_COLOR=1", words);
    EXPECT_THAT(text, HasSubstr("]0;title"));
    EXPECT_EQ(text.find_first_of("\033\a\b\x7f\x9b\xff"), std::string::npos) << text;
  }
}

}  // namespace
}  // namespace firstdiff::test
