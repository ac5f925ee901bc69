// A thread runs until it waits or ends, then hands over directly to the next. A warp keeps the core until all
// its lanes are at __syncthreads or done, so warps drift as far apart as the kernel's barriers allow.
#include "optimized/sim/simt/block.h"

#include <pthread.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "optimized/sim/sanitizers.h"
#include "optimized/sim/simt/fiber.h"
#include "optimized/sim/simt/warp.h"

namespace firstdiff::sim {
namespace {

constexpr unsigned kNobody = kMaxThreadsPerBlock;

struct Thread {
  uint3 index;
  unsigned lane;
  Fiber* fiber;  // Null before the thread starts and after it ends.
};

constexpr unsigned low_bits(unsigned count) { return count >= 32 ? ~0U : (1U << count) - 1; }

void fiber_main(Transfer from);

class Block {
 public:
  void begin_kernel(const KernelCall& call, Picker picker) {
    run_thread_ = call.run_thread;
    bound_ = call.bound.get();
    picker_ = picker;
    sanitized_ = under_sanitizer();
    const dim3 size = call.shape.block;
    thread_count_ = 0;
    for (unsigned z = 0; z < size.z; ++z) {
      for (unsigned y = 0; y < size.y; ++y) {
        for (unsigned x = 0; x < size.x; ++x, ++thread_count_) {
          threads_[thread_count_] = {{x, y, z}, thread_count_ % kLanes, nullptr};
        }
      }
    }
    warp_count_ = (thread_count_ + kLanes - 1) / kLanes;
    for (; fiber_count_ < thread_count_; ++fiber_count_) {
      fibers_[fiber_count_] = std::make_unique<Fiber>(fiber_main, fiber_count_);
      idle_[fiber_count_] = fibers_[fiber_count_].get();
    }
  }

  std::optional<Fault> run() {
    for (unsigned w = 0; w < warp_count_; ++w) warps_[w].start(low_bits(thread_count_ - w * kLanes));
    ready_warps_ = low_bits(warp_count_);
    live_ = thread_count_;
    at_barrier_ = 0;
    order_all_threads();
    host_thread_ = pthread_self();
    host_.switch_to(enter(pick_in(picker_.pick(ready_warps_))));
    running_ = nullptr;
    order_all_threads();
    if (!fault_ && live_ > 0) fault_ = deadlock();
    if (fault_) {
      for (auto& fiber : fibers_) fiber.reset();
      fiber_count_ = busy_ = 0;
    }
    return std::exchange(fault_, std::nullopt);
  }

  // The life of a fiber: one thread after another, of any block of any kernel.
  [[noreturn]] void serve(Transfer from) {
    running_->arrive(from);
    if (under_tsan()) __tsan_acquire(&threads_[id_]);
    for (;;) {
      run_thread_(bound_);
      end_thread();
    }
  }

  Handoff wait_for_block(int line) {
    if (at_barrier_ > 0 && line != barrier_line_)
      fail_kernel("threads wait at different __syncthreads calls");
    barrier_line_ = line;
    warps_[id_ / kLanes].at_barrier |= 1U << id_ % kLanes;
    if (++at_barrier_ == live_) open_barrier();
    return pass_to(pick_next());
  }

  Handoff wait_for_warp(unsigned mask, void* operand, Combine combine) {
    Warp& warp = warps_[id_ / kLanes];
    const unsigned lane = id_ % kLanes;
    if ((mask >> lane & 1) == 0) fail_kernel("a lane is missing from the mask of its own warp operation");
    Meeting& meeting = warp.join(lane, mask, operand, combine);
    if (warp.is_complete(meeting)) conclude(warp, meeting);
    return pass_to(pick_next());
  }

  [[noreturn]] void abandon(Fault fault) {
    if (fault.address && running_->overflowed_at(*fault.address)) {
      fault = {cudaErrorLaunchFailure, "the thread overflowed its stack"};
    }
    fault_ = fault;
    if (under_tsan()) __tsan_release(&threads_[id_]);
    running_->switch_to(host_);
    __builtin_unreachable();
  }

  bool is_running() const { return running_ != nullptr && pthread_equal(host_thread_, pthread_self()) != 0; }

 private:
  [[gnu::noinline]] void conclude(Warp& warp, Meeting& meeting) {
    order_lanes(id_ / kLanes, meeting.arrived, __tsan_acquire);
    meeting.combine(warp.operands, meeting.arrived);
    order_lanes(id_ / kLanes, meeting.arrived, __tsan_release);
    warp.dismiss(meeting);
  }

  [[gnu::noinline]] void open_barrier() {
    order_all_threads();
    for (unsigned w = 0; w < warp_count_; ++w) {
      warps_[w].ready = std::exchange(warps_[w].at_barrier, 0);
      if (warps_[w].ready != 0) ready_warps_ |= 1U << w;
    }
    at_barrier_ = 0;
    restart_ = true;
  }

  [[gnu::always_inline]] void end_thread() {
    Warp& warp = warps_[id_ / kLanes];
    warp.live &= ~(1U << id_ % kLanes);
    for (unsigned i = warp.meeting_count; i-- > 0;) {
      if (warp.is_complete(warp.meetings[i])) conclude(warp, warp.meetings[i]);
    }
    if (--live_ == at_barrier_ && live_ > 0) open_barrier();
    threads_[id_].fiber = nullptr;
    if (!sanitized_) idle_[--busy_] = running_;
    hand_off(pass_to(pick_next()));
  }

