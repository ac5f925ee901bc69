// Tries work in a child process, where a library's crash or endless loop costs the caller nothing.
#pragma once

#include <functional>
#include <optional>
#include <string>

namespace firstdiff {

// Restarts the clock of the guarded work.
using Progressed = std::function<void()>;

struct Mishap {
  std::optional<std::string> thrown;  // the message of a std::exception; none for a crash or a loop
};

// The work may use `seconds` of CPU time between its calls of Progressed, and `bytes` of new memory. Nothing
// if it ended well, or if no process could be started.
std::optional<Mishap> try_in_child(double seconds, size_t bytes,
                                   const std::function<void(const Progressed&)>& work);

}  // namespace firstdiff
