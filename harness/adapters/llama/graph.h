// Which nodes of llama.cpp's graph are which of our stages.
#pragma once

#include <vector>

#include "core/stage.h"

struct ggml_tensor;

namespace firstdiff::llama {

struct Tap {
  TensorId id;
  const ggml_tensor* tensor;  // the node, or a source of it that is still whole once the node has run
  bool then_state = false;    // the rows are followed by a scan's final state
};

// llama.cpp leaves many nodes unnamed and renames others from family to family, so a node is known by the
// weight that it applies wherever it has one.
class GraphReader {
 public:
  explicit GraphReader(const StageTable& table) : table_(table) {}

  // Call it on nodes in the order in which they run. A later tap of a tensor replaces an earlier one, as
  // when a bias follows a product.
  std::vector<Tap> taps_at(const ggml_tensor& node);

 private:
  void by_weight(const ggml_tensor& node, std::vector<Tap>& taps);
  void by_name(const ggml_tensor& node, std::vector<Tap>& taps) const;

  const StageTable& table_;
  int layer_ = 0;  // of the last weight that was applied
};

}  // namespace firstdiff::llama
