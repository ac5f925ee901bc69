#include "optimized/sim/runtime/guarded_buffer.h"

#include <cstring>

#include "optimized/sim/launch_log.h"

namespace firstdiff::sim {
namespace {

constexpr size_t kFenceBytes = 4 << 20;

// 0xff81 to 0xffbf are NaN in f16 and signalling NaN in bf16 and f32. Arithmetic changes a signalling NaN,
// so `x += 1` shows; and neighbouring buffers differ, so a copy from one guard zone to another shows.
uint64_t next_pattern() {
  static uint64_t serial = 0;
  return (0xff81 + serial++ % 63) * 0x0001000100010001;
}

bool starts_word(const std::byte* at, const std::byte* end) {
  return reinterpret_cast<uintptr_t>(at) % 8 == 0 && end - at >= 8;
}

std::byte pattern_at(const std::byte* at, uint64_t pattern) {
  return static_cast<std::byte>(pattern >> reinterpret_cast<uintptr_t>(at) % 2 * 8);
}

void paint(std::byte* at, const std::byte* end, uint64_t pattern) {
  for (; at < end && !starts_word(at, end); ++at) *at = pattern_at(at, pattern);
  for (; end - at >= 8; at += 8) std::memcpy(at, &pattern, 8);
  for (; at < end; ++at) *at = pattern_at(at, pattern);
}

[[gnu::no_sanitize_address]] const std::byte* find_change(const std::byte* at, const std::byte* end,
                                                          uint64_t pattern) {
  for (; at < end; ++at) {
    if (starts_word(at, end)) {
      while (end - at > 8 && *reinterpret_cast<const uint64_t*>(at) == pattern) at += 8;
    }
    if (*at != pattern_at(at, pattern)) return at;
  }
  return nullptr;
}

}  // namespace

GuardedBuffer::GuardedBuffer(size_t bytes, size_t alignment)
    : mapping_(bytes, kFenceBytes), alignment_(alignment), pattern_(next_pattern()) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePageBytes = 2 << 20;
  if (bytes >= kHugePageBytes && !is_dry_run()) madvise(mapping_.begin(), mapping_.size(), MADV_HUGEPAGE);
#endif
  resize(bytes);
}

void GuardedBuffer::resize(size_t bytes) {
  size_ = bytes;
  data_ = mapping_.end() - round_up(bytes, alignment_);
  if (under_asan()) __asan_unpoison_memory_region(mapping_.begin(), mapping_.size());
  paint(mapping_.begin(), data_, pattern_);
  paint(data_ + size_, mapping_.end(), pattern_);
  if (under_asan()) {
    __asan_poison_memory_region(mapping_.begin(), data_ - mapping_.begin());
    __asan_poison_memory_region(data_ + size_, mapping_.end() - (data_ + size_));
  }
}

void GuardedBuffer::poison() { std::memset(data_, 0xff, size_); }

const std::byte* GuardedBuffer::find_damage() const {
  const std::byte* after = find_change(data_ + size_, mapping_.end(), pattern_);
  return after != nullptr ? after : find_change(mapping_.begin(), data_, pattern_);
}

std::string GuardedBuffer::locate(const void* address) const {
  return fmt::format("at byte {} of a {}-byte", static_cast<const std::byte*>(address) - data_, size_);
}

}  // namespace firstdiff::sim
