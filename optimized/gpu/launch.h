// The few things that are spelt differently under nvcc and under the emulator.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

namespace firstdiff::gpu {

// kernel<<<grid, block, shared_bytes, stream>>>(args...), which throws if the launch is refused.
template <class... Params, class... Args>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
            Args&&... args) {
  static_assert(sizeof...(Params) == sizeof...(Args), "the kernel takes another number of arguments");
  std::tuple<Params...> values(std::forward<Args>(args)...);
  const cudaError_t status = std::apply(
      [&](Params&... value) {
        void* addresses[] = {&value..., nullptr};
        return cudaLaunchKernel(kernel, grid, block, addresses, shared_bytes, stream);
      },
      values);
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so a later check must not find it again.
  throw std::runtime_error(std::string("kernel launch failed: ") + cudaGetErrorString(status));
}

// dynamic_shared<T>() is the block's shared memory, aligned to 16 bytes.
// warp_sum and warp_max need all 32 lanes and give each the result, with the same bits in both builds.
#if defined(FIRSTDIFF_EMULATED)

template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  return static_cast<T*>(sim::current.shared);
}

__device__ __forceinline__ float warp_sum(float value) {
  sim::warp_collective(sim::kAllLanes, &value, sim::combine_sum);
  return value;
}

__device__ __forceinline__ float warp_max(float value) {
  sim::warp_collective(sim::kAllLanes, &value, sim::combine_max);
  return value;
}

#elif defined(__CUDACC__)

template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ __align__(16) unsigned char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

// __fadd_rn keeps the first addition from fusing with a product in the caller, which would leave the lanes
// with different roundings.
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value = __fadd_rn(value, __shfl_xor_sync(~0U, value, step));
  return value;
}

__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(~0U, value, step));
  return value;
}

#endif

}  // namespace firstdiff::gpu
