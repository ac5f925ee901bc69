#pragma once

#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

// The first rows of one slot of an 8-bit cache, as attention reads them.
struct DecodeCache {
  SlotRows cache;
  int slot = 0;
  int rows = 0;
  int width = 0;
  Rows out;
};

void enqueue(const DecodeCache& params, const Device& device);

}  // namespace firstdiff::gpu
