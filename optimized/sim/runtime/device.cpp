#include "optimized/sim/runtime/device.h"

#include <algorithm>
#include <set>
#include <utility>

#include "optimized/sim/simt/trap.h"

namespace firstdiff::sim {

LockedDevice lock_device() {
  static std::mutex mutex;
  static Device device;
  return {std::unique_lock(mutex), device};
}

void Device::submit(cudaStream_t stream, Work work) {
  if (stream == nullptr) {
    refuse_default_stream();
    queue_.push_back({nullptr, std::move(work)});
  } else if (!is_capturing(stream)) {
    queue_.push_back({streams.at(stream), std::move(work)});
  } else if (stream->capture->invalidated) {
    throw Failure(cudaErrorStreamCaptureInvalidated, "the stream's capture must be ended first");
  } else {
    stream->capture->nodes.push_back(std::move(work));
  }
}

void Device::synchronize(cudaStream_t stream) {
  if (stream == nullptr) refuse_default_stream();
  if (is_capturing(stream)) {
    stream->capture->invalidated = true;
    throw Failure(cudaErrorStreamCaptureUnsupported, "the stream is being captured");
  }
  // From the latest work back: the default stream waits for blocking streams, and they for it.
  std::set<const CUstream_st*> awaited{stream};
  bool awaits_blocking = false;
  std::vector<Queued> batch, rest;
  for (auto item = queue_.rbegin(); item != queue_.rend(); ++item) {
    const CUstream_st* owner = item->stream.get();
    const bool implied = owner == nullptr ? awaits_blocking : owner->blocking && awaited.contains(nullptr);
    if (implied) awaited.insert(owner);
    const bool needed = awaited.contains(owner);
    awaits_blocking |= needed && owner != nullptr && owner->blocking;
    (needed ? batch : rest).push_back(std::move(*item));
  }
  std::reverse(batch.begin(), batch.end());
  std::reverse(rest.begin(), rest.end());
  queue_ = std::move(rest);
  run(batch);
}

void Device::synchronize_all() { run(std::exchange(queue_, {})); }

void Device::run(const std::vector<Queued>& batch) {
  if (batch.empty()) return;
  try {
    const FaultTrap trap;
    for (const Queued& item : batch) item.work();
    // A kernel answers only for the buffers in its arguments. This covers those reached through memory.
    if (std::exchange(kernels_ran, false)) memory.check_all_guards();
  } catch (const Failure& failure) {
    fault = failure;
    queue_.clear();
    throw;
  }
}

void Device::refuse_captures(cudaError_t code, const char* why, bool (*affects)(const CUstream_st&)) {
  bool refused = false;
  for (const auto& [handle, stream] : streams) {
    if (stream->capture && affects(*stream)) refused = stream->capture->invalidated = true;
  }
  if (refused) throw Failure(code, "{}", why);
}

void Device::refuse_unsafe_call() {
  refuse_captures(cudaErrorStreamCaptureUnsupported, "a stream is being captured", [](const CUstream_st& s) {
    return s.capture->mode == cudaStreamCaptureModeGlobal ||
           (s.capture->mode == cudaStreamCaptureModeThreadLocal &&
            s.capture->thread == std::this_thread::get_id());
  });
}

void Device::refuse_during_any_capture() {
  refuse_captures(cudaErrorStreamCaptureUnsupported, "a stream is being captured",
                  [](const CUstream_st& /*stream*/) { return true; });
}

void Device::refuse_default_stream() {
  refuse_captures(cudaErrorStreamCaptureImplicit, "a blocking stream is being captured",
                  [](const CUstream_st& stream) { return stream.blocking; });
}

}  // namespace firstdiff::sim
