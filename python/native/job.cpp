#include "python/native/job.h"

#include <chrono>
#include <mutex>
#include <stdexcept>
#include <vector>

namespace firstdiff::python {
namespace {

using Clock = std::chrono::steady_clock;

// Taking the GIL from a busy thread costs milliseconds, and the runner polls for every message.
constexpr std::chrono::milliseconds kPollPeriod(50);

std::recursive_timed_mutex hdf5_mutex;
std::mutex retired_mutex;
std::vector<std::shared_ptr<void>> retired;
thread_local int job_bans = 0;

void check_signals() {
  thread_local Clock::time_point last;
  if (Clock::now() - last < kPollPeriod) return;
  with_python([] {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  });
  last = Clock::now();
}

void unlock_hdf5() {
  {
    const std::lock_guard lock(retired_mutex);
    retired.clear();
  }
  hdf5_mutex.unlock();
}

}  // namespace

Job::Job() : interruptible_(check_signals) {
  if (job_bans > 0) throw std::runtime_error("a reference's block cannot start a job or read a trace");
  while (!hdf5_mutex.try_lock_for(kPollPeriod)) check_signals();
}

Job::~Job() { unlock_hdf5(); }

NoJobs::NoJobs() { ++job_bans; }

NoJobs::~NoJobs() { --job_bans; }

void retire(std::shared_ptr<void> object) {
  {
    const std::lock_guard lock(retired_mutex);
    retired.push_back(std::move(object));
  }
  if (hdf5_mutex.try_lock()) unlock_hdf5();
}

py::str text(const std::string& bytes) { return py::bytes(bytes).attr("decode")("utf-8", "replace"); }

}  // namespace firstdiff::python
