// The table of device and pinned allocations, which tells what any pointer is.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "optimized/sim/runtime/guarded_buffer.h"

namespace firstdiff::sim {

enum class Space { kPageable, kPinned, kDevice };

class Allocations {
 public:
  static size_t capacity();
  size_t used() const { return used_; }

  void* allocate(size_t bytes, Space space);
  void release(void* pointer, Space space);

  // Throws if the range is freed or runs over the edge of an allocation. `name` is for the message.
  Space classify(const void* pointer, size_t bytes, std::string_view name) const;

  // Throw if a guard zone has been written: of the allocation around `pointer`, if any; or of any.
  void check_guards(const void* pointer) const;
  void check_all_guards() const;

  // Such as "at byte 400 of a 400-byte device allocation".
  std::string locate(const void* address) const;

 private:
  struct Allocation {
    std::unique_ptr<GuardedBuffer> buffer;
    Space space;
    bool freed;
  };

  const Allocation* find(const void* address) const;
  void check_guards(const Allocation& allocation) const;

  std::map<const void*, Allocation> by_outer_end_;
  std::deque<const void*> quarantine_;  // Keys of freed allocations, oldest first.
  size_t used_ = 0;
};

}  // namespace firstdiff::sim
