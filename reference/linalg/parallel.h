#pragma once

#include <cstdint>
#include <functional>

namespace firstdiff::reference {

// Calls body(0) to body(count - 1) on whichever threads are free, also from inside another such loop. If any
// throw, the first of their exceptions is thrown when all have ended.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);

// Runs `job` on the calling thread, while the others stand by for its loops. That saves starting and joining
// them for each loop, which on a busy machine costs a time slice each.
void with_threads(const std::function<void()>& job);

}  // namespace firstdiff::reference
