#include "core/interrupt.h"

#include <utility>

namespace firstdiff {
namespace {

thread_local std::function<void()> current;

}  // namespace

// The checks of the scopes around this one go on being made.
InterruptScope::InterruptScope(std::function<void()> check) : outer_(std::move(current)) {
  current = [this, check = std::move(check)] {
    if (outer_) outer_();
    check();
  };
}

InterruptScope::~InterruptScope() { current = std::move(outer_); }

void poll_interrupt() {
  if (current) current();
}

}  // namespace firstdiff
