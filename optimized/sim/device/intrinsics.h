// Device functions that need no other thread: loads, atomics, bit operations and maths.
#pragma once

#include <math.h>

#include <atomic>
#include <bit>
#include <concepts>
#include <cstdint>
#include <type_traits>

#include "optimized/sim/device/exponential.h"
#include "optimized/sim/device/threads.h"

template <class T>
T __ldg(const T* address) {
  if (reinterpret_cast<uintptr_t>(address) % alignof(T) != 0) firstdiff::sim::fail_misaligned(address);
  return *address;
}

// The other cache hints.
template <class T>
T __ldcg(const T* address) {
  return __ldg(address);
}

template <class T>
T __ldcs(const T* address) {
  return __ldg(address);
}

// Threads take turns on one core, so only the compiler can reorder their accesses.
inline void __threadfence() { std::atomic_signal_fence(std::memory_order_seq_cst); }
inline void __threadfence_block() { __threadfence(); }
[[noreturn]] inline void __trap() { firstdiff::sim::fail_kernel("the kernel called __trap"); }

// These are real atomics so that TSan can tell them from races.
template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::atomic_ref(*address).fetch_add(value, std::memory_order_relaxed);
}

template <class T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  return std::atomic_ref(*address).exchange(value, std::memory_order_relaxed);
}

template <std::integral T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  std::atomic_ref(*address).compare_exchange_strong(expected, value, std::memory_order_relaxed);
  return expected;
}

template <std::integral T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  const T old = std::atomic_ref(*address).load(std::memory_order_relaxed);
  return atomicExch(address, value > old ? value : old);
}

template <std::integral T>
T atomicMin(T* address, std::type_identity_t<T> value) {
  const T old = std::atomic_ref(*address).load(std::memory_order_relaxed);
  return atomicExch(address, value < old ? value : old);
}

inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<unsigned>(bits)); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

// Byte i of the result is the one that nibble i of the selector names, among those of `low` and then `high`.
[[gnu::always_inline]] inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const auto byte = [&](int i) {
    const unsigned source = selector >> 4 * i & 7;
    return ((source < 4 ? low : high) >> 8 * (source % 4) & 255) << 8 * i;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

// As under nvcc, integers of different widths do not mix, and signed with unsigned compares as unsigned.
template <std::integral A, std::integral B>
requires(sizeof(+A{}) == sizeof(+B{})) constexpr auto min(A a, B b) {
  using Common = decltype(a + b);
  return static_cast<Common>(a) < static_cast<Common>(b) ? static_cast<Common>(a) : static_cast<Common>(b);
}

template <std::integral A, std::integral B>
requires(sizeof(+A{}) == sizeof(+B{})) constexpr auto max(A a, B b) {
  using Common = decltype(a + b);
  return static_cast<Common>(a) > static_cast<Common>(b) ? static_cast<Common>(a) : static_cast<Common>(b);
}

template <std::floating_point A, std::floating_point B>
auto min(A a, B b) {
  return fmin(a, b);
}

template <std::floating_point A, std::floating_point B>
auto max(A a, B b) {
  return fmax(a, b);
}

// A template, so that it can stand beside the function of this name in C23 libraries.
template <class = void>
float rsqrtf(float value) {
  return 1.0F / sqrtf(value);
}

inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float value) { return 1.0F / value; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }

// These two never fuse into a multiply-add; the volatile keeps the host's compiler from doing so.
inline float __fmul_rn(float a, float b) {
  const volatile float product = a * b;
  return product;
}

inline float __fadd_rn(float a, float b) {
  const volatile float terms[] = {a, b};
  return terms[0] + terms[1];
}

// Macros, because glibc has declared all these names.
#define expf firstdiff::sim::gpu_exp
#define exp2f firstdiff::sim::gpu_exp2
#define __expf firstdiff::sim::gpu_fast_exp
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#ifdef __APPLE__  // Its C library has the other of the two names.
#define sincosf __sincosf
#else
#define __sincosf sincosf
#endif
