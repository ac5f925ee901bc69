#pragma once

#include <cstdint>
#include <functional>

namespace firstdiff::reference {

// Calls body(0) to body(count - 1) on whichever threads are free, also from inside another such loop. If any
// throw, the first of their exceptions is thrown when all have ended. Once poll_interrupt has thrown on the
// job's own thread, no item begins, it throws on every thread, and the loop throws the same.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);

// The number that OMP_NUM_THREADS starts with, as for other numerical programs, or else one for each core
// that this process may use.
int default_threads();

// Runs `job` on the calling thread, while up to `threads` - 1 others stand by for its loops. That saves
// starting and joining them for each loop, which on a busy machine costs a time slice each. If the system has
// no room for a thread, the job runs on fewer. Inside another such job, it uses that one's threads.
void with_threads(const std::function<void()>& job, int threads = default_threads());

}  // namespace firstdiff::reference
