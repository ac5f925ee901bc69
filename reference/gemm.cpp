#include "reference/gemm.h"

#include <Eigen/Core>

namespace firstdiff::reference {
namespace {

template <class T>
auto mapped(Strided<T> m) {
  using Dense = Eigen::Matrix<std::remove_const_t<T>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  return Dense::Map(m.data, m.rows, m.cols, Eigen::OuterStride<>(m.stride));
}

template <class T, bool kTransposed>
void product(Strided<T> y, Strided<const T> a, Strided<const T> b) {
  if constexpr (kTransposed) {
    mapped(y).noalias() = mapped(a) * mapped(b).transpose();
  } else {
    mapped(y).noalias() = mapped(a) * mapped(b);
  }
}

}  // namespace

#ifndef FIRSTDIFF_GEMM
#define FIRSTDIFF_GEMM kBuiltInGemm
#endif
constinit const Gemm FIRSTDIFF_GEMM{product<double, false>, product<double, true>, product<float, true>};

}  // namespace firstdiff::reference
