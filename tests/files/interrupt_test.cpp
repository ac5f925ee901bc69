// A request to stop reaches every thread of a job. A fault here makes a test hang, rather than run slowly.
#include "core/interrupt.h"

#include <barrier>
#include <thread>

#include "harness/compare/diff.h"
#include "reference/linalg/parallel.h"
#include "tests/files/rig.h"
#include "tests/support/on_model.h"

namespace firstdiff::test {
namespace {

using reference::parallel_for;
using reference::with_threads;

// As Python's check, it works on one thread alone and throws once for each request.
class Interrupt : public testing::Test {
 protected:
  struct Stopped {};

  const std::thread::id owner = std::this_thread::get_id();
  std::atomic<bool> requested = false;
  const InterruptScope scope{[this] {
    EXPECT_EQ(std::this_thread::get_id(), owner);
    if (requested.exchange(false)) throw Stopped();
  }};
};

TEST_F(Interrupt, TheOwnerPollsForTheOthersWhileItWaits) {
  std::barrier all(3);
  std::atomic<bool> owner_is_done = false;
  const auto work = [&](int64_t) {
    all.arrive_and_wait();
    if (std::this_thread::get_id() == owner) owner_is_done = true;
    while (std::this_thread::get_id() != owner) {
      if (owner_is_done) requested = true;
      poll_interrupt();
    }
  };
  EXPECT_THROW(with_threads([&] { parallel_for(3, work); }, 3), Stopped);
}

TEST_F(Interrupt, NoItemBeginsAfterwardsAndTheThreadsServeTheNextLoop) {
  std::atomic<int> begun = 0, later = 0;
  const auto until_stopped = [&](int64_t) {
    ++begun;
    requested = true;
    for (;;) poll_interrupt();
  };
  with_threads(
      [&] {
        EXPECT_THROW(parallel_for(1000, [&](int64_t) { parallel_for(1000, until_stopped); }), Stopped);
        requested = false;
        parallel_for(100, [&](int64_t) { ++later; });
      },
      3);
  EXPECT_LE(begun, 3);
  EXPECT_EQ(later, 100);
}

TEST_F(Interrupt, AStopComesBeforeAnItemsOwnErrorAndCannotBeSwallowed) {
  const auto work = [&](int64_t item) {
    if (item == 0) throw std::runtime_error("the first item's own");
    requested = true;
    EXPECT_THROW(poll_interrupt(), Stopped);
  };
  EXPECT_THROW(with_threads([&] { parallel_for(2, work); }, 1), Stopped);
}

TEST_F(Interrupt, RecordingAndDiffSayWhereTheyAreAndLeaveNoFileWhenStopped) {
  const TempDir dir;
  const fs::path file = dir.path() / "t.h5";
  const Model model = open_model("tiny:llama");
  const Scenario scenario{"s", {Op::eval(0, {1, 2, 3}), Op::eval(0, {4})}};
  std::string stop_at = "recording s, step 2 of 2, past layers.1.attn";
  const Progress progress = [&](const std::string& text) {
    if (text.starts_with(stop_at)) requested = true;
  };
  Launcher launcher({.home = build_dir() / "lib/firstdiff", .engine = "reference", .progress = progress});
  EXPECT_THROW(record_to_file(launcher, model, scenario, file, {}), Stopped);
  EXPECT_TRUE(fs::is_empty(dir.path()));

  stop_at = "comparing logits, name 1 of ";
  record_to_file(launcher, model, scenario, file, {});
  const auto trace = open_hdf5_trace(file);
  EXPECT_THROW(with_threads([&] { diff_traces(*trace, *trace, {.progress = progress}); }, 1), Stopped);
}

}  // namespace
}  // namespace firstdiff::test
