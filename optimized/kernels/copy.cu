#include "optimized/kernels/copy.h"

#include "optimized/gpu/runtime.cuh"

namespace firstdiff::gpu {

void enqueue(const Copy& params, const Device& device) {
  if (params.bytes == 0) return;
  cudaStream_t stream = stream_of(device);
  if (params.from) {
    require_success(cudaMemcpyAsync(params.to, params.from, params.bytes, cudaMemcpyDeviceToDevice, stream),
                    "copy");
  } else {
    require_success(cudaMemsetAsync(params.to, 0, params.bytes, stream), "zeroing");
  }
}

}  // namespace firstdiff::gpu
