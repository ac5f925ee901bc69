// What only the emulator lets a test see or change. On a GPU these do nothing.
#pragma once

#include <memory>
#include <string>

namespace firstdiff::test {

// "_asan", "_tsan" or nothing.
std::string sanitizer();

class Probe {
 public:
  Probe();
  ~Probe();

  // Whether a kernel with this in its name has run since the probe was made.
  void expect_ran(const std::string& kernel, bool wanted = true);
  void reverse_threads();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace firstdiff::test
