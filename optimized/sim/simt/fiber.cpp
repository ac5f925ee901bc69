#include "optimized/sim/simt/fiber.h"

#include "optimized/sim/sanitizers.h"

namespace firstdiff::sim {
namespace {

constexpr size_t kStackBytes = 256 << 10;
// An odd number of pages in all, so that the stacks' tops spread over the sets of the TLB.
constexpr size_t kStackFenceBytes = 64 << 10;
constexpr size_t kOddPage = 4 << 10;
constexpr unsigned kTsanNoSync = 1;

}  // namespace

Fiber::Fiber(void (*entry)(Transfer), unsigned serial) {
  stack_.emplace(kStackBytes + kOddPage, kStackFenceBytes);
  // Tops at one offset in their pages would all compete for the same few sets of the L1 cache.
  const size_t stagger = serial * 7 % 64 * 64;
  context_ = boost::context::detail::make_fcontext(stack_->end() - stagger, stack_->size() - stagger, entry);
  asan_bottom_ = stack_->begin();
  asan_size_ = stack_->size();
  if (under_tsan()) tsan_fiber_ = __tsan_create_fiber(0);
}

Fiber::~Fiber() {
  if (stack_ && under_tsan()) __tsan_destroy_fiber(tsan_fiber_);
}

void Fiber::switch_to(Fiber& next) {
  next.resumed_by_ = this;
  if (under_asan()) __sanitizer_start_switch_fiber(&asan_fake_stack_, next.asan_bottom_, next.asan_size_);
  if (under_tsan()) {
    tsan_fiber_ = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(next.tsan_fiber_, kTsanNoSync);
  }
  arrive(boost::context::detail::jump_fcontext(next.context_, &context_));
}

void Fiber::arrive(Transfer from) {
  land(from);
  if (under_asan()) {
    __sanitizer_finish_switch_fiber(asan_fake_stack_, &resumed_by_->asan_bottom_, &resumed_by_->asan_size_);
  }
}

}  // namespace firstdiff::sim
