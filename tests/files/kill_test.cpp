// Whatever stops a run, two results are never mixed, and a partial one has no report.json.
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <barrier>
#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include "core/platform/process.h"
#include "harness/trace/hdf5_trace.h"
#include "harness/trace/staged_file.h"
#include "reference/schema.h"
#include "tests/cli/cli.h"
#include "tests/files/rig.h"
#include "tests/support/on_model.h"

namespace firstdiff::test {
namespace {

using Files = std::map<std::string, std::string>;
using testing::IsEmpty;

void put_files(const fs::path& folder, const Files& files) {
  for (const auto& [name, content] : files) {
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, content);
  }
}

bool any_file(const fs::path&) { return true; }

enum class Ending { killed, finished, untraceable };

// A kill before any other call leaves the same names as one before the next of these.
bool is_about_to_change_names(pid_t child) {
  constexpr std::array kChanging{SYS_renameat, SYS_renameat2, SYS_unlinkat,
                                 SYS_mkdirat,
#ifdef SYS_rename
                                 SYS_rename,   SYS_unlink,    SYS_mkdir,
                                 SYS_rmdir
#endif
  };
  __ptrace_syscall_info call{};
  ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof call, &call);
  if (call.op != PTRACE_SYSCALL_INFO_ENTRY) return false;
  if (call.entry.nr == SYS_openat) return (call.entry.args[2] & O_CREAT) != 0;
  return std::ranges::count(kChanging, static_cast<int>(call.entry.nr)) > 0;
}

Ending kill_at_system_call(int number, const std::function<void()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    if (ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0) _exit(1);
    std::raise(SIGSTOP);
    work();
    _exit(0);
  }
  int status = 0;
  for (int calls = 0; waitpid(child, &status, 0) == child && WIFSTOPPED(status);) {
    if (WSTOPSIG(status) == SIGSTOP) ptrace(PTRACE_SETOPTIONS, child, nullptr, PTRACE_O_TRACESYSGOOD);
    if (is_about_to_change_names(child) && calls++ == number) {
      kill(child, SIGKILL);
    } else {
      ptrace(PTRACE_SYSCALL, child, nullptr, nullptr);
    }
  }
  return WIFSIGNALED(status)        ? Ending::killed
         : WEXITSTATUS(status) == 0 ? Ending::finished
                                    : Ending::untraceable;
}

bool is_part_of(const Files& some, const Files& all) { return std::ranges::includes(all, some); }

// The files are all of one result, and beside a report.json stands the whole of its folder.
bool shows_one_result(const Files& shown, const Files& result) {
  return is_part_of(shown, result) && std::ranges::all_of(result, [&](const auto& file) {
           return shown.contains(file.first) ||
                  !(shown.contains("report.json") ||
                    shown.contains(fs::path(file.first).replace_filename("report.json")));
         });
}

// Releases that swapped links could be killed with `current` leading either way.
TEST(StagedFolder, RescuesTheFilesThatAnEarlierReleaseLeftAsLinks) {
  const Files old{{"a", "old"}, {"gone", "old"}, {"sub/b", "old"}};
  const Files fresh{{"a", "new"}, {"sub/b", "new"}, {"sub/c", "new"}};
  for (const std::string current : {"old", "new"}) {
    const TempDir out;
    const fs::path hidden = ".firstdiff-out-AbC123/files", work = out.path() / hidden;
    put_files(work / "old", old);
    put_files(work / "new", fresh);
    write_file(work.parent_path() / "lock", "");
    fs::create_symlink(current, work / "current");
    fs::create_directory(out.path() / "sub");
    for (const fs::path name : {"a", "gone", "sub/b", "sub/c"})
      fs::create_symlink((name.has_parent_path() ? ".." / hidden : hidden) / "current" / name,
                         out.path() / name);
    require_replaceable(out.path(), {"a"}, any_file);
    EXPECT_EQ(visible_files(out.path()), current == "old" ? old : fresh);
    EXPECT_THAT(leftovers(out.path()), IsEmpty());
  }
}

TEST(StagedFolder, LeavesALiveRunAndTheUsersFoldersAlone) {
  const TempDir out;
  put_files(out.path(),
            {{"firstdiff-report/x", "user"}, {".firstdiff-out-backup/x", "user"}, {"b/x", "user"}});
  StagedFolder first(out.path());
  put_files(first.path(), {{"a", "first"}});
  write_whole_file(out.path() / "c", "second");
  first.commit();
  EXPECT_THAT(input_error([&] {
                replace_files(out.path(), any_file, [](StagedFolder& s) {
                  put_files(s.path(), {{"a", ""}, {"b", ""}});
                  s.commit();
                });
              }),
              HasSubstr("/b: cannot be written: it is not a plain file"));
  EXPECT_EQ(visible_files(out.path()),
            (Files{{"a", "first"}, {"b/x", "user"}, {"c", "second"}, {"firstdiff-report/x", "user"}}));
  EXPECT_EQ(read_file(out.path() / ".firstdiff-out-backup/x"), "user");
}

