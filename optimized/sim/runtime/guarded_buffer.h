// Memory that shows being overrun:
//
//   fence | guard zone | data | guard zone | fence
//
// The fences fault. The guard zones fill what pages and alignment leave over, read as NaN, and are checked.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "optimized/sim/mapping.h"

namespace firstdiff::sim {

class GuardedBuffer {
 public:
  GuardedBuffer(size_t bytes, size_t alignment);

  // Changes the size within the same pages, and renews the guard zones.
  void resize(size_t bytes);

  // Sets every bit, which is NaN in f32, f16 and bf16, and -1 as an integer.
  void poison();

  // An address in a guard zone that has been written, or null.
  const std::byte* find_damage() const;

  // Such as "at byte 400 of a 400-byte", for the caller to add a noun.
  std::string locate(const void* address) const;

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  Mapping& mapping() { return mapping_; }
  const Mapping& mapping() const { return mapping_; }

 private:
  Mapping mapping_;
  size_t alignment_;
  uint64_t pattern_;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace firstdiff::sim
