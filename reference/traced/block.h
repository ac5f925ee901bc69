// Evaluates one block of a traced model for all the segments of a pass. Each segment has a graph of its own.
//
// A value is computed only when something needs it. Operations that treat each token alone are done once for
// the whole pass, as the taps require. The others go segment by segment, which lets a state pass between
// them.
#pragma once

#include <map>

#include "core/schema.h"
#include "reference/pass.h"
#include "reference/traced/graph.h"

namespace firstdiff::reference::traced {

// One segment that has rows. They are the last of its graph's tokens.
struct Piece {
  const Segment* segment;
  const Graph* graph;
  std::map<TensorId, Matrix> imports;  // for all the graph's tokens
};

// What a block is to the schema.
struct BlockFacts {
  BlockFacts(const Schema& schema, int block);

  int index;  // as Node::block
  int layer = kNoLayer;
  std::vector<const StageInfo*> activations, states;
  // The activations of other blocks that it reads. The first is the stream, except in the embedding.
  std::vector<const StageInfo*> imports;
  const StageInfo* result;
};

// Why a graph cannot stand for a block; empty if it can.
std::string flaw_of(const Graph& graph, const BlockFacts& block);

// Returns the block's result. If the taps ask for one stage only, that may be all zeros.
Matrix evaluate_block(Pass& pass, const BlockFacts& block, std::vector<Piece> pieces);

// The exact values of an operand that depends on no activation, as one row.
Matrix evaluate_static(const Graph& graph, const Operand& operand);

}  // namespace firstdiff::reference::traced
