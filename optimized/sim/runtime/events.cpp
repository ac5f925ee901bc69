// Runtime calls for events.
#include <cuda_runtime.h>

#include "optimized/sim/runtime/errors.h"

using namespace firstdiff::sim;

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return runtime_call(__func__, [&](Device& device) {
    cudaEvent_t& result = output(event);
    result = device.events.add({});
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return runtime_call(__func__, [&](Device& device) { device.events.remove(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call(__func__, [&](Device& device) {
    const std::shared_ptr<CUevent_st> held = device.events.at(event);
    if (device.is_capturing(stream)) {
      throw Failure(cudaErrorStreamCaptureUnsupported, "the emulator does not capture events");
    }
    device.submit(stream, [held] { held->time = std::chrono::steady_clock::now(); });
    *held = {true, stream == nullptr ? nullptr : device.streams.at(stream)};
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime_call(__func__, [&](Device& device) {
    if (device.events.at(event)->recorded && !event->time) device.synchronize(event->stream.get());
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call(__func__, [&](Device& device) {
    if (!device.events.at(start)->recorded || !device.events.at(end)->recorded) {
      throw Failure(cudaErrorInvalidResourceHandle, "an event has not been recorded");
    }
    if (!start->time || !end->time) throw Failure(cudaErrorNotReady, "the stream has not reached an event");
    output(milliseconds) = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}
