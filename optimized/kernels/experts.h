// A mixture of experts. Each row has `used` picks, best first; pick i of row r is number r · used + i.
#pragma once

#include <algorithm>

#include "optimized/kernels/projection.h"

namespace firstdiff::gpu {

struct Picks {
  int rows = 0;
  int used = 0;
  int* experts = nullptr;    // [pick]
  float* weights = nullptr;  // [pick]
};

// The scores are the softmax or the sigmoid of the logits. It picks the experts with the largest score +
// bias, the earlier among equals. Their weights are scale · score / (the sum of their scores + sum_offset),
// which `dense` gets too, with zero for every other expert.
struct Route {
  Picks picks;
  int experts = 0;
  Rows logits;
  Output dense;
  bool sigmoid = false;
  const float* bias = nullptr;
  Output biased;          // score + bias; the choice goes by its value before rounding
  bool normalise = true;  // otherwise there is no division
  float sum_offset = 0;
  float scale = 1;
  // The experts form equal runs, and only those of the best runs are picked. A run counts as the sum of its
  // two largest values of score + bias.
  int groups = 1, used_groups = 1;
};

// Picks of one expert, which take its matrices together.
struct PickTile {
  static constexpr int kMostPicks = 64;

  int expert = 0;
  int first = 0;  // in the order
  int count = 0;
};

// The host does not know how the picks fall, so there are tiles for the worst case, and the last are empty.
struct PickTiles {
  int picks = 0, experts = 0;
  int* order = nullptr;  // the picks, by expert
  PickTile* tiles = nullptr;
  int count = 0;

  static int enough_for(int picks, int experts) {
    return std::min(picks, experts + (picks - std::min(picks, experts)) / PickTile::kMostPicks);
  }
};

// Prefill: fills `sorted`. The order among an expert's picks may vary, and changes no product.
struct SortPicks {
  Picks picks;
  PickTiles sorted;
};

// routed = Σ weight · product over a row's picks. Then routed + σ(shared_gate) · shared takes the place of
// the product in `result`. An absent `shared` is zero, and an absent gate is open.
struct MixExperts {
  Picks picks;
  int width = 0;
  Rows products;  // a row for each pick
  Output routed;
  Rows shared, shared_gate;
  Projection result;
};

void enqueue(const Route& params, const Device& device);
void enqueue(const SortPicks& params, const Device& device);
void enqueue(const MixExperts& params, const Device& device);

}  // namespace firstdiff::gpu
