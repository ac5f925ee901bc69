// A guard is a program that does risky work on a file, so that a library's crash or endless loop costs the
// caller nothing. It reports by messages.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "core/platform/process.h"

namespace firstdiff {

using Send = std::function<void(std::string_view message)>;

struct Mishap {
  std::optional<std::string> thrown;  // the message of a std::exception; none for a crash or a loop
};

class Guard {
 public:
  // Starts a program whose main calls serve_as_guard. Throws InputError if there is none.
  Guard(const std::vector<std::string>& command, const platform::InputFile& file)
      : program_(command.at(0)), process_(command, file) {}

  // Passes on each message until the work ends, and returns nothing if it ended well. Throws InputError if
  // the program ended before its work began, since that says nothing about the file.
  std::optional<Mishap> listen(const Send& receive);

 private:
  std::string program_;
  platform::Process process_;
};

// The guard's side. The work may use `seconds` of CPU time between two messages, and `bytes` of new memory.
// Returns the exit status.
int serve_as_guard(double seconds, size_t bytes, const std::function<void(const Send&)>& work);

}  // namespace firstdiff
