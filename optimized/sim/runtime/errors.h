// The edge of the runtime, where a Failure becomes a return code and a text.
#pragma once

#include <map>
#include <mutex>
#include <new>
#include <set>
#include <string>

#include "optimized/sim/runtime/device.h"

namespace firstdiff::sim {

// The latest text for each code. Callers keep the pointers, so no text is ever dropped.
class ErrorTexts {
 public:
  void set(int code, std::string text);
  const char* get(int code, const char* fallback);

 private:
  std::mutex mutex_;
  std::set<std::string> texts_;
  std::map<int, const char*> latest_;
};

// Makes this the thread's last error, and returns its code. `call` is null for an earlier kernel's fault.
cudaError_t record(const char* call, const Failure& failure);

// Runs `body(device)` under the lock, unless a kernel has faulted.
template <class Body>
cudaError_t runtime_call(const char* call, Body body) {
  const LockedDevice locked = lock_device();
  if (locked.device.fault) return record(nullptr, *locked.device.fault);
  try {
    body(locked.device);
    return cudaSuccess;
  } catch (const Failure& failure) {
    return record(locked.device.fault ? nullptr : call, failure);
  } catch (const std::bad_alloc&) {
    return record(call, Failure(cudaErrorMemoryAllocation, "the host is out of memory"));
  }
}

}  // namespace firstdiff::sim
