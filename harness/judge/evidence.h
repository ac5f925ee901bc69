// All that the judge sees: a model and a trace that is known to fit it.
#pragma once

#include "harness/trace/conventions.h"
#include "harness/trace/trace.h"

namespace firstdiff {

class Evidence {
 public:
  // Throws InputError if the trace's steps, tokens, names or shapes cannot be this model's.
  Evidence(const Model& model, const Trace& trace, std::vector<Convention::Kind> conventions = {});

  const Model& model;
  const Trace& trace;
  const Schema table;
  const std::vector<Convention::Kind> conventions;

  const History& history() const { return history_; }
  TensorKey key(int node, TensorId id) const { return {history_[node].event, history_[node].seq, id}; }
  bool has(int node, TensorId id) const { return node != kEmpty && trace.has(key(node, id)); }
  int rows(int node, TensorId id) const;  // 0 if it is not there
  Phase phase(int node) const;
  bool is_rollback(int node) const;  // the node is what a rollback left

 private:
  History history_;
};

}  // namespace firstdiff
