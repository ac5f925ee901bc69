#include "harness/judge/heap.h"

#include "core/platform/machine.h"

namespace firstdiff {
namespace {

constexpr int kUsualWindows = 2;  // prefill and decode
constexpr int64_t kSlackBytes = 16 << 20;

}  // namespace

void HeapTrimmer::after_window() {
  const int64_t bytes = platform::resident_bytes();
  if (++windows_ <= kUsualWindows) usual_bytes_ = bytes;
  if (bytes > usual_bytes_ + kSlackBytes) trim();
}

void HeapTrimmer::trim() {
  platform::return_freed_pages();
  windows_ = 0;
}

}  // namespace firstdiff
