// While one exists, a hardware fault inside a kernel ends the block instead of the process.
#pragma once

#include <csignal>

namespace firstdiff::sim {

// Under a sanitizer it does nothing: the sanitizer's own report has the source line.
class FaultTrap {
 public:
  FaultTrap();
  ~FaultTrap();
  FaultTrap(const FaultTrap&) = delete;
  FaultTrap& operator=(const FaultTrap&) = delete;

 private:
  stack_t previous_stack_{};
};

}  // namespace firstdiff::sim
