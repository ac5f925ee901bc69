// Lets the caller stop a long job, as on Ctrl-C, with every temporary file and worker cleaned up.
#pragma once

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

// Called for each window that the judge replays, and at least every 50 ms while a worker is awaited.
void poll_interrupt();

}  // namespace firstdiff
