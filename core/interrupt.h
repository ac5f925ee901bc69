// Lets the caller stop a long job, as on Ctrl-C, with every temporary file and worker cleaned up.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <string>

namespace firstdiff {

using Progress = std::function<void(const std::string&)>;  // hears what a job is doing now

// While it lives, poll_interrupt on this thread calls `check`, which stops the job by throwing.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> check);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  std::function<void()> outer_;
};

// Throws if the job is to stop. Any thread of a parallel_for may call it, and it takes tens of nanoseconds.
// No work should go on for a tenth of a second without it; each item of a parallel_for counts as a call.
void poll_interrupt();

// Only the job's own thread can make the checks, as Python's needs the main thread. While this lives, it
// keeps what poll_interrupt throws on that thread, for the job's other threads to see.
class SharedStop {
 public:
  SharedStop();
  SharedStop(const SharedStop&) = delete;
  SharedStop& operator=(const SharedStop&) = delete;
  ~SharedStop();

  bool has_come() const { return has_come_; }
  void check() const;  // throws that again, if it has come

 private:
  friend void poll_interrupt();

  SharedStop* outer_;
  std::atomic<bool> has_come_ = false;
  std::exception_ptr thrown_;
};

}  // namespace firstdiff
