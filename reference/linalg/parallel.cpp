// OpenMP only lends the threads. With its tasks, a thread that waits for one cannot help with the loops
// inside it.
#include "reference/linalg/parallel.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace firstdiff::reference {
namespace {

struct Loop {
  const std::function<void(int64_t)>& body;
  int64_t count;
  int depth;  // among the loops that it is inside
  int64_t begun = 0, ended = 0;
  int64_t first_thrower = count;
  std::exception_ptr thrown;
};

class Team;
thread_local Team* own_team = nullptr;
thread_local int own_depth = 0;

class Team {
 public:
  void run(Loop& loop) {
    std::unique_lock lock(mutex_);
    open_.push_back(&loop);
    announce();
    while (loop.begun < loop.count) run_item(loop, lock);
    help(loop.depth, lock, [&] { return loop.ended == loop.count; });
  }

  void serve() {
    std::unique_lock lock(mutex_);
    help(0, lock, [&] { return dismissed_; });
  }

  void dismiss() {
    const std::lock_guard lock(mutex_);
    dismissed_ = true;
    announce();
  }

 private:
  void announce() {
    ++news_;
    changed_.notify_all();
  }

  void run_item(Loop& loop, std::unique_lock<std::mutex>& lock) {
    const int64_t item = loop.begun++;
    if (loop.begun == loop.count) std::erase(open_, &loop);
    lock.unlock();
    const int outer = std::exchange(own_depth, loop.depth);
    std::exception_ptr thrown;
    try {
      loop.body(item);
    } catch (...) {
      thrown = std::current_exception();
    }
    own_depth = outer;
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
        run_item(**found, lock);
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
    changed_.wait(lock, [&] { return news_ != seen; });
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<uint64_t> news_ = 0;
  std::vector<Loop*> open_;  // those with items that no thread has begun, the oldest first
  bool dismissed_ = false;
};

}  // namespace

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  if (count == 1) body(0);
  if (count <= 1) return;
  Loop loop{body, count, own_depth + 1};
  with_threads([&] { own_team->run(loop); });
  if (loop.thrown) std::rethrow_exception(loop.thrown);
}

void with_threads(const std::function<void()>& job) {
  if (own_team) return job();
  Team team;
  std::exception_ptr thrown;
#pragma omp parallel
  {
    own_team = &team;
    if (omp_get_thread_num() == 0) {
      try {
        job();
      } catch (...) {
        thrown = std::current_exception();
      }
      team.dismiss();
    } else {
      team.serve();
    }
    own_team = nullptr;
  }
  if (thrown) std::rethrow_exception(thrown);
}

}  // namespace firstdiff::reference
