// Eigen's matrix products. A portable build compiles gemm.cpp a second time, for AVX2, so the interface has
// no Eigen type.
#pragma once

#include <cstddef>

namespace firstdiff::reference {

// A row-major matrix whose rows are `stride` apart.
template <class T>
struct Strided {
  T* data;
  std::ptrdiff_t rows, cols, stride;
};

struct Gemm {
  template <class T>
  using Product = void (*)(Strided<T> y, Strided<const T> a, Strided<const T> b);

  Product<double> times;             // y = a b
  Product<double> times_transposed;  // y = a bᵀ
  Product<float> times_transposed_f32;
};

extern const Gemm kBuiltInGemm, kAvx2Gemm;

}  // namespace firstdiff::reference
