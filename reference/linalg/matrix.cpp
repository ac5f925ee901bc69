#include "reference/linalg/matrix.h"

#include "core/simd.h"
#include "reference/linalg/gemm.h"

namespace firstdiff::reference {
namespace {

template <class Dense>
auto strided(Dense&& m) {
  return Strided<std::remove_pointer_t<decltype(m.data())>>{m.data(), m.rows(), m.cols(), m.outerStride()};
}

}  // namespace

std::vector<const Gemm*> usable_gemms() {
  std::vector<const Gemm*> usable{&kBuiltInGemm};
#ifdef FIRSTDIFF_PORTABLE
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back(&kAvx2Gemm);
#endif
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("fma")) usable.push_back(&kAvx512Gemm);
#endif
  return usable;
}

const Gemm& gemm() {
  static const Gemm& best = *usable_gemms().back();
  return best;
}

Matrix to_matrix(const TensorView& tensor, Index width) {
  Matrix matrix(element_count(tensor.shape) / width, width);
  if (tensor.codec) return Matrix::Map(tensor.values().data(), matrix.rows(), width);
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

FIRSTDIFF_ALSO_AVX512 Matrix inverse_of_unit_lower(const Block& a) {
  Matrix inverse = Matrix::Identity(a.rows(), a.rows());
  for (Index t = 1; t < a.rows(); ++t) {
    for (Index j = 0; j < t; ++j) inverse.row(t).head(j + 1) -= a(t, j) * inverse.row(j).head(j + 1);
  }
  return inverse;
}

FIRSTDIFF_ALSO_AVX512 void scale_rows(std::span<double> S, std::span<const double> factors) {
  const size_t width = S.size() / factors.size();
  for (size_t i = 0; i < factors.size(); ++i) {
    const double factor = factors[i];
#pragma omp simd
    for (size_t j = 0; j < width; ++j) S[i * width + j] *= factor;
  }
}

FIRSTDIFF_ALSO_AVX512 void add_outer(std::span<double> S, std::span<const double> k,
                                     std::span<const double> v) {
  for (size_t i = 0; i < k.size(); ++i) {
    const double factor = k[i];
#pragma omp simd
    for (size_t j = 0; j < v.size(); ++j) S[i * v.size() + j] += factor * v[j];
  }
}

}  // namespace firstdiff::reference
