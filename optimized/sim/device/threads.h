// What a kernel sees of the scheduler: its indices, barriers and shuffles.
#pragma once

#include <boost/context/detail/fcontext.hpp>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "optimized/sim/device/vector_types.h"

inline constexpr int warpSize = 32;

namespace firstdiff::sim {

inline constexpr unsigned kAllLanes = 0xffffffff;

struct CurrentThread {
  uint3 thread_index;
  unsigned lane;
  uint3 block_index;
  dim3 block_size;
  dim3 grid_size;
  void* shared;
};

// One thread runs at a time, so this is a hidden global: one load, where a thread-local variable in a shared
// object costs a call.
[[gnu::visibility("hidden")]] inline constinit CurrentThread current{};

// Runs once, when every lane has arrived. `operands[lane]` is valid for the lanes set in `arrived`.
using Combine = void (*)(void* const* operands, unsigned arrived);

void combine_nothing(void* const* operands, unsigned arrived);
void combine_shuffle(void* const* operands, unsigned arrived);  // Operands are ShuffleOperand.
void combine_ballot(void* const* operands, unsigned arrived);   // Operands are unsigned.
void combine_sum(void* const* operands, unsigned arrived);      // Operands are float.
void combine_max(void* const* operands, unsigned arrived);      // Operands are float.

// End the kernel with a sticky error. `what` must outlive it.
[[noreturn]] void fail_kernel(const char* what);
[[noreturn]] void fail_misaligned(const void* address);

// The switch that a waiting thread must make; none if `to` is null. The kernel makes it inline, so that no
// function returns across it, which the processor would mispredict every time.
struct Handoff {
  void* to;
  void** saved_in;
};

Handoff wait_for_block(int line);
Handoff wait_for_warp(unsigned mask, void* operand, Combine combine);

// Only the fiber that resumes learns the context of the one that stopped.
using Transfer = boost::context::detail::transfer_t;
inline void land(Transfer from) { *static_cast<void**>(from.data) = from.fctx; }

[[gnu::always_inline]] inline void hand_off(Handoff handoff) {
  if (handoff.to != nullptr) land(boost::context::detail::jump_fcontext(handoff.to, handoff.saved_in));
}

// Waits until every live lane in `mask` has called this with the same mask and `combine`.
[[gnu::always_inline]] inline void warp_collective(unsigned mask, void* operand, Combine combine) {
  hand_off(wait_for_warp(mask, operand, combine));
}

struct ShuffleOperand {
  uint64_t sent;
  uint64_t received;
  unsigned source;
};

// Takes the value of the lane at `offset` in this lane's group of `width`; its own if that is outside.
template <class T>
[[gnu::always_inline]] inline T shuffle(unsigned mask, T value, int offset, int width) {
  static_assert(sizeof(T) <= sizeof(uint64_t) && std::is_trivially_copyable_v<T>);
  if (width < 1 || width > warpSize || (width & (width - 1)) != 0) {
    fail_kernel("a shuffle's width is not a power of two up to 32");
  }
  ShuffleOperand operand{0, 0, offset < width ? (current.lane & -width) + offset : current.lane};
  std::memcpy(&operand.sent, &value, sizeof(T));
  warp_collective(mask, &operand, combine_shuffle);
  std::memcpy(static_cast<void*>(&value), &operand.received, sizeof(T));
  return value;
}

inline int lane_in_group(int width) { return static_cast<int>(current.lane) & (width - 1); }

}  // namespace firstdiff::sim

static constexpr const uint3& threadIdx = firstdiff::sim::current.thread_index;
static constexpr const uint3& blockIdx = firstdiff::sim::current.block_index;
static constexpr const dim3& blockDim = firstdiff::sim::current.block_size;
static constexpr const dim3& gridDim = firstdiff::sim::current.grid_size;

[[gnu::always_inline]] inline void __syncthreads(int line = __builtin_LINE()) {
  firstdiff::sim::hand_off(firstdiff::sim::wait_for_block(line));
}

[[gnu::always_inline]] inline void __syncwarp(unsigned mask = firstdiff::sim::kAllLanes) {
  firstdiff::sim::warp_collective(mask, nullptr, firstdiff::sim::combine_nothing);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  unsigned votes = predicate != 0;
  firstdiff::sim::warp_collective(mask, &votes, firstdiff::sim::combine_ballot);
  return votes;
}

inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate == 0) == 0; }

template <class T>
[[gnu::always_inline]] inline T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return firstdiff::sim::shuffle(mask, value, source & (width - 1), width);
}

template <class T>
[[gnu::always_inline]] inline T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const int offset = firstdiff::sim::lane_in_group(width) - static_cast<int>(delta % warpSize);
  return firstdiff::sim::shuffle(mask, value, offset < 0 ? width : offset, width);
}

template <class T>
[[gnu::always_inline]] inline T __shfl_down_sync(unsigned mask, T value, unsigned delta,
                                                 int width = warpSize) {
  const int offset = firstdiff::sim::lane_in_group(width) + static_cast<int>(delta % warpSize);
  return firstdiff::sim::shuffle(mask, value, offset, width);
}

// The offset is negative where the partner is in an earlier group, which CUDA lets this shuffle reach.
template <class T>
[[gnu::always_inline]] inline T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = warpSize) {
  const auto lane = static_cast<int>(firstdiff::sim::current.lane);
  return firstdiff::sim::shuffle(mask, value, ((lane ^ lane_mask) & (warpSize - 1)) - (lane & -width), width);
}
