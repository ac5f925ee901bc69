// Lets a kernel start while the one before it still runs (programmatic dependent launch, from sm_90). That
// hides the launch, and lets the kernel ask for its weights early.
#pragma once

#include "optimized/gpu/runtime.cuh"

namespace firstdiff::gpu {

// Waits until all earlier kernels have finished. In a kernel that launch_overlapped starts, every thread
// calls this before it returns, writes anything, or reads anything but weights. Elsewhere it does no harm.
// A weight that is read before it must be read with __ldg, by which scripts/gpu/check_kernels.py knows it.
__device__ __forceinline__ void await_inputs() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#ifdef FIRSTDIFF_EMULATED
// A prefetch must name real memory, but races with nothing.
[[gnu::no_sanitize_thread]] inline void touch_prefetched(const std::byte* at) {
  if (reinterpret_cast<uintptr_t>(at) % sizeof(uint4) != 0) sim::fail_misaligned(at);
  [[maybe_unused]] const unsigned word = *reinterpret_cast<const volatile unsigned*>(at);
}
#endif

// Starts to bring memory into L2, from sm_90. The address and the size are multiples of 16, and not zero.
__device__ __forceinline__ void prefetch([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if defined(FIRSTDIFF_EMULATED)
  touch_prefetched(static_cast<const std::byte*>(from));
  touch_prefetched(static_cast<const std::byte*>(from) + bytes - sizeof(uint4));
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)),
               "r"(bytes));
#endif
}

// As launch, for a kernel that calls await_inputs. It may have all the shared memory that the device allows.
template <class Params>
void launch_overlapped(void (*kernel)(Params), dim3 grid, dim3 block, size_t shared_bytes,
                       const Device& device, const std::type_identity_t<Params>& params) {
  if (shared_bytes > 48 << 10) {
    require_success(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_limit()),
        "asking for shared memory");
  }
#ifdef FIRSTDIFF_EMULATED
  void* arguments[] = {const_cast<Params*>(&params)};
  sim::KernelCall call =
      sim::bind_kernel(kernel, {grid, block, shared_bytes}, arguments, std::index_sequence<0>{});
  call.overlapped = device.switches().overlap;
  require_success(sim::launch_kernel(std::move(call), stream_of(device)), "kernel launch failed");
#else
  cudaFuncAttributes compiled{};
  require_success(cudaFuncGetAttributes(&compiled, kernel), "cudaFuncGetAttributes");
  // Code that was compiled for an earlier GPU does not wait.
  if (device.switches().overlap && compiled.ptxVersion >= 90) {
    // Two kernels can share a multiprocessor only if it need not split its L1 anew between them.
    constexpr int kSharedPercent = 50;
    if (compiled.preferredShmemCarveout != kSharedPercent) {
      require_success(
          cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, kSharedPercent),
          "splitting L1");
    }
    cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{grid, block, shared_bytes, stream_of(device), &early, 1};
    require_success(cudaLaunchKernelEx(&config, kernel, params), "kernel launch failed");
    return;
  }
  launch(kernel, grid, block, shared_bytes, stream_of(device), params);
#endif
}

}  // namespace firstdiff::gpu