TEST(StagedFolder, SparesAFileThatAppearsWhileItIsBeingFilled) {
  const TempDir out;
  StagedFolder staged(out.path());
  put_files(staged.path(), {{"a", "new"}, {"b", "new"}});
  put_files(out.path(), {{"b", "user"}});
  EXPECT_THAT(input_error([&] { staged.commit(); }), HasSubstr("/b: will not be replaced"));
  EXPECT_EQ(visible_files(out.path()), (Files{{"b", "user"}}));
}

TEST(StagedFolder, TwoThatCommitAtOnceLeaveTheFilesOfOne) {
  const auto files_of = [](const std::string& writer) {
    Files files;
    for (int i = 0; i < 20; ++i) files[std::to_string(i)] = writer;
    return files;
  };
  for (int round = 0; round < 10; ++round) {
    const TempDir out;
    std::barrier filled(2);
    const auto write = [&](const std::string& writer) {
      StagedFolder staged(out.path(), any_file);
      put_files(staged.path(), files_of(writer));
      filled.arrive_and_wait();
      EXPECT_NO_THROW(staged.commit());
    };
    std::thread other(write, "one");
    write("two");
    other.join();
    ASSERT_THAT(visible_files(out.path()), testing::AnyOf(files_of("one"), files_of("two")));
    ASSERT_THAT(leftovers(out.path()), IsEmpty());
  }
}

class Stopped : public testing::Test {
 protected:
  // The two seeds give results that differ in every file.
  Words command(const std::string& what, int seed) const {
    const Words start{"env", "TMPDIR=" + scratch.path().string(), program(), what, "--model", model.path};
    Words rest{"--engine", "reference",
               "--seed",   std::to_string(seed),
               "--decode", std::to_string(seed + 1),
               "--out",    what == "run" ? out : out / "candidate.h5"};
    if (what == "check") rest = {scratch.path() / (std::to_string(seed) + ".h5"), "--out", out};
    rest.insert(rest.begin(), start.begin(), start.end());
    return rest;
  }

  Files result_of(const std::string& what, int seed) const {
    const Outcome run = Started(command(what, seed)).wait();
    EXPECT_EQ(run.status, 0) << run.err;
    return visible_files(out);
  }

  // A job that keeps reports takes the earlier ones away if it has no verdict of its own.
  Files left_by_failed(const std::string& what) const {
    Files left = earlier;
    for (const char* report : kReportFiles) {
      if (what != "record") left.erase(report);
    }
    return left;
  }

  void SetUp() override {
    for (const int seed : {1, 0}) {
      earlier = result_of("run", seed);
      fs::copy_file(out / "candidate.h5", scratch.path() / (std::to_string(seed) + ".h5"));
    }
    earlier["notes.txt"] = "the user's";
    put_files(out, earlier);
  }

  const Model model = open_model("tiny:llama");
  const TempDir dir, scratch;
  const fs::path out = dir.path() / "out";
  Files earlier;
};

TEST_F(Stopped, AKillAtAnySystemCallLeavesOneResultWhichTheNextClearsAway) {
  const auto with_part = [](const Files& run, bool traces_too) {
    Files all;
    for (auto [name, content] : run) {
      if (traces_too || !name.ends_with(".h5")) all[name] = content;
      if (name == "report.json") content.insert(content.find(" run --model"), " --scenario all");
      all["basic/" + name] = content;
    }
    return all;
  };
  const auto small_run = [&](int seed) {
    Words words = command("run", seed);
    words.insert(words.end(), {"--stages", "logits"});
    fs::remove_all(out);
    EXPECT_EQ(Started(words).wait().status, 0);
    return visible_files(out);
  };
  const Files old = with_part(small_run(0), true), fresh = with_part(small_run(1), false);
  const Files next{{"report.md", fresh.at("report.md")}, {"notes.txt", "the user's"}};
  const auto replace_by = [&](const Files& files) {
    replace_result(out, {}, [&](const fs::path& staged) { put_files(staged, files); });
  };

  std::set<size_t> sizes_of_old, sizes_of_new;
  for (int call = 0;; ++call) {
    fs::remove_all(out);
    put_files(out, old);
    write_file(out / "notes.txt", "the user's");
    const Ending ending = kill_at_system_call(call, [&] { replace_by(fresh); });
    if (ending == Ending::untraceable) GTEST_SKIP() << "ptrace is not allowed here";
    Files shown = visible_files(out);
    shown.erase("notes.txt");
    ASSERT_TRUE(shows_one_result(shown, old) || shows_one_result(shown, fresh)) << call;
    if (ending == Ending::finished) {
      EXPECT_TRUE(shown == fresh);
      break;
    }
    (is_part_of(shown, old) ? sizes_of_old : sizes_of_new).insert(shown.size());
    replace_by({{"report.md", next.at("report.md")}});
    ASSERT_TRUE(visible_files(out) == next) << call;
    ASSERT_THAT(leftovers(out), IsEmpty()) << call;
    ASSERT_FALSE(fs::exists(out / "basic")) << call;
  }
  EXPECT_EQ(sizes_of_old.size(), old.size() + 1);
  EXPECT_EQ(sizes_of_new.size(), fresh.size());
}

