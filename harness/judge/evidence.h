// All that the judge sees: a reference and a trace that is known to fit it.
#pragma once

#include "harness/trace/trace.h"
#include "reference/reference.h"

namespace firstdiff {

class Evidence {
  History history_;
  std::vector<int> last_uses_;
  std::array<Arithmetics, 3> arithmetics_;              // by phase
  std::map<int, std::array<Arithmetics, 3>> by_layer_;  // where it differs
  std::shared_ptr<const Reference> prepared_;           // for this history, if the reference asks for that

 public:
  // Throws InputError if the trace's steps, tokens, names or shapes cannot be this model's.
  // `conventions` are the names of those that were declared.
  Evidence(const Reference& given, const Trace& trace, std::vector<std::string> conventions = {},
           const Progress& progress = {});
  Evidence(Reference&& model, const Trace& trace, std::vector<std::string> conventions = {}) = delete;

  const Reference& model;
  const Trace& trace;
  const Schema& schema;
  const std::vector<size_t> conventions;  // that the replay follows, as places in model.conventions

  const History& history() const { return history_; }
  TensorKey key(int node, TensorId id) const { return {history_[node].event, history_[node].seq, id}; }
  bool has(int node, TensorId id) const { return node != kEmpty && trace.has(key(node, id)); }
  int rows(int node, TensorId id) const;  // 0 if it is not there
  Phase phase(int node) const;
  // Each quantised cache has the scales and the blocks of that layer.
  const Arithmetics& arithmetics(Phase phase, int layer) const;
  // What a quantiser comes to on one cache. Throws InputError if it does not fit.
  Quantiser fitted_to(const StageInfo& cache, Quantiser quantiser) const;
  // The last node that starts from this one, or itself. After that its state is not needed.
  int last_use(int node) const { return last_uses_[node]; }
  // Whether the trace has every row of an activation, just as the engine went on with it.
  bool is_given(int node, TensorId id) const {
    return rows(node, id) >= history_[node].rows() && !trace.is_sum(id);
  }
  bool is_rollback(int node) const;  // the node is what a rollback left
};

}  // namespace firstdiff
