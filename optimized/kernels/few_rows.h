// Products with a few rows, which read each weight once, in its stored type, for all of them.
#pragma once

#include "optimized/kernels/matvec.h"

namespace firstdiff::gpu {

constexpr int kFewRows = 8;

// Each projection has its own input, of any type. None may write what another reads.
struct FewRows {
  int rows = 0;
  int count = 0;
  Projection projections[MatVec::kMostProjections];
  DType weights = DType::f32;  // each weight is rounded to this

  // As in GatedMatVec: projections[1] is the up of projections[0], and is not counted.
  bool gated = false;
  Output out;
  Gating gating;

  // As in ShiftedMatVec, for each projection that has a mix. The blend is rounded as the projection's result
  // is.
  Batch batch;
  SlotRows window;
  const float* mixes[MatVec::kMostProjections] = {};
};

void enqueue(const FewRows& params, const Device& device);

}  // namespace firstdiff::gpu
