// What the recurrences share, and two of them. Each keeps its state in f32, and reads and writes it once for
// each piece.
#pragma once

#include "core/model/model.h"
#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

struct Scan {
  Batch batch;
  HeadMap map;
  int key_size = 0;
  int value_size = 0;
  float scale = 0;
  RecurrentState before;  // absent: start from zero
  RecurrentState after;   // absent: keep nothing
  Output out;
  std::byte* chunks = nullptr;  // scratch for a scan in chunks; absent: go token by token
};

// With q and k of unit length, from the head that the map gives:
//   S ← exp(-exp(a_log) softplus(a + dt_bias)) S;   S ← S + β k (v - Sᵀk)ᵀ;   out = scale · Sᵀq
// where β = beta_scale · σ(b).
struct DeltaScan {
  Scan scan;
  Rows q, k, v, a, b;
  const float* a_log = nullptr;
  const float* dt_bias = nullptr;
  float l2_eps = 0;
  float beta_scale = 1;
  bool decays_by_channel = false;  // a and dt_bias have an entry for each row of each head's S
};

// With w = exp(log_decay), and k and v from the head that the map gives:
//   S ← diag(w) S + (k ⊙ (1 - w)) vᵀ;   out = scale · Sᵀr;   gated = out ⊙ σ(gate)
struct Rwkv6Scan {
  Scan scan;
  Rows r, k, v, log_decay, gate;
  Output gated;
};

void enqueue(const DeltaScan& params, const Device& device);
void enqueue(const Rwkv6Scan& params, const Device& device);

}  // namespace firstdiff::gpu
