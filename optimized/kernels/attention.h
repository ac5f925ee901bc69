#pragma once

#include "core/model/model.h"
#include "optimized/kernels/rope.h"

namespace firstdiff::gpu {

// Lets several blocks share the positions of one head. The last of them to finish adds up their parts, always
// in the same order. Only for decode.
struct AttentionSplit {
  static constexpr int kMostBlocks = 64;
  static constexpr int kPadding = 4;  // of a part, which keeps the next one aligned

  int blocks = 1;
  float* parts = nullptr;        // [row, head, block, head_size + kPadding]: Σ p v, the largest score, Σ p
  unsigned* finished = nullptr;  // [row, head]; zero between launches
};

// More channels of each query and key, where all heads share the key's: latent attention's rotary ones.
struct SharedKey {
  int size = 0;
  Rows q;
  int head_stride = 0;  // of q
  SlotRows cache;       // of the type and the rows of the other caches
};

// out = softmax(softcap(scale · q Kᵀ)) V over the positions up to position + mask_offset, and
// gated = out ⊙ σ(gate).
struct Attend {
  Batch batch;
  HeadMap map;
  int head_size = 0;
  float scale = 0;
  int mask_offset = 0;
  Rows q;
  SlotRows k_cache, v_cache;  // of one type and coding
  Output out;
  Rows gate;
  int gate_head_stride = 0;
  Output gated;
  AttentionSplit split;
  int window = 0;                // only the last so many of those positions; 0 for all that the cache has
  float softcap = 0;             // a score s becomes softcap · tanh(s / softcap); 0 for none
  const float* sinks = nullptr;  // [head]: one more score, whose value is zero
  SharedKey shared_key;
};

// Both, for decode. `attend` takes the queries and the caches of `rope`, and the last position that a row
// sees is the one that it appends.
struct RopeAndAttend {
  RopeAndCache rope;
  Attend attend;
};

void enqueue(const Attend& params, const Device& device);
void enqueue(const RopeAndAttend& params, const Device& device);

}  // namespace firstdiff::gpu
