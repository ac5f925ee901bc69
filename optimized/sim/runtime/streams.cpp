// Runtime calls for streams, capture and graphs.
#include <cuda_runtime.h>

#include <utility>

#include "optimized/sim/runtime/errors.h"

using namespace firstdiff::sim;

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return runtime_call(__func__, [&](Device& device) {
    if (flags > cudaStreamNonBlocking) throw Failure(cudaErrorInvalidValue, "unknown flags {}", flags);
    cudaStream_t& result = output(stream);
    result = device.streams.add({.blocking = flags == cudaStreamDefault});
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call(__func__, [&](Device& device) { device.streams.remove(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call(__func__, [&](Device& device) { device.synchronize(stream); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call(__func__, [&](Device& device) {
    if (stream == nullptr) throw Failure(cudaErrorStreamCaptureUnsupported, "this is the default stream");
    if (device.is_capturing(stream)) throw Failure(cudaErrorIllegalState, "the stream is being captured");
    stream->capture = Capture{mode, std::this_thread::get_id()};
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return runtime_call(__func__, [&](Device& device) {
    output(graph) = nullptr;
    if (!device.is_capturing(stream))
      throw Failure(cudaErrorIllegalState, "the stream is not being captured");
    Capture capture = *std::exchange(stream->capture, std::nullopt);
    if (capture.invalidated) throw Failure(cudaErrorStreamCaptureInvalidated, "a call in it was refused");
    *graph = device.graphs.add({std::move(capture.nodes)});
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return runtime_call(__func__, [&](Device& device) {
    if (flags != 0) throw Failure(cudaErrorInvalidValue, "the emulator takes no flags");
    cudaGraphExec_t& result = output(executable);
    result = device.executables.add({device.graphs.at(graph)->nodes});
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return runtime_call(__func__, [&](Device& device) {
    if (device.is_capturing(stream)) {
      stream->capture->invalidated = true;
      throw Failure(cudaErrorStreamCaptureUnsupported, "the stream is being captured");
    }
    device.submit(stream, [graph = device.executables.at(executable)] {
      for (const Work& node : graph->nodes) node();
    });
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtime_call(__func__, [&](Device& device) { device.graphs.remove(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return runtime_call(__func__, [&](Device& device) { device.executables.remove(executable); });
}
