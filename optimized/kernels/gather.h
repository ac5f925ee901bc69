#pragma once

#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

// Decodes rows of a weight: out[r] = table[batch.row[r].token], or table[r] where the batch has no tokens.
// The first is the embedding; the second converts a matrix for cuBLAS.
struct Gather {
  Batch batch;
  Matrix table;
  Output out;
};

void enqueue(const Gather& params, const Device& device);

}  // namespace firstdiff::gpu
