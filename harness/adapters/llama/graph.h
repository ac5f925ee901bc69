// Which nodes of llama.cpp's graph are which of our stages.
#pragma once

#include <vector>

#include "core/stage.h"

struct ggml_tensor;

namespace firstdiff::llama {

struct Tap {
  enum Form {
    rows,
    rows_then_state,  // a scan's final state follows
    columns,          // of each row of `row_width` columns, those from `first_column` on
    tokens,           // no stage yet: the ids with which a run of the graph starts
    experts,          // no stage yet: each token's chosen experts
    expert_weights,   // their weights, in that order
  };

  TensorId id;
  const ggml_tensor* tensor;  // the node, or a source of it that is still whole once the node has run
  Form form = rows;
  int64_t first_column = 0, row_width = 0;
};

// A graph holds a branch for each kind of input, and the callback is shown those that are skipped too.
bool runs(const ggml_tensor& node);

// llama.cpp leaves many nodes unnamed and renames others from family to family, so a node is known by the
// weight that it applies wherever it has one, and else by its name or its operation.
class GraphReader {
 public:
  GraphReader(const Model& model, const Schema& table) : model_(model), table_(table) {}

  // Call it on the nodes that run, in their order. A later tap of a tensor replaces an earlier one, as
  // when a bias follows a product.
  std::vector<Tap> taps_at(const ggml_tensor& node);

 private:
  const Model& model_;
  const Schema& table_;
  int layer_ = 0;  // of the last weight that was applied
};

}  // namespace firstdiff::llama
