// RWKV's blends of a token with the one before: x + (x_{t-1} - x) ⊙ (base + extra).
#pragma once

#include "optimized/kernels/projection.h"
#include "optimized/kernels/window.h"

namespace firstdiff::gpu {

// Prefill: one blend.
struct Blend {
  Batch batch;
  int width = 0;
  History history;
  const float* base = nullptr;
  Rows extra;  // may be absent
  Output out;
};

// RWKV6's decode: all five blends, each with the small projection that gives its `extra`, then the next
// window.
struct BlendStep {
  static constexpr int kBlends = 5;
  struct Part {
    const float* base = nullptr;
    Projection extra;
    Output out;
  };

  Batch batch;
  int width = 0;
  History history;
  Part parts[kBlends];
  SlotRows next;
};

void enqueue(const Blend& params, const Device& device);
void enqueue(const BlendStep& params, const Device& device);

}  // namespace firstdiff::gpu
