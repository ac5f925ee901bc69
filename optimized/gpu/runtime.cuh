// What launchers need of the CUDA runtime.
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <memory>
#include <type_traits>

#include "optimized/gpu/device.h"
#include "optimized/gpu/launch.h"

namespace firstdiff::gpu {

// These throw std::runtime_error, naming `what`. A lack of memory is Unavailable, and so no divergence.
void require_success(cudaError_t status, const char* what);
void require_success(cublasStatus_t status, const char* what);

template <auto destroy>
struct Destroy {
  template <class Handle>
  void operator()(Handle handle) const {
    destroy(handle);
  }
};

template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<destroy>>;

struct Device::Handles {
  Owned<cudaStream_t, cudaStreamDestroy> stream;
  Owned<cublasHandle_t, cublasDestroy> blas;
};

inline cudaStream_t stream_of(const Device& device) { return device.handles().stream.get(); }

constexpr int kLanes = 32;
constexpr int kBlockThreads = 256;

template <class Integer>
__host__ __device__ constexpr Integer ceil_div(Integer count, int by) {
  return (count + by - 1) / by;
}

// A block of whole warps in which each thread takes about `each` of `items`.
inline int threads_for(int64_t items, int each, int most = kBlockThreads) {
  return static_cast<int>(std::clamp<int64_t>(ceil_div(items, each * kLanes) * kLanes, kLanes, most));
}

}  // namespace firstdiff::gpu
