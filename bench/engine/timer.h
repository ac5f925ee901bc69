// Times device work between two CUDA events, from a cold L2.
#pragma once

#include <functional>

#include "optimized/gpu/device.h"

namespace firstdiff::bench {

class Timer {
 public:
  // A launch is queued behind the flush of L2, which hides the host's part of it. A pass starts on an idle
  // device, so the host's part counts.
  enum Kind { kLaunch, kPass };

  explicit Timer(const gpu::Device& device);

  // NaN under the emulator, whose times say nothing about a GPU.
  double seconds(Kind kind, const std::function<void()>& work) const;

 private:
  const gpu::Device& device_;
  gpu::Buffer flushed_;
};

// What a device can do at best. Each has its buffers, with random content.
struct Ceiling {
  double amount;  // of one run
  std::function<void()> run;
};

Ceiling copy_ceiling(const gpu::Device& device);  // bytes read and written
Ceiling gemm_ceiling(const gpu::Device& device);  // FLOP in bf16

}  // namespace firstdiff::bench
