#include "reference/matrix.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>

#include "core/simd.h"
#include "reference/gemm.h"
#include "reference/parallel.h"

namespace firstdiff::reference {
namespace {

using Floats = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

constexpr Index kTileElements = Index{1} << 17;  // 1 MB, so that a tile stays in cache
constexpr Index kTileRows = 48;                  // a multiple of the rows that Eigen's kernels take at once

// With the largest factor scaled to 1, a float32 sum above this has lost nothing that matters to underflow.
constexpr float kLeastSoundSum = 1e-25F;

const Gemm& gemm() {
#ifdef FIRSTDIFF_PORTABLE
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2Gemm;
#endif
  return kBuiltInGemm;
}

template <class Dense>
auto strided(Dense&& m) {
  return Strided<std::remove_pointer_t<decltype(m.data())>>{m.data(), m.rows(), m.cols(), m.outerStride()};
}

// Rows that are a power of two apart would fall into the same sets of the cache.
template <class Dense>
Dense padded(Index rows, Index cols) {
  return Dense(rows, cols + 64 / sizeof(typename Dense::Scalar));
}

void decode_row(const Weights& weights, Index row, std::span<double> values) {
  const TensorView& stored = weights.stored;
  if (row < 0 || row >= stored.rows()) throw std::out_of_range("no such row of a weight matrix");
  decode(stored.dtype, stored.bytes.subspan(row * byte_size(stored.dtype, std::ssize(values))), values);
  if (weights.rounded_to && *weights.rounded_to != stored.dtype) round_to(*weights.rounded_to, values);
}

// Calls use(first row, tile) for each tile of the weights. Threads share out the tiles, whose bounds do
// not depend on their number, so neither does any result.
template <class Use>
void for_each_tile(const Weights& weights, Use use) {
  const Index rows = weights.stored.rows(), cols = weights.stored.row_elements();
  const Index step = kTileRows * std::max<Index>(1, kTileElements / kTileRows / cols);
  parallel_for((rows + step - 1) / step, [&](Index i) {
    auto memory = padded<Matrix>(std::min(step, rows - i * step), cols);
    auto tile = memory.leftCols(cols);
    for (Index row = 0; row < tile.rows(); ++row)
      decode_row(weights, i * step + row, elements(tile.row(row)));
    use(i * step, Block(tile));
  });
}

FIRSTDIFF_ALSO_AVX2 void square(std::span<const double> values, float* squares) {
#pragma omp simd
  for (size_t i = 0; i < values.size(); ++i) squares[i] = static_cast<float>(values[i] * values[i]);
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
  if (matrix.outerStride() == matrix.cols()) return Tensor::from_values(DType::f64, shape, elements(matrix));
  return Tensor::from_values(DType::f64, shape, elements(Matrix(matrix)));
}

Matrix times(const Block& a, const Block& b) {
  Matrix y(a.rows(), b.cols());
  gemm().times(strided(y), strided(a), strided(b));
  return y;
}

Matrix times_transposed(const Block& a, const Block& b) {
  Matrix y(a.rows(), b.rows());
  gemm().times_transposed(strided(y), strided(a), strided(b));
  return y;
}

Matrix Weights::rows(Index first, Index count) const {
  Matrix tile(count, stored.row_elements());
  for (Index row = 0; row < count; ++row) decode_row(*this, first + row, elements(tile.row(row)));
  return tile;
}

Matrix Weights::apply(const Matrix& x) const {
  Matrix y(x.rows(), stored.rows());
  if (x.rows() == 0) return y;
  for_each_tile(*this, [&](Index first, const Block& tile) {
    gemm().times_transposed(strided(y.middleCols(first, tile.rows())), strided(x), strided(tile));
  });
  return y;
}

Matrix Weights::apply(const Matrix& x, Matrix& squares) const {
  Matrix y(x.rows(), stored.rows()), sums(x.rows(), stored.rows());
  if (x.rows() > 0) {
    // A variance needs few digits, so this product is in float32 wherever its range will do.
    const Eigen::VectorXd scale = squares.rowwise().maxCoeff().cwiseMax(std::numeric_limits<double>::min());
    const Floats scaled = (scale.cwiseInverse().asDiagonal() * squares).cast<float>();
    for_each_tile(*this, [&](Index first, const Block& tile) {
      gemm().times_transposed(strided(y.middleCols(first, tile.rows())), strided(x), strided(tile));
      auto tile_squares = padded<Floats>(tile.rows(), tile.cols());
      for (Index row = 0; row < tile.rows(); ++row) square(elements(tile.row(row)), &tile_squares(row, 0));
      Floats rough(x.rows(), tile.rows());
      gemm().times_transposed_f32(strided(rough), strided(scaled),
                                  strided(std::as_const(tile_squares).leftCols(tile.cols())));
      if (rough.allFinite() && rough.minCoeff() > kLeastSoundSum) {
        sums.middleCols(first, tile.rows()) = scale.asDiagonal() * rough.cast<double>();
      } else {
        sums.middleCols(first, tile.rows()) = times_transposed(squares, tile.cwiseAbs2());
      }
    });
  }
  squares = std::move(sums);
  return y;
}

}  // namespace firstdiff::reference
