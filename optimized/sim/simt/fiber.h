// A stack and its saved registers, on Boost.Context's lowest layer. The `fiber` class above that layer
// allocates at each start and unwinds at each end, and a faulting kernel must be dropped where it stands.
#pragma once

#include <optional>

#include "optimized/sim/device/threads.h"
#include "optimized/sim/mapping.h"

namespace firstdiff::sim {

class Fiber {
 public:
  // Stands for the host thread that switches away from it.
  Fiber() = default;
  // `entry` must begin with `arrive` and never return.
  Fiber(void (*entry)(Transfer), unsigned serial);
  ~Fiber();

  Handoff handoff_to(const Fiber& next) { return {next.context_, &context_}; }

  // A whole switch, which ASan and TSan are told of. It orders no memory accesses for TSan.
  void switch_to(Fiber& next);
  void arrive(Transfer from);

  bool overflowed_at(const void* address) const { return stack_ && stack_->covers(address); }

 private:
  void* context_ = nullptr;
  std::optional<Mapping> stack_;
  Fiber* resumed_by_ = nullptr;
  const void* asan_bottom_ = nullptr;
  size_t asan_size_ = 0;
  void* asan_fake_stack_ = nullptr;
  void* tsan_fiber_ = nullptr;
};

}  // namespace firstdiff::sim
