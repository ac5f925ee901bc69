#pragma once

#include "core/model/model.h"
#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

// Lets several blocks share the positions of one head. The last of them to finish adds up their parts, always
// in the same order. Only for a batch of one row.
struct AttentionSplit {
  static constexpr int kMostBlocks = 32;
  static constexpr int kPadding = 4;  // of a part, which keeps the next one aligned

  int blocks = 1;
  float* parts = nullptr;        // [head, block, head_size + kPadding]: Σ p v, the largest score, Σ p
  unsigned* finished = nullptr;  // [head]; zero between launches
};

// out = softmax(scale · q Kᵀ) V over cache rows 0 to position + mask_offset, and gated = out ⊙ σ(gate).
struct Attend {
  Batch batch;
  HeadMap map;
  int head_size = 0;
  float scale = 0;
  int mask_offset = 0;
  Rows q;
  SlotRows k_cache, v_cache;  // of one type
  Output out;
  Rows gate;
  int gate_head_stride = 0;
  Output gated;
  AttentionSplit split;
};

void enqueue(const Attend& params, const Device& device);

}  // namespace firstdiff::gpu
