#include "core/interrupt.h"

#include <utility>

namespace firstdiff {
namespace {

thread_local std::function<void()> current;
thread_local SharedStop* shared_stop = nullptr;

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
  if (!current) return;
  if (!shared_stop) return current();
  shared_stop->check();  // A check need not throw twice for one request, and Python's does not.
  try {
    current();
  } catch (...) {
    if (!shared_stop->has_come_) shared_stop->thrown_ = std::current_exception();
    shared_stop->has_come_ = true;
    throw;
  }
}

SharedStop::SharedStop() : outer_(std::exchange(shared_stop, this)) {}

SharedStop::~SharedStop() { shared_stop = outer_; }

void SharedStop::check() const {
  if (has_come_) std::rethrow_exception(thrown_);
}

}  // namespace firstdiff
