// RWKV-7's recurrence, and what follows it. Both take a = σ(a_proj) and k' = k ⊙ (1 + (a - 1) ⊙ k_a).
#pragma once

#include "optimized/kernels/rms_norm.h"
#include "optimized/kernels/scan.h"

namespace firstdiff::gpu {

struct Rwkv7Keys {
  Rows r, k, a_proj;
  const float* k_a = nullptr;
};

// With κ = k ⊙ k_k divided by its head's length, or by l2_floor if that is more:
//   S ← diag(exp(log_decay)) S - (κ ⊙ a)(Sᵀκ)ᵀ + k' vᵀ;   out = Sᵀr
// If there is a first_v, then v is first replaced by mixed_v = v + (first_v - v) ⊙ first_share.
struct Rwkv7Scan {
  Scan scan;
  Rwkv7Keys keys;
  Rows v, log_decay;
  const float* k_k = nullptr;
  float l2_floor = 0;
  Rows first_v, first_share;
  Output mixed_v;
};

// For each head, out = (LayerNorm(y) + (Σ r ⊙ k' ⊙ r_k) v) ⊙ gate. The norm's weights span the row.
struct Rwkv7Gate {
  int rows = 0;
  int heads = 0;
  Rows y;
  NormWeights norm;
  Rwkv7Keys keys;
  const float* r_k = nullptr;
  Rows v, gate;
  Output out;
};

void enqueue(const Rwkv7Scan& params, const Device& device);
void enqueue(const Rwkv7Gate& params, const Device& device);

}  // namespace firstdiff::gpu
