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

  Matrix matrix(const TensorView& weight);
  // Matrices of one shape and type, end to end. The result is the first of them. A matrix with a codec is
  // decoded into the type that holds it exactly, or if there is none, into f32.
  Matrix stack(const std::vector<const Linear*>& linears);
  const float* vector(const Parameters& values) { return vectors({&values}); }  // null if there are none
  const float* vectors(const std::vector<const Parameters*>& all);              // of one length, end to end
  const float* ones(int count);

 private:
  const Device& device_;
  std::map<std::tuple<const void*, size_t, int64_t>, Buffer> copies_;  // by source, size and first line
  std::map<int, Parameters> ones_;
};

}  // namespace firstdiff::gpu