pid_t child_of(pid_t parent) {
  for (const auto& entry : fs::directory_iterator("/proc")) {
    std::string name, state;
    pid_t pid = 0, its_parent = 0;
    if (std::ifstream(entry.path() / "stat") >> pid >> name >> state >> its_parent && its_parent == parent)
      return pid;
  }
  return 0;
}

TEST_F(Stopped, TheHarnessMayBeKilledAtAnyMoment) {
  std::mt19937 random(1);
  int killed = 0;
  for (const auto& [what, trials] : {std::pair("run", 50), {"record", 10}, {"check", 10}}) {
    put_files(out, earlier);
    const auto start = std::chrono::steady_clock::now();
    const Files later = result_of(what, 1);
    const auto duration = std::chrono::steady_clock::now() - start;
    for (int trial = 0; trial < trials; ++trial) {
      put_files(out, earlier);
      const Started harness(command(what, 1));
      std::this_thread::sleep_for(duration * (random() % 1000) / 1000);
      kill(harness.pid(), trial % 5 == 4 ? SIGTERM : SIGKILL);
      const int status = harness.wait().status;
      killed += status > 128;
      const Files shown = visible_files(out);
      ASSERT_TRUE(shown == later ||
                  (status > 128 && (shows_one_result(shown, earlier) || shows_one_result(shown, later))))
          << what << ", trial " << trial;
      ASSERT_TRUE(shown.contains("notes.txt"));
    }
    result_of(what, 0);
    EXPECT_THAT(leftovers(out), IsEmpty());
  }
  RecordProperty("killed", killed);
  EXPECT_GT(killed, 10);
}

// The kill comes from inside the harness, after a random number of the engine's tensors.
TEST_F(Stopped, TheEngineMayBeKilledAtAnyMoment) {
  struct Killer : TraceSink {
    void add(const TensorKey& key, const TensorView& value) override {
      if (--tensors == 0) kill(worker, SIGABRT);
      file->add(key, value);
    }
    void finish(const TraceHeader& header) override { file->finish(header); }

    std::unique_ptr<TraceSink> file;
    int tensors = 0;
    pid_t worker = 0;
  };
  const Schema table = reference::schema_of(model);
  const Scenario scenario = select_scenarios("basic", model, {}).at(0);
  const int per_step = static_cast<int>(table.all().size());
  std::mt19937 random(2);
  std::set<int> last_steps;
  for (int trial = 0; trial < 30; ++trial) {
    Killer killer;
    killer.file = create_hdf5_trace(out / "candidate.h5", table);
    killer.tensors = 1 + static_cast<int>(random() % (per_step * (scenario.steps.size() - 1)));
    Launcher launcher = launcher_of(build_dir() / "lib/firstdiff/reference.so");  // as a user's plugin
    record(launcher, model, scenario, killer, true, [&](const EngineInfo&, const Precision&) {
      killer.worker = child_of(getpid());
      if (killer.worker == 0) throw std::logic_error("there is no worker");
    });
    const ScenarioResult result =
        check_trace(model, *open_hdf5_trace(out / "candidate.h5"), {.impact = false});
    ASSERT_EQ(result.verdict, Verdict::diverged);
    EXPECT_EQ(result.first->cause, Cause::crash);
    EXPECT_EQ(result.compared, result.first->step * per_step);
    last_steps.insert(result.first->step);
  }
  EXPECT_GT(last_steps.size(), 3);
}

