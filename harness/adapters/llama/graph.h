// Which nodes of llama.cpp's graph are which of our stages.
#pragma once

#include <optional>
#include <vector>

#include "core/model/model.h"
#include "core/schema.h"

struct ggml_tensor;

namespace firstdiff::llama {

// Some channels of a stage, among those of a node. The node's row consists of `runs` runs of `period` values.
// Of each run, `count` values from `first` on go to the stage's row, from `target` on and `stride` apart.
struct Part {
  int64_t period, first, count;
  int64_t target = 0;
  int64_t runs = 1, stride = 0;
};

struct Tap {
  enum Form {
    rows,
    rows_then_state,  // a scan's final state follows
    tokens,           // no stage yet: the ids with which a run of the graph starts
    // These three make up expert_weights.
    experts,         // each token's chosen experts
    expert_weights,  // their weights, in that order
    expert_factors,  // what multiplies their results besides
  };

  TensorId id;
  const ggml_tensor* tensor;  // the node, or a source of it that is still whole once the node has run
  Form form = rows;
  std::optional<Part> part;  // none where the rows are the stage's. A stage is sent once all its parts are in
};

// The stage that is the result of one of a sublayer's branches, and that of their sum.
Stage result_of(const Sublayer& sublayer, size_t branch);
Stage result_of(const Sublayer& sublayer);

// A graph holds a branch for each kind of input, and the callback is shown those that are skipped too.
bool runs(const ggml_tensor& node);

// Before llama.cpp quantises keys or values, it multiplies each run of `size` channels by the orthonormal
// Walsh-Hadamard matrix. It does the same to the queries, and undoes it in the result of the attention.
struct Rotation {
  Stage cache;
  int size;
};
std::optional<Rotation> rotation_in(const ggml_tensor& node);

// llama.cpp leaves many nodes unnamed and renames others from family to family, so a node is known by the
// weight that it applies wherever it has one, and else by its name or its operation.
class GraphReader {
 public:
  GraphReader(const Model& model, const Schema& table) : model_(model), table_(table) {}

  // Call it on the nodes that run, in their order. A later tap of a tensor replaces an earlier one, as
  // when a bias follows a product.
  std::vector<Tap> taps_at(const ggml_tensor& node);

  int layer() const { return progress_.layer; }

  // What the earlier nodes of a layer have shown.
  struct Progress {
    int layer = 0;                        // of the last weight that was applied
    const ggml_tensor* routed = nullptr;  // what the routed experts add to the shared one
    bool factors = false;                 // each expert's result has been multiplied by its factor
  };

 private:
  const Model& model_;
  const Schema& table_;
  Progress progress_;
};

}  // namespace firstdiff::llama
