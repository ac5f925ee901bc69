// The arithmetic of a graph's nodes, as calls on a Pass. That gives each its noise and its rivals.
#pragma once

#include "reference/pass.h"
#include "reference/traced/graph.h"

namespace firstdiff::reference::traced {

// Whose rows an operation is given.
struct Rows {
  // Null if they are the pass's own, one for each token. Otherwise they are those of one graph, whose last
  // tokens are this segment's.
  const Segment* segment = nullptr;
  Index past = 0;            // the graph's tokens before those
  Index* padding = nullptr;  // of the graph's last mask, for the softmax after it
};

// Not for the nodes of states.
Matrix apply(Pass& pass, Site site, const Node& node, const Rows& rows, std::vector<Matrix> operands);

}  // namespace firstdiff::reference::traced