TEST_F(Stopped, TheTemporaryFilesOfAKilledRunGoWithTheNextRun) {
  const Words run{
      "env",      "TMPDIR=" + scratch.path().string(), program(), "run", "--model", "tiny:llama", "--engine",
      "reference"};
  Words endless = run;
  endless.insert(endless.end(), {"--decode", "2000"});
  const Started harness(endless);
  for (int i = 0; i < 3000 && child_of(harness.pid()) == 0; ++i)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  kill(harness.pid(), SIGKILL);
  harness.wait();
  EXPECT_THAT(leftovers(scratch.path()), testing::Not(IsEmpty()));
  EXPECT_EQ(Started(run).wait().status, 0);
  EXPECT_THAT(leftovers(scratch.path()), IsEmpty());
}

TEST_F(Stopped, AFileSizeLimitIsAnErrorThatLosesNoTrace) {
  const size_t candidate = earlier.at("candidate.h5").size(), reference = earlier.at("reference.h5").size();
  const std::pair<const char*, size_t> cases[]{
      {"run", 512},          {"run", std::min(candidate, reference) / 2},
      {"run", candidate},    {"record", 8192},
      {"record", candidate}, {"check", 512}};
  for (const auto& [what, bytes] : cases) {
    put_files(out, earlier);
    Words limited = command(what, 1);
    limited.insert(limited.begin(),
                   {"sh", "-c", "ulimit -f " + std::to_string(bytes / 512) + "; exec \"$@\"", "sh"});
    const Outcome run = Started(limited).wait();
    EXPECT_EQ(run.status, 2) << what << bytes;
    EXPECT_THAT(run.err, AllOf(HasSubstr("cannot be written: File too large"),
                               testing::Not(HasSubstr(".firstdiff-out"))));
    EXPECT_TRUE(visible_files(out) == left_by_failed(what));
    EXPECT_THAT(leftovers(out), testing::Each(testing::EndsWith(".firstdiff-traces")));
  }
}

// In a mount namespace of this process's own, which nothing else sees.
bool mount_small_disk(const fs::path& folder) {
  const std::string user = std::to_string(geteuid()), group = std::to_string(getegid());
  if (unshare(CLONE_NEWNS) != 0) {
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0) return false;
    std::ofstream("/proc/self/setgroups") << "deny";
    std::ofstream("/proc/self/uid_map") << user + " " + user + " 1";
    std::ofstream("/proc/self/gid_map") << group + " " + group + " 1";
  }
  return mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         mount("none", folder.c_str(), "tmpfs", 0, "size=32m") == 0;
}

TEST_F(Stopped, AFullDiskIsAnErrorThatLosesNoTrace) {
  // Within a chroot, a process loses its own program's path once it has left its mount namespace.
  set_guard_folder(platform::own_program().parent_path().parent_path() / "lib" / "firstdiff");
  if (!mount_small_disk(dir.path())) GTEST_SKIP() << "a tmpfs cannot be mounted here";
  put_files(out, earlier);
  const fs::path filler = dir.path() / "filler";
  const auto leave_free = [&](uintmax_t bytes) {
    write_file(filler, std::string(fs::space(out).available - bytes, 'x'));
  };
  const uintmax_t free = fs::space(out).available;
  uintmax_t needed = 0;
  for (const auto& [name, content] : earlier) needed += content.size();

  // The disk fills after the run has found room, at points from its first write to its reports.
  Launcher launcher = launcher_of("reference");
  for (const int percent : {0, 1, 15, 30, 45, 48, 50, 60, 75, 90, 95, 99}) {
    const RunOptions options{.out = out,
                             .note = [&](const std::string&) { leave_free(needed * percent / 100); }};
    EXPECT_THAT(input_error([&] {
                  run_scenarios(launcher, "m", model, select_scenarios("basic", model, {1, {}, 2}), options);
                }),
                HasSubstr("No space left on device"))
        << percent;
    fs::remove(filler);
    EXPECT_TRUE(visible_files(out) == earlier);
    EXPECT_EQ(fs::space(out).available, free) << percent;
  }

  leave_free(100 * 4096);
  for (const char* what : {"record", "run"}) {
    const Outcome early = Started(command(what, 1)).wait();
    EXPECT_EQ(early.status, 2);
    EXPECT_THAT(early.err,
                testing::ContainsRegex("need about [0-9.]+ MB, but the disk has 4[01][0-9] kB free"));
    EXPECT_TRUE(visible_files(out) == left_by_failed(what));
  }
  umount2(dir.path().c_str(), MNT_DETACH);
}

}  // namespace
}  // namespace firstdiff::test
