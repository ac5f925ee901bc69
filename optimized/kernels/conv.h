#pragma once

#include "optimized/kernels/window.h"

namespace firstdiff::gpu {

// out_t[c] = silu(Σ_j weight[c · channel_stride + j · tap_stride] · x_{t-(taps-1)+j}[c] + bias[c])
struct Conv {
  Batch batch;
  int width = 0;
  int taps = 0;
  const float* weight = nullptr;
  int channel_stride = 0;
  int tap_stride = 0;
  History history;
  Output out;
  SlotRows next;  // decode only: with longer pieces, other blocks would still be reading the window
  const float* bias = nullptr;
  bool activated = true;  // otherwise there is no silu
  Rows gate;
  Output gated;  // gate ⊙ out, if there is a gate

  // Decode only: if there is one, the kernel starts by making history.x, as out = first ⊙ second.
  struct Product {
    Rows first, second;
    Output out;
  } product;
};

void enqueue(const Conv& params, const Device& device);

}  // namespace firstdiff::gpu
