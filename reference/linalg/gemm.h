// Matrix products, and exp. gemm.cpp is compiled again for each wider instruction set, so the interface has
// no Eigen type.
#pragma once

#include <cstddef>
#include <vector>

namespace firstdiff::reference {

// A row-major matrix whose rows are `stride` apart.
template <class T>
struct Strided {
  T* data;
  std::ptrdiff_t rows, cols, stride;
};

constexpr std::ptrdiff_t kStripRows =
    6;  // with two vectors each, their sums fill twelve of sixteen registers
template <class T>
constexpr std::ptrdiff_t kPanelWidth = 64 / sizeof(T);

struct Gemm {
  using Product = void (*)(Strided<double> y, Strided<const double> a, Strided<const double> b);
  // sums += w xᵀ, for kStripRows rows of w. x is in `panels`, as [token / kPanelWidth][channel][token %
  // kPanelWidth]. Both it and the rows of `sums` are padded to whole panels.
  template <class T>
  using Strip = void (*)(Strided<T> sums, Strided<const T> w, const T* panels);

  Product times;             // y = a b
  Product times_transposed;  // y = a bᵀ
  Strip<double> strip;
  Strip<float> strip_f32;
  void (*exp)(double* values, std::ptrdiff_t count);  // in place
};

extern const Gemm kBuiltInGemm, kAvx2Gemm, kAvx512Gemm;

std::vector<const Gemm*> usable_gemms();  // on this CPU, with the best last
const Gemm& gemm();                       // that one

}  // namespace firstdiff::reference
