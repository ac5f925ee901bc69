#pragma once

#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

// out = silu(gate) ⊙ up
struct SwiGlu {
  int rows = 0;
  int width = 0;
  Rows gate, up;
  Output out;
  bool activated = true;  // otherwise there is no silu
};

void enqueue(const SwiGlu& params, const Device& device);

}  // namespace firstdiff::gpu
