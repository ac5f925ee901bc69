#pragma once

#include <map>

#include "core/model/model.h"
#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

// Device copies of a model's weights, made at first use. A copy is known by its host address, so tied weights
// share one, and the model must stay in place for as long as this lives.
class Weights {
 public:
  explicit Weights(const Device& device) : device_(device) {}

  Matrix matrix(const TensorView& weight) { return stack({&weight}); }
  // Matrices of one shape and type, end to end. The result is the first of them.
  Matrix stack(const std::vector<const TensorView*>& weights);
  const float* vector(const Parameters& values);  // null if there are none

 private:
  const Device& device_;
  std::map<std::pair<const void*, size_t>, Buffer> copies_;
};

}  // namespace firstdiff::gpu
