// The matrix-vector products of decode: weights as stored, one warp per output row.
#pragma once

#include "optimized/kernels/projection.h"
#include "optimized/kernels/rms_norm.h"

namespace firstdiff::gpu {

// An optional norm, then several projections. No projection may write what the norm or another one reads.
struct MatVec {
  static constexpr int kMostProjections = 5;

  RmsNorm prologue;
  int count = 0;
  Projection projections[kMostProjections];
};

// A norm, then out = silu(gate) ⊙ up.
struct GatedMatVec {
  RmsNorm prologue;
  Projection gate, up;
  Output out;
};

// A MatVec whose normalised row x is first replaced by x + (window - x) ⊙ mix.
struct ShiftedMatVec {
  MatVec matvec;
  Batch batch;
  SlotRows window;
  const float* mix = nullptr;
};

void enqueue(const MatVec& params, const Device& device);
void enqueue(const GatedMatVec& params, const Device& device);
void enqueue(const ShiftedMatVec& params, const Device& device);

}  // namespace firstdiff::gpu
