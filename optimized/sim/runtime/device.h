// The one emulated device: its memory, its streams and the work that waits in them.
#pragma once

#include <cuda_runtime.h>

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "optimized/sim/failure.h"
#include "optimized/sim/runtime/allocations.h"
#include "optimized/sim/runtime/handles.h"

namespace firstdiff::sim {

using Work = std::function<void()>;

struct Capture {
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool invalidated = false;
  std::vector<Work> nodes;
};

}  // namespace firstdiff::sim

struct CUstream_st {
  bool blocking;  // Whether it is ordered with the default stream.
  std::optional<firstdiff::sim::Capture> capture;
};

struct CUevent_st {
  bool recorded = false;
  std::shared_ptr<CUstream_st> stream;
  std::optional<std::chrono::steady_clock::time_point> time;  // Once the stream has got there.
};

struct CUgraph_st {
  std::vector<firstdiff::sim::Work> nodes;
};

struct CUgraphExec_st {
  std::vector<firstdiff::sim::Work> nodes;
};

namespace firstdiff::sim {

// The limits of sm_80, the smaller of the architectures that the engine is built for.
inline constexpr size_t kDefaultSharedBytes = 48 << 10;
inline constexpr size_t kMaxSharedBytes = 163 << 10;
inline constexpr dim3 kMaxBlock(1024, 1024, 64);
inline constexpr dim3 kMaxGrid(0x7fffffff, 65535, 65535);

class Device {
 public:
  Allocations memory;
  Handles<CUstream_st> streams{"stream"};
  Handles<CUevent_st> events{"event"};
  Handles<CUgraph_st> graphs{"graph"};
  Handles<CUgraphExec_st> executables{"instantiated graph"};
  std::map<const void*, size_t> shared_limits;  // By kernel, where one has been set.
  std::optional<Failure> fault;                 // Sticky: only cudaDeviceReset clears it.
  bool kernels_ran = false;                     // Since the guard zones were last checked.

  // Queues the work, or records it if the stream is capturing. A null stream is the default stream.
  void submit(cudaStream_t stream, Work work);

  // Runs what this stream has queued and what that waits for, and no more.
  void synchronize(cudaStream_t stream);
  void synchronize_all();

  bool is_capturing(cudaStream_t stream) const { return stream != nullptr && streams.at(stream)->capture; }

  // For calls that CUDA holds unsafe during a capture, unless it is relaxed or another thread's own.
  void refuse_unsafe_call();
  void refuse_during_any_capture();

 private:
  struct Queued {
    std::shared_ptr<CUstream_st> stream;  // Work outlives the handle of its stream.
    Work work;
  };

  void refuse_captures(cudaError_t code, const char* why, bool (*affects)(const CUstream_st&));
  void refuse_default_stream();
  void run(const std::vector<Queued>& batch);

  std::vector<Queued> queue_;  // Of all streams, in the order of submission.
};

// The device, and the lock that every call into the emulator holds.
struct LockedDevice {
  std::unique_lock<std::mutex> lock;
  Device& device;
};
LockedDevice lock_device();

}  // namespace firstdiff::sim
