// The matrix-vector products of decode, from weights in their stored type. For one row, all three are one
// kernel. Several rows take a launch for the norm, which must then have a buffer, and one of FewRows.
#pragma once

#include "optimized/kernels/projection.h"
#include "optimized/kernels/rms_norm.h"

namespace firstdiff::gpu {

// The weights that the next product reads first. A product asks L2 for them as it ends, since that one's
// blocks cannot start, and ask for themselves, until this one's have left.
struct Lookahead {
  static constexpr int kMostMatrices = 7;

  // Blocks first_block and on each start on their own `block_bytes` of a matrix.
  struct Stretch {
    const std::byte* data = nullptr;
    int64_t bytes = 0;
    int block_bytes = 0;
    int first_block = 0;
  };
  int count = 0;
  Stretch stretches[kMostMatrices];
};

// An optional norm, then several projections. No projection may write what the norm or another one reads.
struct MatVec {
  static constexpr int kMostProjections = Lookahead::kMostMatrices;

  RmsNorm prologue;
  int count = 0;
  Projection projections[kMostProjections];
  int rows = 1;  // up to kFewRows; 1 with a choice
  Lookahead next;
};

// An optional norm, then out = gating(gate, up). Both take the input and the choice of `gate`.
struct GatedMatVec {
  RmsNorm prologue;
  Projection gate, up;
  Output out;
  Gating gating;
  int rows = 1;
  Lookahead next;

  // The norm and the two projections, of which only the gate is counted.
  MatVec both() const { return {prologue, 1, {gate, up}, rows, next}; }
};

// A MatVec in which projection i takes, for the normalised row x, x + (window - x) ⊙ mixes[i].
struct ShiftedMatVec {
  MatVec matvec;
  Batch batch;
  SlotRows window;
  const float* mixes[MatVec::kMostProjections] = {};  // a null one means the first
};

// What a product before this one should ask for. `matrices` is 2 for GatedMatVec::both.
Lookahead first_reads(const MatVec& params, int matrices, const Device& device);

void enqueue(const MatVec& params, const Device& device);
void enqueue(const GatedMatVec& params, const Device& device);
void enqueue(const ShiftedMatVec& params, const Device& device);

}  // namespace firstdiff::gpu
