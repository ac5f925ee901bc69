#pragma once

#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

// Decodes rows of a weight: out[r] = scale · table[batch.row[r].token], or with table[r] where the batch
// has no tokens. The first is the embedding; the second converts a matrix for cuBLAS.
struct Gather {
  Batch batch;
  Matrix table;
  Output out;
  float scale = 1;
};

void enqueue(const Gather& params, const Device& device);

}  // namespace firstdiff::gpu
