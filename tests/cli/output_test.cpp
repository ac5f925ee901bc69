// What the commands write, what they leave alone, and how they end when something around them fails.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/file.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "tests/cli/cli.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using Tree = std::map<std::string, std::string>;
using Listing = std::set<std::string>;

const Listing kReports{"junit.xml", "report.html", "report.json", "report.md"};
const Words kShort{"--tokens", "5,9", "--decode", "1", "--stages", "logits"};

Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

Listing operator+(Listing names, const Listing& more) {
  names.insert(more.begin(), more.end());
  return names;
}

// Every file that is not hidden, with its content.
Tree tree_of(const fs::path& folder) {
  Tree tree;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder);
    if (entry.is_directory() || name.starts_with('.')) continue;
    tree[name] = entry.is_symlink() ? "-> " + fs::read_symlink(entry).string() : read_file(entry);
  }
  return tree;
}

Listing listing_of(const fs::path& folder) {
  Listing names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

class Output : public testing::Test {
 protected:
  std::string at(const std::string& name) const { return dir.path() / name; }
  static std::string stored(const std::string& name) { return fixtures_dir() / "formats/released" / name; }

  static Words job(const std::string& command, const Words& more, const std::string& engine = "reference") {
    return Words{command, "--model", "tiny:llama", "--engine", engine} + more;
  }
  static std::string wayward() { return build_dir() / "tests/wayward_plugin.so"; }
  Words check_into(const std::string& trace) const {
    return {"check", "--model", "tiny:llama", trace, "--out", out};
  }

  // The result that release 0.1.0 left for a run that passed.
  void put_earlier_result(const fs::path& folder) const {
    fs::create_directories(folder);
    for (const auto& [name, content] : tree_of(stored("out"))) write_file(folder / name, content);
  }

  // And for --scenario all, of which one scenario's folder is enough.
  void put_earlier_part() const {
    put_earlier_result(out / "basic");
    std::string json = read_file(out / "basic/report.json");
    write_file(out / "basic/report.json", json.insert(json.find(" --tokens"), " --scenario all"));
  }

  // Exit status 2, and not a byte changed.
  void expect_spared(const Words& words, const std::string& file) const {
    const Tree before = tree_of(dir.path());
    const Outcome refused = firstdiff(words);
    EXPECT_EQ(refused.status, 2) << testing::PrintToString(words);
    EXPECT_THAT(refused.err, AllOf(HasSubstr(file), HasSubstr("another --out")));
    EXPECT_TRUE(tree_of(dir.path()) == before) << file;
  }

  const TempDir dir;
  const fs::path out = dir.path() / "out";
};

TEST_F(Output, NoCommandReplacesAFileThatIsNotItsOwn) {
  const std::string gguf = at("m.gguf");
  fs::copy_file(fixtures_dir() / "oracles/llama3_rope_gguf/model.gguf", gguf);
  fs::create_hard_link(gguf, at("hard.h5"));
  fs::copy_file(fixtures_dir() / "oracles/presets.h5", at("other-hdf5.h5"));
  fs::copy_file(stored("rwkv7.h5"), at("trace.h5"));
  fs::create_symlink("trace.h5", at("link.h5"));
  fs::create_symlink("nowhere", at("dangling.h5"));
  for (const char* name : {"m.gguf", "hard.h5", "other-hdf5.h5", "link.h5", "dangling.h5"})
    expect_spared({"record", "--model", gguf, "--engine", "reference", "--out", at(name)}, name);

  fs::copy_file(fixtures_dir() / "oracles/llama3_rope/config.json", at("config.json"));
  write_file(at("edited.json"), "// mine\n" + read_file(stored("shrunk.json")));
  for (const char* name : {"config.json", "edited.json"})
    expect_spared(job("shrink", {"--fault", "bad-cache-offset", "--out", at(name)}, "cuda-sim"), name);

  for (const std::string& name : kReports + Listing{"candidate.h5", "reference.h5"}) {
    fs::remove_all(out);
    fs::create_directory(out);
    write_file(out / name, "notes on firstdiff: pass\n");
    expect_spared(job("run", kShort + Words{"--out", out}), name);
    if (name != "report.md") continue;
    expect_spared(check_into(stored("out/candidate.h5")), name);
    expect_spared({"diff", at("trace.h5"), at("trace.h5"), "--out", out}, name);
  }
}

TEST_F(Output, ItsOwnEarlierFilesAndEmptyOnesAreReplaced) {
  put_earlier_result(out);
  fs::copy_file(stored("shrunk.json"), out / "shrunk.json");
  fs::copy_file(stored("rwkv7.h5"), out / "trace.h5");
  write_file(out / "empty.h5", "");
  const Tree before = tree_of(out);
  EXPECT_EQ(firstdiff(job("run", kShort + Words{"--out", out})).status, 0);
  for (const char* name : {"trace.h5", "empty.h5"})
    EXPECT_EQ(firstdiff(job("record", kShort + Words{"--out", out / name})).status, 0);
  const Words faulty{"--fault", "bad-cache-offset", "--tokens", "5,9", "--decode", "1", "--out", out};
  EXPECT_EQ(firstdiff(job("shrink", faulty, "cuda-sim")).status, 1);
  for (const auto& [name, content] : tree_of(out)) EXPECT_TRUE(content != before.at(name)) << name;
}

TEST_F(Output, AResultRemovesAllOfTheEarlierOneAndNothingElse) {
  put_earlier_result(out);
  put_earlier_part();
  put_earlier_result(out / "another job");
  EXPECT_EQ(firstdiff(check_into(stored("dump"))).status, 1);
  EXPECT_EQ(listing_of(out), kReports + Listing{"another job"});
  EXPECT_TRUE(tree_of(out / "another job") == tree_of(stored("out")));

  // No run left these, though one is a trace.
  write_file(out / "reference.h5", "the user's");
  fs::copy_file(stored("out/candidate.h5"), out / "candidate.h5");
  const Listing users{"another job", "candidate.h5", "reference.h5"};
  const Words all{"--scenario", "all", "--decode", "1", "--stages", "logits", "--out", out};
  EXPECT_EQ(firstdiff(job("run", all + Words{"--engine-option", "fail=early"}, wayward())).status, 1);
  write_file(out / "fork/notes.txt", "the user's");
  EXPECT_EQ(firstdiff(check_into(stored("dump"))).status, 1);
  EXPECT_EQ(listing_of(out), kReports + users + Listing{"fork"});
  EXPECT_EQ(listing_of(out / "fork"), Listing{"notes.txt"});
}

TEST_F(Output, AReportDoesNotVouchForABaselineRecordedSince) {
  put_earlier_result(out);
  firstdiff(job("record", kShort + Words{"--out", out / "reference.h5"}, "cuda-sim"));
  firstdiff(check_into(stored("dump")));
  EXPECT_EQ(listing_of(out), kReports + Listing{"reference.h5"});
}

TEST_F(Output, NorDoesTheListOfTracesThatOutlivedTheirReports) {
  put_earlier_result(out);
  EXPECT_EQ(firstdiff(check_into(at("absent.h5"))).status, 2);
  firstdiff(job("record", kShort + Words{"--out", out / "candidate.h5"}, "cuda-sim"));
  firstdiff(check_into(stored("dump")));
  EXPECT_EQ(listing_of(out), kReports + Listing{"candidate.h5"});
}

TEST_F(Output, TracesStayWhileTheyAreWhatIsChecked) {
  put_earlier_result(out);
  fs::create_symlink(out / "candidate.h5", at("link.h5"));
  for (const std::string& trace : {at("link.h5"), at("out/reference.h5")}) {
    EXPECT_EQ(firstdiff(check_into(trace)).status, 0);
    for (const char* name : {"out/candidate.h5", "out/reference.h5"})
      EXPECT_TRUE(read_file(at(name)) == read_file(stored(name)));
  }
  firstdiff(check_into(stored("dump")));
  EXPECT_EQ(listing_of(out), kReports);
}

TEST_F(Output, AJobWithoutAVerdictLeavesNoEarlierOne) {
  const Words failing[]{job("run", {"--no-such-option", "--out", out}),
                        job("run", {"--seed", "x", "--out", out}),
                        job("run", {"--out", out, "--timeout", "0"}),
                        job("run", {"--out", out, "--scenario", "basik"}),
                        {"run", "--out", out},
                        check_into(at("absent.h5")),
                        {"diff", stored("rwkv7.h5"), at("absent.h5"), "--out", out}};
  for (const Words& words : failing) {
    put_earlier_result(out);
    put_earlier_part();
    EXPECT_EQ(firstdiff(words).status, 2);
    EXPECT_THAT(tree_of(out),
                AllOf(testing::SizeIs(4), testing::Each(testing::Key(testing::EndsWith(".h5")))))
        << testing::PrintToString(words);
  }
  firstdiff(check_into(stored("dump")));
  EXPECT_EQ(listing_of(out), kReports);
}

// Without the guard, the program cannot tell whether a trace is its own.
TEST_F(Output, AMissingGuardIsNamedAndLeavesNoEarlierVerdict) {
  put_earlier_result(out);
  fs::create_directory(at("bin"));
  fs::copy_file(program(), at("bin/firstdiff"));
  const Outcome alone = Started(Words{at("bin/firstdiff")} + check_into(stored("dump"))).wait();
  EXPECT_EQ(alone.status, 2);
  EXPECT_THAT(alone.err, HasSubstr("lib/firstdiff/firstdiff-guard: cannot be started"));
  EXPECT_EQ(listing_of(out), (Listing{"candidate.h5", "reference.h5"}));
}

TEST_F(Output, AFailedRecordingLeavesAWholeTraceAsItIs) {
  const Words failing =
      job("record", kShort + Words{"--engine-option", "fail=no", "--json", "--out"}, wayward());
  fs::copy_file(stored("out/candidate.h5"), at("base.h5"));
  const Outcome beside = firstdiff(failing + Words{at("base.h5")});
  EXPECT_EQ(beside.status, 1);
  EXPECT_TRUE(read_file(at("base.h5")) == read_file(stored("out/candidate.h5")));
  ASSERT_EQ(beside.json()["trace"], at("base.failed.h5"));
  EXPECT_THAT(beside.err, HasSubstr("base.h5 still holds the earlier trace"));
  EXPECT_EQ(firstdiff({"check", "--model", "tiny:llama", at("base.failed.h5"), "--json"}).first(),
            "step 1: engine_error");

  fs::copy_file(stored("qwen3_5-crash.h5"), at("partial.h5"));
  for (const char* name : {"new.h5", "partial.h5"})
    EXPECT_EQ(firstdiff(failing + Words{at(name)}).json()["trace"], at(name));
}

TEST_F(Output, PostedReportsHoldNoFolderPromptOrOptionValue) {
  const std::string model = at("alice's files/m");
  firstdiff({"make-model", "tiny:llama", model});
  const Outcome run = Started({fs::absolute(program()), "run", "--model", model, "--engine", wayward(),
                               "--tokens", "201,202,203", "--engine-option", "fail=hunter2", "--out", out})
                          .wait();
  EXPECT_THAT(run.out, AllOf(HasSubstr(model), HasSubstr("hunter2")));
  EXPECT_THAT(read_file(out / "report.json"),
              AllOf(HasSubstr(model), HasSubstr("fail=hunter2"), HasSubstr("201,202")));
  firstdiff({"diff", out / "reference.h5", out / "candidate.h5", "--model", model, "--out", at("diff")});
  for (const char* name : {"report.md", "junit.xml", "report.html"}) {
    const auto is_clean =
        AllOf(Not(HasSubstr(dir.path())), Not(HasSubstr(build_dir())), Not(HasSubstr("alice")),
              Not(HasSubstr("201,202")), HasSubstr(".../engine.cpp:7"));
    EXPECT_TRUE(testing::Value(read_file(out / name), AllOf(is_clean, Not(HasSubstr("hunter2")),
                                                            HasSubstr("--engine-option fail=..."))))
        << name;
    EXPECT_TRUE(testing::Value(read_file(dir.path() / "diff" / name), is_clean)) << name;
  }
}

TEST_F(Output, NoCharacterThatReordersTextGetsOut) {
  const std::string override_right_to_left = "\xe2\x80\xae",
                    isolate = "\xe2\x81\xa7";  // NOLINT(*bidirectional)
  const std::string message = "a" + override_right_to_left + isolate + "b";
  fs::copy_file(stored("rwkv7.h5"), at(message));
  const Outcome diff = firstdiff({"diff", at(message), at(message), "--out", out});
  Tree texts = tree_of(out);
  texts["stdout"] = diff.out;
  texts["stderr"] = firstdiff({"list", message}).err;
  EXPECT_THAT(texts["stdout"], HasSubstr(R"(a\xe2\x80\xae\xe2\x81\xa7b)"));
  for (const auto& [name, text] : texts)
    EXPECT_TRUE(text.find(override_right_to_left) == text.npos && text.find(isolate) == text.npos) << name;

  // Nor an attribute that the xUnit schema does not allow there.
  EXPECT_THAT(
      texts["junit.xml"],
      testing::ContainsRegex(R"(<testsuites name="firstdiff" tests="[0-9]+" failures="0" errors="0">)"));
}

TEST_F(Output, AnEmptyValueIsNotAMissingOption) {
  for (const Words& words : {job("run", {"--out", ""}), job("run", {"--precision", ""}),
                             Words{"diff", stored("rwkv7.h5"), stored("rwkv7.h5"), "--model", ""}}) {
    const Outcome refused = firstdiff(words);
    EXPECT_EQ(refused.status, 2);
    EXPECT_THAT(refused.err, HasSubstr("is empty"));
  }
}

TEST_F(Output, DiffRefusesAnotherModel) {
  const Outcome diff =
      firstdiff({"diff", stored("out/reference.h5"), stored("out/candidate.h5"), "--model", "tiny:qwen2"});
  EXPECT_EQ(diff.status, 2);
  EXPECT_THAT(diff.err, HasSubstr("reference.h5: it was recorded on another model than tiny:qwen2"));
}

TEST_F(Output, ARecordedScenarioThatRepeatsKeepsWhatItsSecondRunShowed) {
  const auto record_and_check = [&](const std::string& repeat, const std::string& fault, int status) {
    write_file(
        at("repeat.json"),
        "{" + repeat + R"("steps": [{"op": "eval", "tokens": [5, 9]}, {"op": "eval", "tokens": [7]}]})");
    fs::remove(at("t.h5"));
    const Words words{"--scenario", at("repeat.json"), "--precision", "f32", "--fault",
                      fault,        "--out",           at("t.h5")};
    EXPECT_EQ(firstdiff(job("record", words, "cuda-sim")).status, status);
    return firstdiff({"check", "--model", "tiny:llama", at("t.h5"), "--json"}).first();
  };
  EXPECT_EQ(record_and_check(R"("repeat": "bitwise", )", "", 0), "pass");
  EXPECT_EQ(record_and_check(R"("repeat": "taps-off", )", "buffer-reused-without-taps", 1),
            "step 0, logits: nondeterministic");
  EXPECT_EQ(record_and_check(R"("repeat": "bitwise", )", "unordered-sum", 1),
            "step 1, layer 0, mlp_out: nondeterministic");
  EXPECT_EQ(firstdiff({"diff", at("t.h5"), at("t.h5"), "--json"}).first(), "step 1: nondeterministic");

  const Outcome one_run = firstdiff({"check", "--model", "tiny:llama", stored("repeat.h5")});
  EXPECT_EQ(one_run.status, 3);
  EXPECT_THAT(one_run.out, HasSubstr("record it again"));
}

TEST_F(Output, PrecisionIsNeverIgnoredWithoutAWord) {
  const auto run = [&](const Words& start, const std::string& asked, const std::string& declared) {
    return firstdiff(
        job(start[0],
            Words(start.begin() + 1, start.end()) + Words{"--tokens", "5,9", "--decode", "1", "--precision",
                                                          asked, "--engine-option", "declare=" + declared},
            wayward()));
  };
  for (const Words& start : {Words{"run"}, {"generate"}, {"record", "--out", at("t.h5")}}) {
    const Outcome narrower = run(start, "f32", R"({"activations": "bf16"})");
    EXPECT_EQ(narrower.status, 2);
    EXPECT_THAT(narrower.err, AllOf(HasSubstr("--precision f32"), HasSubstr("declares bf16")));
  }
  EXPECT_EQ(run({"run"}, "f32", R"({"activations": "f32", "decode": {"activations": "f16"}})").status, 2);
  const Outcome mixed =
      run({"run"}, "f32", R"({"activations": "f32", "kv_cache": "f16", "stages": {"attn": "f16"}})");
  EXPECT_EQ(mixed.status, 0);
  EXPECT_THAT(mixed.err, Not(HasSubstr("--precision")));
  const Outcome wider = run({"run"}, "bf16", R"({"activations": "f32"})");
  EXPECT_EQ(wider.status, 0);
  EXPECT_THAT(wider.err, AllOf(HasSubstr("--precision bf16"), HasSubstr("declares f32")));
}

TEST_F(Output, AModelThatIsCutShortDuringARunIsAnErrorAndNoVerdict) {
  for (const char* decode : {"1", "2"}) {  // only the judge meets the gap; the engine meets it first
    const std::string model = at(std::string("m") + decode), weights = model + "/model.safetensors";
    firstdiff({"make-model", "tiny:llama", model});
    const Outcome run = firstdiff({"run", "--model", model, "--engine", wayward(), "--engine-option",
                                   "cut=" + weights, "--tokens", "5,9", "--decode", decode, "--out", out});
    EXPECT_EQ(run.status, 2);
    EXPECT_THAT(run.err, HasSubstr(weights + ": it changed while it was in use"));
    EXPECT_EQ(listing_of(out), Listing());
  }
}

TEST_F(Output, AClosedOrFullStderrChangesNoResult) {
  for (const std::string redirection : {"2>&-", "2>/dev/full"}) {
    const Words shell{"sh", "-c", R"(exec "$@" )" + redirection, "sh", program()};
    EXPECT_EQ(Started(shell + Words{"rum"}).wait().status, 2);
    EXPECT_EQ(Started(shell + job("run", kShort + Words{"--out", out})).wait().status, 0);
  }
}

// Waiting for the folder's lock stands in for a long prefill: neither looks for a signal.
TEST_F(Output, AnInterruptEndsAJobThatDoesNotLookForIt) {
  fs::create_directory(out);
  const fs::path lock_file = out / ".firstdiff-lock";
  const int lock = open(lock_file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  ASSERT_EQ(flock(lock, LOCK_EX), 0);
  const Started check(Words{program()} + check_into(stored("dump")));
  const auto is_waiting = [&] {
    std::error_code gone;
    return std::ranges::any_of(fs::directory_iterator("/proc/" + std::to_string(check.pid()) + "/fd", gone),
                               [&](const auto& file) { return fs::equivalent(file, lock_file, gone); });
  };
  for (int tries = 0; tries < 1000 && !is_waiting(); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  kill(check.pid(), SIGINT);
  EXPECT_EQ(check.wait().status, 128 + SIGINT);
  close(lock);
}

}  // namespace
}  // namespace firstdiff::test
