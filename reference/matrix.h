// float64 matrices with one row per token, and the few products that the reference needs.
#pragma once

#include <Eigen/Core>
#include <optional>
#include <span>

#include "core/tensor.h"

namespace firstdiff::reference {

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Block = Eigen::Ref<const Matrix>;
using Index = Eigen::Index;

// The elements of a matrix, or of whole rows of one.
template <class Dense>
auto elements(Dense&& dense) {
  return std::span(dense.data(), static_cast<size_t>(dense.size()));
}

Matrix to_matrix(const TensorView& tensor, Index width);
Tensor to_tensor(const Block& matrix, const Shape& row);  // float64

Matrix times(const Block& a, const Block& b);             // a b
Matrix times_transposed(const Block& a, const Block& b);  // a bᵀ

// A weight matrix as an engine holds it. It is decoded a tile at a time, never whole.
struct Weights {
  const TensorView& stored;
  std::optional<DType> rounded_to;

  Matrix rows(Index first, Index count) const;
  Matrix apply(const Matrix& x) const;  // x Wᵀ
  // Also replaces `squares` by squares (W ⊙ W)ᵀ, while each tile is at hand.
  Matrix apply(const Matrix& x, Matrix& squares) const;
};

}  // namespace firstdiff::reference
