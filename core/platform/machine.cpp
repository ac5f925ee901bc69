#include "core/platform/machine.h"

#include <sys/time.h>

#include <cmath>

namespace firstdiff::platform {

void limit_cpu_time(double seconds) {
  const itimerval timer{
      {}, {static_cast<time_t>(seconds), static_cast<suseconds_t>(std::fmod(seconds, 1) * 1e6)}};
  setitimer(ITIMER_PROF, &timer, nullptr);
}

}  // namespace firstdiff::platform
