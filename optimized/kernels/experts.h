// A mixture of experts. Each row has `used` picks, best first; pick i of row r is number r · used + i.
#pragma once

#include "optimized/kernels/projection.h"

namespace firstdiff::gpu {

struct Picks {
  int rows = 0;
  int used = 0;
  int* experts = nullptr;    // [pick]
  float* weights = nullptr;  // [pick]
};

// Picks the experts with the largest logits, the earlier among equals. Their weights are the softmax of those
// logits, which `dense` gets too, with zero for every other expert.
struct Route {
  Picks picks;
  int experts = 0;
  Rows logits;
  Output dense;
};

// Prefill: every pick's down · (silu(gate · x) ⊙ up · x). The host reads the picks and groups them by expert,
// and then each expert that has any takes three products through cuBLAS.
struct GroupedExperts {
  Picks picks;
  int experts = 0;
  Rows x;
  Matrix gate, up, down;  // the first of each stack
  Rows products;          // a row for each pick
  int* places = nullptr;  // [pick]: its row of `products`

  // Scratch
  BatchRow* sources = nullptr;  // [pick]
  Rows gates, ups;              // a row for each pick
  std::byte* converted = nullptr;
};

// routed = Σ weight · product over a row's picks. Then routed + σ(shared_gate) · shared takes the place of
// the product in `result`.
struct MixExperts {
  Picks picks;
  int width = 0;
  Rows products;
  const int* places = nullptr;  // null if the products are in the order of the picks
  Output routed;
  Rows shared, shared_gate;
  Projection result;
};

void enqueue(const Route& params, const Device& device);
void enqueue(const GroupedExperts& params, const Device& device);
void enqueue(const MixExperts& params, const Device& device);

}  // namespace firstdiff::gpu
