// Copies activations out of llama.cpp's graph as it runs, and gives each row back to its sequence.
#pragma once

#include <exception>
#include <functional>
#include <map>
#include <span>

#include "core/engine.h"
#include "harness/adapters/llama/graph.h"

namespace firstdiff::llama {

// A token of a batch, with the logits that llama.cpp returned for it.
struct Evaluated {
  int32_t token;
  std::span<const float> logits;
};

class Taps {
 public:
  Taps(const Model& model, const Schema& table) : table_(table), reader_(model, table) {}

  // llama.cpp's `cb_eval`, with a Taps as its user data.
  static bool callback(ggml_tensor* node, bool ask, void* taps) noexcept;

  // If set, it sees every node that runs, before it runs, with the layer that the graph has reached.
  std::function<void(const ggml_tensor&, int layer)> watch;
  bool captures = true;  // if not, the nodes are only watched

  // Sends and forgets all that one decode call showed, but for the logits. `batch` has the pieces' tokens.
  // Throws AdapterError if the graph does not show which tokens it ran.
  void send(const std::vector<Piece>& pieces, const std::vector<Evaluated>& batch, Sink& sink);
  void forget() { runs_.clear(); }
  // Throws what the callback has caught, if anything.
  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct Captured {
    std::vector<float> values;
    std::vector<bool> lacking;  // the channels that no part has given yet
  };
  struct Choice {  // each is [token, chosen]
    std::vector<int32_t> experts;
    std::vector<float> weights, factors;
  };
  // One run of the graph. llama.cpp cuts a batch into as many as it likes, in any order of sequences.
  struct MicroBatch {
    Tokens tokens;
    std::map<TensorId, Captured> tensors;
    std::map<TensorId, Choice> choices;
  };
  struct Row {
    const MicroBatch* from;
    int64_t index;
  };

  void capture(const Tap& tap);
  void complete(MicroBatch& run) const;
  std::span<const float> values(Row row, TensorId id) const;  // empty if the graph did not show it
  std::vector<Row> rows_in_batch_order(const std::vector<Evaluated>& batch, bool one_sequence) const;

  const Schema& table_;
  GraphReader reader_;
  std::vector<Tap> asked_;
  std::vector<MicroBatch> runs_;
  std::exception_ptr failure_;
};

}  // namespace firstdiff::llama
