#pragma once

#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

constexpr int32_t kNoToken = -1;

// Where the blocks of a product gather their findings. It is zero between launches.
struct ArgmaxTally {
  unsigned long long best;  // NOLINT: the type of CUDA's atomics
  int columns;              // that have been looked at
};

// chosen[row] is the first column that has the row's largest value, or kNoToken if all are NaN.
struct Argmax {
  int rows = 0;
  int width = 0;
  Rows x;
  int32_t* chosen = nullptr;
  ArgmaxTally* tally = nullptr;  // only a Sequel needs it
  BatchRow* next = nullptr;      // [row]: if there is a token, this moves on to it and to the next position
};

void enqueue(const Argmax& params, const Device& device);

}  // namespace firstdiff::gpu
