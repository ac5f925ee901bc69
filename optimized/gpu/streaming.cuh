// Instructions for the loops that stream through weights, each with an emulated body.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace firstdiff::gpu {

// As __ldg, for a weight that nothing reads again before the caches have turned over. Its line is the first
// to be evicted, so it pushes out no activation, state or prefetched weight. T has 1, 2, 4, 8 or 16 bytes.
template <class T>
__device__ __forceinline__ T load_once(const T* from) {
#ifdef FIRSTDIFF_EMULATED
  return __ldg(from);
#else
  uint4 to;
  if constexpr (sizeof(T) == 16) {
    asm("ld.global.cs.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
        : "l"(from));
    return to;
  } else if constexpr (sizeof(T) == 8) {
    asm("ld.global.cs.nc.v2.u32 {%0, %1}, [%2];" : "=r"(to.x), "=r"(to.y) : "l"(from));
    return {to.x, to.y};
  } else {
    if constexpr (sizeof(T) == 4) asm("ld.global.cs.nc.u32 %0, [%1];" : "=r"(to.x) : "l"(from));
    if constexpr (sizeof(T) == 2) asm("ld.global.cs.nc.u16 %0, [%1];" : "=r"(to.x) : "l"(from));
    if constexpr (sizeof(T) == 1) asm("ld.global.cs.nc.u8 %0, [%1];" : "=r"(to.x) : "l"(from));
    return static_cast<T>(to.x);
  }
#endif
}

// The value itself, in a register. The assembler would rather work a cheap value out again in each round of a
// loop than keep it, but it cannot see through a shuffle. The whole warp calls these.
template <class T>
__device__ __forceinline__ T kept(T value) {
#ifdef FIRSTDIFF_EMULATED
  return value;
#else
  return __shfl_xor_sync(~0U, value, 0);
#endif
}

__device__ __forceinline__ const std::byte* kept_global(const std::byte* address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): hiding the address from the compiler is the point
  return reinterpret_cast<const std::byte*>(kept(reinterpret_cast<uintptr_t>(address)));
}

template <class T>
__device__ __forceinline__ T* kept_shared(T* address) {
#ifdef FIRSTDIFF_EMULATED
  return address;
#else
  return static_cast<T*>(
      __cvta_shared_to_generic(kept(static_cast<unsigned>(__cvta_generic_to_shared(address)))));
#endif
}

// sum + x · 2^-133 · (byte i of the word), in two instructions. Moved to bits 16 to 23, a byte is that float
// already: the subnormals and the first binade above them have one spacing. A GPU multiplies subnormals at
// full speed, but many CPUs do not, so the emulator takes the same product in double.
__device__ __forceinline__ float add_byte_times(float sum, uint32_t word, int i, float x) {
#ifdef FIRSTDIFF_EMULATED
  return static_cast<float>(sum + (word >> 8 * i & 255) * 0x1p-133 * x);
#else
  return fmaf(__uint_as_float(__byte_perm(word, 0, 0x4044 + (i << 8))), x, sum);
#endif
}

// Leaves a number below 16 in the machine code, by which scripts/gpu/check_kernels.py finds a loop. It is an
// event for a profiler, and otherwise does nothing.
template <int kNumber>
__device__ __forceinline__ void mark_code() {
#ifndef FIRSTDIFF_EMULATED
  asm volatile("pmevent %0;" : : "n"(kNumber));
#endif
}

}  // namespace firstdiff::gpu
