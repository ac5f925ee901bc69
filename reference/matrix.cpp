#include "reference/matrix.h"

#include <algorithm>

namespace firstdiff::reference {
namespace {

constexpr Index kTileElements = Index{1} << 17;  // 1 MB, so that a tile stays in cache

// Calls use(first row, tile) for each tile of the weights. Threads share out the tiles, whose bounds do
// not depend on their number, so neither does any result.
template <class Use>
void for_each_tile(const Weights& weights, Use use) {
  const Index rows = weights.stored.rows();
  const Index step = std::max<Index>(48, kTileElements / weights.stored.row_elements());
#pragma omp parallel for schedule(dynamic) if (rows > step)
  for (Index first = 0; first < rows; first += step) {
    Matrix tile = weights.rows(first, std::min(step, rows - first));
    use(first, tile);
  }
}

}  // namespace

Matrix to_matrix(const TensorView& tensor, Index width) {
  Matrix matrix(element_count(tensor.shape) / width, width);
  decode(tensor.dtype, tensor.bytes, elements(matrix));
  return matrix;
}

Tensor to_tensor(const Block& matrix, const Shape& row) {
  Shape shape{matrix.rows()};
  shape.insert(shape.end(), row.begin(), row.end());
  const Matrix dense = matrix;
  return Tensor::from_values(DType::f64, shape, elements(dense));
}

Matrix times(const Block& a, const Block& b) { return a * b; }

Matrix times_transposed(const Block& a, const Block& b) { return a * b.transpose(); }

Matrix Weights::rows(Index first, Index count) const {
  Matrix tile = to_matrix(stored.slice_rows(first, count), stored.row_elements());
  if (rounded_to && *rounded_to != stored.dtype) round_to(*rounded_to, elements(tile));
  return tile;
}

Matrix Weights::apply(const Matrix& x) const {
  Matrix y(x.rows(), stored.rows());
  if (x.rows() == 0) return y;
  for_each_tile(*this, [&](Index first, Matrix& tile) {
    y.middleCols(first, tile.rows()) = times_transposed(x, tile);
  });
  return y;
}

Matrix Weights::apply(const Matrix& x, Matrix& squares) const {
  Matrix y(x.rows(), stored.rows());
  Matrix sums(x.rows(), stored.rows());
  if (x.rows() > 0) {
    for_each_tile(*this, [&](Index first, Matrix& tile) {
      y.middleCols(first, tile.rows()) = times_transposed(x, tile);
      tile = tile.cwiseAbs2();
      sums.middleCols(first, tile.rows()) = times_transposed(squares, tile);
    });
  }
  squares = std::move(sums);
  return y;
}

}  // namespace firstdiff::reference
