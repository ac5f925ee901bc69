// float64 matrices with one row per token, and the few products that the reference needs.
#pragma once

#include <Eigen/Core>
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

Matrix inverse_of_unit_lower(const Block& a);  // which reads only what is under the diagonal

// Row i of S is multiplied by factors[i], or gains k[i] v.
void scale_rows(std::span<double> S, std::span<const double> factors);
void add_outer(std::span<double> S, std::span<const double> k, std::span<const double> v);

}  // namespace firstdiff::reference
