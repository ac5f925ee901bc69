// Runs work in a child process, where a library's crash or endless loop costs the caller nothing.
#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace firstdiff {

using Send = std::function<void(std::string_view message)>;

struct Mishap {
  std::optional<std::string> thrown;  // the message of a std::exception; none for a crash or a loop
};

class Guarded {
 public:
  using Work = std::function<void(const Send&)>;

  // Starts the work, which may use `seconds` of CPU time between two messages, and `bytes` of new memory.
  Guarded(double seconds, size_t bytes, Work work);
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  ~Guarded();

  // Passes on each message until the work ends, and returns nothing if it ended well. Where no process could
  // be started, the work is done here instead.
  std::optional<Mishap> listen(const Send& receive);

 private:
  Work work_;
  pid_t child_ = -1;
  int pipe_ = -1;
};

}  // namespace firstdiff
