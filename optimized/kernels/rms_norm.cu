#include "optimized/kernels/rms_norm.cuh"

#include "core/error.h"

namespace firstdiff::gpu {
namespace {

__global__ void rms_norm(const RmsNorm p) {
  normalise_row(p, static_cast<int>(blockIdx.x), dynamic_shared<float>(), true);
}

}  // namespace

size_t norm_shared_bytes(const RmsNorm& params) {
  constexpr size_t kLimit = 48 << 10;
  if (!params.norm.weight) return 0;
  const size_t bytes = (params.width + params.width / params.norm.size) * sizeof(float);
  if (bytes > kLimit) {
    throw InputError("a norm over " + std::to_string(params.width) +
                     " channels does not fit the CUDA engine's 48 KiB of shared memory");
  }
  return bytes;
}

void enqueue(const RmsNorm& params, const Device& device) {
  launch(rms_norm, dim3(params.rows), dim3(threads_for(params.width, 8)), norm_shared_bytes(params),
         stream_of(device), params);
}

}  // namespace firstdiff::gpu