  unsigned pick_in(unsigned w) {
    const unsigned lane = picker_.pick(warps_[w].ready);
    warps_[w].ready &= ~(1U << lane);
    return w * kLanes + lane;
  }

  [[gnu::always_inline]] unsigned pick_next() {
    const unsigned w = id_ / kLanes;
    if (warps_[w].ready != 0 && !restart_) [[likely]] {
      return pick_in(w);
    }
    restart_ = false;
    if (warps_[w].ready == 0) ready_warps_ &= ~(1U << w);
    return ready_warps_ == 0 ? kNobody : pick_in(picker_.pick(ready_warps_));
  }

  // A new thread takes the fiber that was freed last, so threads that never wait share one, with no switch.
  // TSan tells threads apart by their fibers, so under a sanitizer each has its own.
  [[gnu::always_inline]] Fiber& enter(unsigned id) {
    Thread& thread = threads_[id];
    if (thread.fiber == nullptr) thread.fiber = sanitized_ ? fibers_[id].get() : idle_[busy_++];
    current.thread_index = thread.index;
    current.lane = thread.lane;
    id_ = id;
    running_ = thread.fiber;
    return *running_;
  }

  [[gnu::always_inline]] Handoff pass_to(unsigned id) {
    if (sanitized_) [[unlikely]] {
      return pass_with_hooks(id);
    }
    Fiber& self = *running_;
    Fiber& next = id == kNobody ? host_ : enter(id);
    if (&next == &self) return {};
    return self.handoff_to(next);
  }

  // For TSan, each Thread is a token. Its thread releases it on stopping and acquires it on resuming;
  // whoever ends a wait acquires and releases the tokens of all who took part.
  [[gnu::noinline]] Handoff pass_with_hooks(unsigned id) {
    Fiber& self = *running_;
    if (under_tsan()) __tsan_release(&threads_[id_]);
    Fiber& next = id == kNobody ? host_ : enter(id);
    if (&next != &self) self.switch_to(next);
    if (under_tsan()) __tsan_acquire(&threads_[id_]);
    return {};
  }

  void order_lanes(unsigned w, unsigned lanes, void (*hook)(void*)) {
    if (!under_tsan()) return;
    for (; lanes != 0; lanes &= lanes - 1) hook(&threads_[w * kLanes + __builtin_ctz(lanes)]);
  }

  void order_all_threads() {
    if (!under_tsan()) return;
    for (unsigned id = 0; id < thread_count_; ++id) __tsan_acquire(&threads_[id]);
    for (unsigned id = 0; id < thread_count_; ++id) __tsan_release(&threads_[id]);
  }

  // Nobody can run, and the barrier would have opened if all were at it, so some warp has a meeting.
  Fault deadlock() {
    const Warp* warp =
        std::find_if(warps_, warps_ + warp_count_, [](auto& w) { return w.meeting_count > 0; });
    const Meeting& meeting = warp->meetings[0];
    current.thread_index = threads_[(warp - warps_) * kLanes + __builtin_ctz(meeting.arrived)].index;
    return {cudaErrorLaunchFailure,
            (meeting.mask & warp->at_barrier) != 0
                ? "deadlock: a warp operation waits for lanes that are at __syncthreads"
                : "deadlock: a warp operation waits for lanes that are in another one, or use another mask"};
  }

  unsigned id_ = 0;  // Of the running thread.
  Fiber* running_ = nullptr;
  Picker picker_;
  bool sanitized_ = false;
  bool restart_ = false;  // After a barrier, the order starts again from its first warp.
  unsigned ready_warps_ = 0, live_ = 0, at_barrier_ = 0;
  int barrier_line_ = 0;
  unsigned thread_count_ = 0, warp_count_ = 0, fiber_count_ = 0, busy_ = 0;
  void (*run_thread_)(const void*) = nullptr;
  const void* bound_ = nullptr;
  std::optional<Fault> fault_;
  pthread_t host_thread_{};
  Fiber host_;
  // Plain arrays: the linker may give a container the copy of its code that TSan instruments.
  Thread threads_[kMaxThreadsPerBlock]{};
  Warp warps_[kMaxThreadsPerBlock / kLanes]{};
  Fiber* idle_[kMaxThreadsPerBlock]{};  // From busy_ to fiber_count_.
  std::unique_ptr<Fiber> fibers_[kMaxThreadsPerBlock];
};

Block block;

void fiber_main(Transfer from) { block.serve(from); }

}  // namespace

void begin_kernel(const KernelCall& call, Picker picker) { block.begin_kernel(call, picker); }
std::optional<Fault> run_block() { return block.run(); }
void abandon_block(Fault fault) { block.abandon(fault); }
bool in_block() { return block.is_running(); }

Handoff wait_for_block(int line) { return block.wait_for_block(line); }

Handoff wait_for_warp(unsigned mask, void* operand, Combine combine) {
  return block.wait_for_warp(mask, operand, combine);
}

void fail_kernel(const char* what) { block.abandon({cudaErrorLaunchFailure, what}); }

void fail_misaligned(const void* address) {
  block.abandon({cudaErrorMisalignedAddress, "misaligned load", address});
}

}  // namespace firstdiff::sim
