#pragma once

#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

// out = silu(gate) ⊙ up
struct SwiGlu {
  int rows = 0;
  int width = 0;
  Rows gate, up;
  Output out;
};

void enqueue(const SwiGlu& params, const Device& device);

}  // namespace firstdiff::gpu
