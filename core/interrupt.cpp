#include "core/interrupt.h"

#include <utility>

namespace firstdiff {
namespace {

thread_local std::function<void()> current;

}  // namespace

InterruptScope::InterruptScope(std::function<void()> check)
    : outer_(std::exchange(current, std::move(check))) {}

InterruptScope::~InterruptScope() { current = std::move(outer_); }

void poll_interrupt() {
  if (current) current();
}

}  // namespace firstdiff
