// Which rows and states of two traces stand for the same thing: the same sequence after the same tokens.
#pragma once

#include "harness/trace/trace.h"

namespace firstdiff {

// One of the two traces, indexed by the nodes of its history.
struct Side {
  Side(const Trace& trace, std::string label);  // throws InputError

  const Trace& trace;
  std::string label;  // A or B
  History history;
  std::map<TensorId, std::vector<const Shape*>> shapes;  // by node; null where the tensor is absent

  TensorKey key(int node, TensorId id) const { return {history[node].event, history[node].seq, id}; }
};

// Consecutive tokens that a node of A and a node of B both evaluate.
struct Overlap {
  int a_node = 0;
  int a_row = 0, b_row = 0;
  int rows = 0;
};

// Where the same tokens come several times, as after a rollback, B's nth time meets A's nth, or else A's
// last.
struct Alignment {
  Alignment(const Side& a, const Side& b);

  std::vector<std::vector<Overlap>> overlaps;  // by node of B
  std::vector<int> a_states;                   // by node of B: A's node with the same history, or kEmpty
  std::string unmatched;                       // describes the first token that only one trace evaluates
};

}  // namespace firstdiff
