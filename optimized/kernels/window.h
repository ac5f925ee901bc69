#pragma once

#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

// A value and its past: the rows of this pass, and before each piece the last rows of its sequence.
struct History {
  Rows x;
  SlotRows window;  // oldest first
};

// Keeps the last rows of each piece's history for the next pass. `next` may be the history's own window.
struct StoreWindow {
  Batch batch;
  int width = 0;
  History history;
  SlotRows next;
};

void enqueue(const StoreWindow& params, const Device& device);

}  // namespace firstdiff::gpu
