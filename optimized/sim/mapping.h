// Anonymous pages between two stretches of address space that fault when touched.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>

#include "optimized/sim/failure.h"
#include "optimized/sim/sanitizers.h"

namespace firstdiff::sim {

constexpr size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

inline size_t round_to_pages(size_t bytes) {
  static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return round_up(bytes, page);
}

class Mapping {
 public:
  Mapping(size_t bytes, size_t fence_bytes)
      : size_(round_to_pages(bytes)), fence_(round_to_pages(fence_bytes)) {
    void* base = mmap(nullptr, size_ + 2 * fence_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) throw Failure(cudaErrorMemoryAllocation, "cannot map {} bytes", bytes);
    begin_ = static_cast<std::byte*>(base) + fence_;
    if (size_ > 0 && mprotect(begin_, size_, PROT_READ | PROT_WRITE) != 0) {
      munmap(base, size_ + 2 * fence_);
      throw Failure(cudaErrorMemoryAllocation, "cannot commit {} bytes", bytes);
    }
  }

  ~Mapping() {
    if (under_asan()) __asan_unpoison_memory_region(begin_, size_);
    munmap(begin_ - fence_, size_ + 2 * fence_);
  }

  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* begin() const { return begin_; }
  std::byte* end() const { return begin_ + size_; }
  size_t size() const { return size_; }
  const std::byte* outer_begin() const { return begin_ - fence_; }
  const std::byte* outer_end() const { return end() + fence_; }

  // Whether the address is in the pages or their fences.
  bool covers(const void* address) const { return address >= outer_begin() && address < outer_end(); }

  // Gives the pages back but keeps their addresses, so that a stale pointer faults.
  void retire() {
    madvise(begin_, size_, MADV_DONTNEED);
    mprotect(begin_, size_, PROT_NONE);
  }

 private:
  size_t size_;
  size_t fence_;
  std::byte* begin_;
};

}  // namespace firstdiff::sim
