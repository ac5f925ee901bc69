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
  // Matrices of one shape, end to end. The result is the first of them. They stay quantised if the kernels
  // decode their type. Any others are decoded into the type that holds them exactly, or else into f32.
  Matrix stack(const std::vector<const Linear*>& linears);
  const float* vector(const Parameters& values) { return vectors({&values}); }  // null if there are none
  const float* vectors(const std::vector<const Parameters*>& all);              // of one length, end to end
  const float* ones(int count);

 private:
  // The first matrix's address, first line, type and shape, and the number of matrices.
  using Source = std::tuple<const void*, int64_t, DType, Shape, size_t>;

  const Device& device_;
  std::map<Source, std::pair<Matrix, Buffer>> stacks_;
  std::map<std::pair<const void*, size_t>, Buffer> vectors_;  // by address and size
  std::map<int, Parameters> ones_;
};

}  // namespace firstdiff::gpu
