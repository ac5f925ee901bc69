#include "core/platform/machine.h"

#include <malloc.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <fstream>

namespace firstdiff::platform {
namespace {

struct MemoryUse {
  int64_t mapped = 0, resident = 0, shared = 0;
};

MemoryUse memory_use() {
  MemoryUse pages;
  std::ifstream("/proc/self/statm") >> pages.mapped >> pages.resident >> pages.shared;
  const int64_t page = sysconf(_SC_PAGESIZE);
  return {pages.mapped * page, pages.resident * page, pages.shared * page};
}

}  // namespace

int usable_cores() {
  std::array<cpu_set_t, 8> cores{};  // Linux supports 8192 cores, and one set holds 1024.
  return sched_getaffinity(0, sizeof cores, cores.data()) == 0 ? CPU_COUNT_S(sizeof cores, cores.data()) : 1;
}

int64_t resident_bytes() {
  const MemoryUse use = memory_use();
  return use.resident - use.shared;
}

void keep_freed_pages() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  mallopt(M_TOP_PAD, 64 << 20);
  mallopt(M_ARENA_MAX, 1);  // Otherwise each thread keeps the most that it ever had.
#endif
}

void return_freed_pages() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void limit_new_memory(size_t bytes) {
  const rlim_t most = memory_use().mapped + bytes;
  const rlimit limit{most, most};
  setrlimit(RLIMIT_AS, &limit);
}

void limit_cpu_time(double seconds) {
  const itimerval timer{
      {}, {static_cast<time_t>(seconds), static_cast<suseconds_t>(std::fmod(seconds, 1) * 1e6)}};
  setitimer(ITIMER_PROF, &timer, nullptr);
}

}  // namespace firstdiff::platform
