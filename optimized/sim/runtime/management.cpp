// Runtime calls about the device as a whole, and its allocations.
#include <cuda_runtime.h>

#include "optimized/sim/launch_log.h"
#include "optimized/sim/runtime/errors.h"
#include "optimized/sim/simt/block.h"

using namespace firstdiff::sim;

namespace {

void check_index(int index) {
  if (index != 0) throw Failure(cudaErrorInvalidDevice, "device {} asked for; there is only device 0", index);
}

cudaError_t allocate(const char* call, void** pointer, size_t bytes, Space space) {
  return runtime_call(call, [&](Device& device) {
    void*& result = output(pointer);
    device.refuse_unsafe_call();
    result = device.memory.allocate(bytes, space);
  });
}

cudaError_t release(const char* call, void* pointer, Space space) {
  return runtime_call(call, [&](Device& device) {
    if (pointer == nullptr) return;
    device.refuse_unsafe_call();
    device.synchronize_all();
    device.memory.release(pointer, space);
  });
}

}  // namespace

cudaError_t cudaGetDeviceCount(int* count) {
  return runtime_call(__func__, [&](Device& /*device*/) { output(count) = 1; });
}

cudaError_t cudaGetDevice(int* index) {
  return runtime_call(__func__, [&](Device& /*device*/) { output(index) = 0; });
}

cudaError_t cudaSetDevice(int index) {
  return runtime_call(__func__, [&](Device& /*device*/) { check_index(index); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  return runtime_call(__func__, [&](Device& /*device*/) {
    check_index(index);
    output(properties) = {
        "SIMT emulator on the CPU",
        Allocations::capacity(),
        kDefaultSharedBytes,
        kMaxSharedBytes,
        warpSize,
        kMaxThreadsPerBlock,
        {kMaxBlock.x, kMaxBlock.y, kMaxBlock.z},
        {kMaxGrid.x, kMaxGrid.y, kMaxGrid.z},
        /*major=*/8,
        /*minor=*/0,
        // Few, so that grids sized by it are cheap; more than one, so that they still split their work.
        /*multiProcessorCount=*/is_dry_run() ? LaunchLog::kDryRunMultiprocessors : 4,
        /*l2CacheSize=*/4 << 10,
    };
  });
}

cudaError_t cudaDeviceSynchronize() {
  return runtime_call(__func__, [](Device& device) {
    device.refuse_during_any_capture();
    device.synchronize_all();
  });
}

cudaError_t cudaDeviceReset() {
  lock_device().device = Device();
  cudaGetLastError();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(__func__, pointer, bytes, Space::kDevice);
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return allocate(__func__, pointer, bytes, Space::kPinned);
}

cudaError_t cudaFree(void* pointer) { return release(__func__, pointer, Space::kDevice); }
cudaError_t cudaFreeHost(void* pointer) { return release(__func__, pointer, Space::kPinned); }

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return runtime_call(__func__, [&](Device& device) {
    output(total_bytes) = Allocations::capacity();
    output(free_bytes) = Allocations::capacity() - device.memory.used();
  });
}
