// An operation that the blocks of a product of one row go on with, each for the columns that it has made.
#pragma once

#include "optimized/kernels/argmax.h"
#include "optimized/kernels/conv.h"
#include "optimized/kernels/matvec.h"

namespace firstdiff::gpu {

// It has one of the two. That one takes the whole output of one projection, and nothing else of the product.
struct Sequel {
  int projection = -1;  // none
  Conv conv;
  Argmax argmax;
};

struct MatVecAndSequel {
  MatVec matvec;
  Sequel sequel;
};

void enqueue(const MatVecAndSequel& params, const Device& device);

}  // namespace firstdiff::gpu
