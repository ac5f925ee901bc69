// A thread that waits for the end of its loop helps with the loops inside it, so nested loops leave none
// idle.
#include "reference/linalg/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "core/interrupt.h"
#include "core/platform/machine.h"

namespace firstdiff::reference {
namespace {

constexpr std::chrono::milliseconds kWaitBetweenPolls(20);

struct Loop {
  const std::function<void(int64_t)>& body;
  int64_t count;
  int depth;               // among the loops that it is inside
  const SharedStop& stop;  // of the outermost
  int64_t begun = 0, ended = 0;
  int64_t first_thrower = count;
  std::exception_ptr thrown;
};

class Team;
thread_local Team* own_team = nullptr;
thread_local int own_depth = 0;
thread_local const SharedStop* own_stop = nullptr;  // null outside any item

class Team {
 public:
  explicit Team(int threads) : most_helpers_(threads - 1) { own_team = this; }
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team() {
    own_team = nullptr;
    {
      const std::lock_guard lock(mutex_);
      dismissed_ = true;
      announce();
    }
    for (std::thread& helper : helpers_) helper.join();
  }

  void run(Loop& loop) {
    std::unique_lock lock(mutex_);
    open_.push_back(&loop);
    hire();
    announce();
    while (loop.begun < loop.count) run_item(loop, lock);
    help(loop.depth, lock, [&] { return loop.ended == loop.count; });
  }

 private:
  // Threads start only when there are items for them, so that a small job on a large machine stays cheap.
  void hire() {
    int64_t waiting = -1;  // The caller takes one item itself.
    for (const Loop* loop : open_) waiting += loop->count - loop->begun;
    try {
      while (std::ssize(helpers_) < most_helpers_ && std::ssize(helpers_) - busy_helpers_ < waiting)
        helpers_.emplace_back([this] { serve(); });
    } catch (const std::exception&) {
      most_helpers_ = std::ssize(helpers_);
    }
  }

  void serve() {
    own_team = this;
    const InterruptScope following([] { own_stop->check(); });
    std::unique_lock lock(mutex_);
    help(0, lock, [&] { return dismissed_; });
  }

  void announce() {
    ++news_;
    changed_.notify_all();
  }

  void run_item(Loop& loop, std::unique_lock<std::mutex>& lock) {
    if (loop.stop.has_come()) {  // This item is the last to be handed out, and its poll will throw.
      loop.ended += loop.count - 1 - loop.begun;
      loop.begun = loop.count - 1;
    }
    const int64_t item = loop.begun++;
    if (loop.begun == loop.count) std::erase(open_, &loop);
    lock.unlock();
    const int outer_depth = std::exchange(own_depth, loop.depth);
    const SharedStop* outer_stop = std::exchange(own_stop, &loop.stop);
    std::exception_ptr thrown;
    try {
      poll_interrupt();
      loop.body(item);
    } catch (...) {
      thrown = std::current_exception();
    }
    own_depth = outer_depth;
    own_stop = outer_stop;
    lock.lock();
    if (thrown && item < loop.first_thrower)
      std::tie(loop.first_thrower, loop.thrown) = std::pair(item, thrown);
    if (++loop.ended == loop.count) announce();
  }

  // Only deeper loops are helped, which bounds how many items one thread can have begun.
  template <class Done>
  void help(int depth, std::unique_lock<std::mutex>& lock, Done done) {
    while (!done()) {
      const auto found = std::ranges::find_if(open_, [&](const Loop* loop) { return loop->depth > depth; });
      if (found != open_.end()) {
        const int is_idle_helper = depth == 0 ? 1 : 0;
        busy_helpers_ += is_idle_helper;
        run_item(**found, lock);
        busy_helpers_ -= is_idle_helper;
      } else {
        wait_for_news(lock);
      }
    }
  }

  // Waking a thread takes longer than most pauses between two loops.
  void wait_for_news(std::unique_lock<std::mutex>& lock) {
    const uint64_t seen = news_;
    const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
    lock.unlock();
    while (news_ == seen && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    lock.lock();
    const auto has_news = [&] { return news_ != seen; };
    if (std::this_thread::get_id() != owner_) return changed_.wait(lock, has_news);
    if (changed_.wait_for(lock, kWaitBetweenPolls, has_news)) return;
    lock.unlock();
    try {
      poll_interrupt();
    } catch (...) {  // The loop's SharedStop has it, and parallel_for throws it once the items have ended.
    }
    lock.lock();
  }

  const std::thread::id owner_ = std::this_thread::get_id();  // It polls for the others, even while it waits.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<uint64_t> news_ = 0;
  std::vector<Loop*> open_;  // those with items that no thread has begun, the oldest first
  bool dismissed_ = false;
  int64_t most_helpers_, busy_helpers_ = 0;
  std::vector<std::thread> helpers_;
};

}  // namespace

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  poll_interrupt();
  if (count == 1) body(0);
  if (count <= 1) return;
  std::optional<SharedStop> outermost;
  Loop loop{body, count, own_depth + 1, own_stop ? *own_stop : outermost.emplace()};
  if (own_team) {
    own_team->run(loop);
  } else {
    Team(default_threads()).run(loop);
  }
  loop.stop.check();
  if (loop.thrown) std::rethrow_exception(loop.thrown);
}

int default_threads() {
  const char* text = std::getenv("OMP_NUM_THREADS");
  const int asked = text ? std::atoi(text) : 0;
  return asked > 0 ? asked : platform::usable_cores();
}

void with_threads(const std::function<void()>& job, int threads) {
  if (own_team) return job();
  Team team(threads);
  job();
}

}  // namespace firstdiff::reference
