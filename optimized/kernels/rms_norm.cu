#include "optimized/kernels/rms_norm.cuh"

#include "core/error.h"

namespace firstdiff::gpu {
namespace {

template <int N>
__global__ void rms_norm(const RmsNorm p) {
  await_inputs();
  normalise_row<N>(p, static_cast<int>(blockIdx.x), dynamic_shared<float>(), true,
                   [](int, const Pack<N>&) {});
}

}  // namespace

int norm_shared_floats(const RmsNorm& params, bool packed) {
  const int width = params.width;
  return (packed ? spread<kPack>(width) + width / kPack : 2 * width) + width / params.norm.size;
}

void require_room(const RmsNorm& params, size_t shared_bytes, const Device& device) {
  if (shared_bytes <= static_cast<size_t>(device.shared_limit())) return;
  throw InputError("a norm over " + std::to_string(params.width) + " channels does not fit this device's " +
                   std::to_string(device.shared_limit() >> 10) + " KiB of shared memory");
}

void enqueue(const RmsNorm& params, const Device& device) {
  const bool packed = takes_packs(device, params);
  const size_t shared_bytes = norm_shared_floats(params, packed) * sizeof(float);
  require_room(params, shared_bytes, device);
  // No thread of a block is idle, and small blocks let others load while one waits at a barrier.
  const int packs = ceil_div(params.width, kPack);
  const int threads = threads_for(packs, ceil_div(packs, kBlockThreads));
  launch_overlapped(packed ? rms_norm<kPack> : rms_norm<1>, dim3(params.rows), dim3(threads), shared_bytes,
                    device, params);
}

}  // namespace firstdiff::gpu
