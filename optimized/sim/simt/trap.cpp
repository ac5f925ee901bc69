#include "optimized/sim/simt/trap.h"

#include <iterator>

#include "core/platform/signals.h"
#include "optimized/sim/sanitizers.h"
#include "optimized/sim/simt/block.h"

namespace firstdiff::sim {
namespace {

constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE};
struct sigaction previous_actions[std::size(kSignals)];
// The fault may be that the fiber's stack is full.
alignas(64) std::byte handler_stack[64 << 10];

void restore_actions() {
  for (size_t i = 0; i < std::size(kSignals); ++i) sigaction(kSignals[i], &previous_actions[i], nullptr);
}

void on_fault(int signal, siginfo_t* info, void* /*context*/) {
  const platform::FaultOrigin origin = platform::origin_of(*info);
  const bool was_sent = origin == platform::FaultOrigin::sent;
  if (was_sent || !in_block()) {
    // Not a kernel's. A fault happens again on return, and meets the program's own handler.
    restore_actions();
    if (was_sent) raise(signal);
    return;
  }
  if (signal == SIGFPE) abandon_block({cudaErrorLaunchFailure, "integer division by zero"});
  if (origin == platform::FaultOrigin::no_address) {
    abandon_block({cudaErrorMisalignedAddress, "a misaligned vector access, or a wild pointer"});
  }
  abandon_block({cudaErrorIllegalAddress, "access", info->si_addr});
}

}  // namespace

FaultTrap::FaultTrap() {
  if (under_sanitizer()) return;
  stack_t stack{};
  stack.ss_sp = handler_stack;
  stack.ss_size = sizeof handler_stack;
  sigaltstack(&stack, &previous_stack_);
  struct sigaction action {};
  action.sa_sigaction = on_fault;
  // The handler leaves by a jump, which would keep the signal blocked without SA_NODEFER.
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  for (size_t i = 0; i < std::size(kSignals); ++i) sigaction(kSignals[i], &action, &previous_actions[i]);
}

FaultTrap::~FaultTrap() {
  if (under_sanitizer()) return;
  restore_actions();
  sigaltstack(&previous_stack_, nullptr);
}

}  // namespace firstdiff::sim
