#include "reference/parallel.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <vector>

namespace firstdiff::reference {

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  if (count == 1) return body(0);
  with_threads([&] {
    std::vector<std::exception_ptr> thrown(count);
    std::atomic<int64_t> next = 0;
    const auto work = [&] {
      for (int64_t i = next++; i < count; i = next++) {
        try {
          body(i);
        } catch (...) {
          thrown[i] = std::current_exception();
        }
      }
    };
    // One task for each thread rather than each item: libgomp runs a long list of tasks serially.
    for (int64_t helper = 1; helper < std::min<int64_t>(count, omp_get_num_threads()); ++helper) {
#pragma omp task shared(work)
      work();
    }
    work();
#pragma omp taskwait
    for (const std::exception_ptr& exception : thrown) {
      if (exception) std::rethrow_exception(exception);
    }
  });
}

void with_threads(const std::function<void()>& job) {
  if (omp_get_level() > 0) return job();
  std::exception_ptr thrown;
#pragma omp parallel
#pragma omp master
  try {
    job();
  } catch (...) {
    thrown = std::current_exception();
  }
  if (thrown) std::rethrow_exception(thrown);
}

}  // namespace firstdiff::reference
