// The products of an expert layer's prefill. One launch takes several, and all the experts of each, from
// weights in their stored type. Each weight is rounded to the input's type, as for MatMul.
#pragma once

#include "optimized/kernels/experts.h"

namespace firstdiff::gpu {

// `up` alone, or where `gate` has a weight, out = gating(gate, up). Both take the input of `up`.
struct TiledProduct {
  Projection gate, up;
  Output out;
  Gating gating;
  // Above 0, the matrices are stacks. Pick i takes its expert's and row i / sharing of the input, and gives
  // row i of the output.
  int sharing = 0;
};

// No product may write what another reads.
struct TiledProducts {
  static constexpr int kMostProducts = 3;

  int rows = 0;
  PickTiles picks;  // absent if no product has stacks
  int count = 0;
  TiledProduct products[kMostProducts];
};

void enqueue(const TiledProducts& params, const Device& device);

}  // namespace firstdiff::gpu
