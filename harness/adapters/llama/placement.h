// Which back end runs each node of llama.cpp's graph, and so what that node rounds.
//
// The number of layers on the GPU does not settle it. The scheduler leaves a node to the CPU if the GPU lacks
// its kernel, and sends the CPU's weights to the GPU for a large batch.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "harness/adapters/llama/gpu.h"

struct ggml_tensor;

namespace firstdiff::llama {

// What has run some nodes. Both may have, in batches of different sizes.
struct Ran {
  bool on_cpu = false;
  std::optional<Rounding> on_gpu;

  void add(const Ran& other);
};

struct Placement {
  // A node that applies no weight is part of one of these.
  enum Part { attention, scan, rope, tanh };

  // Call it on the nodes that run, in their order, with the layer that the graph has reached and the tokens
  // of this run. `sequences` is how many a later run may hold. Throws InputError for a kernel whose
  // arithmetic cannot be declared.
  void see(const ggml_tensor& node, int layer, int tokens, int sequences);

  std::map<std::string, Ran> products;        // by the weight's name in the file
  std::map<std::pair<int, Part>, Ran> parts;  // by layer; the head's have kNoLayer
  std::string gpu;                            // its description, if one has run a node
  int solved_chunk = 1;                       // the tokens in a chunk, if the graph spells a chunked scan out
  bool in_head = false;                       // the last weight was no layer's
};

struct Placements {
  Placement decode, prefill;
};

}  // namespace firstdiff::llama
