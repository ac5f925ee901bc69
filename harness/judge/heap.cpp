#include "harness/judge/heap.h"

#include <malloc.h>
#include <unistd.h>

#include <fstream>

namespace firstdiff {
namespace {

constexpr int kUsualWindows = 2;  // prefill and decode
constexpr int64_t kSlackBytes = 16 << 20;

// Without mapped files; 0 where the system does not say.
int64_t resident_bytes() {
  int64_t size = 0, resident = 0, shared = 0;
  std::ifstream("/proc/self/statm") >> size >> resident >> shared;
  return (resident - shared) * sysconf(_SC_PAGESIZE);
}

}  // namespace

void HeapTrimmer::after_window() {
  const int64_t bytes = resident_bytes();
  if (++windows_ <= kUsualWindows) usual_bytes_ = bytes;
  if (bytes > usual_bytes_ + kSlackBytes) trim();
}

void HeapTrimmer::trim() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
  windows_ = 0;
}

}  // namespace firstdiff
