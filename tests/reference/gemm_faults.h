// Compares one instruction set's products and exp with Eigen's and the C library's. It needs no other
// library, so that it also runs on an emulated ARM.
#pragma once

#include <Eigen/Core>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "reference/linalg/gemm.h"

namespace firstdiff::test {

template <class T>
using GemmRows = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// All three matrices are blocks of larger ones, and nothing around the result may change.
inline bool products_agree(const reference::Gemm& gemm, Eigen::Index m, Eigen::Index n, Eigen::Index k) {
  using Rows = GemmRows<double>;
  const Rows a = Rows::Random(m + 1, k + 3), b = Rows::Random(k + 1, n + 2), transposed = b.transpose();
  Rows expected = Rows::Constant(m + 1, n + 9, 7), one = expected, other = expected;
  expected.block(0, 1, m, n) = a.topLeftCorner(m, k).lazyProduct(b.topLeftCorner(k, n));
  gemm.times({&one(0, 1), m, n, n + 9}, {a.data(), m, k, k + 3}, {b.data(), k, n, n + 2});
  gemm.times_transposed({&other(0, 1), m, n, n + 9}, {a.data(), m, k, k + 3},
                        {transposed.data(), n, k, k + 1});
  return ((one - expected).array().abs() < 1e-12).all() && ((other - expected).array().abs() < 1e-12).all();
}

template <class T>
bool strips_agree(reference::Gemm::Strip<T> strip, Eigen::Index tokens) {
  constexpr Eigen::Index kRows = reference::kStripRows, kWidth = reference::kPanelWidth<T>, kChannels = 19;
  using Rows = GemmRows<T>;
  const Eigen::Index padded = (tokens + kWidth - 1) / kWidth * kWidth;
  const Rows w = Rows::Random(kRows, kChannels), x = Rows::Random(padded, kChannels);
  Rows panels(padded / kWidth * kChannels, kWidth), sums = Rows::Ones(kRows, padded);
  for (Eigen::Index first = 0; first < padded; first += kWidth)
    panels.middleRows(first / kWidth * kChannels, kChannels) = x.middleRows(first, kWidth).transpose();
  strip({sums.data(), kRows, tokens, padded}, {w.data(), kRows, kChannels, kChannels}, panels.data());
  const Rows error = (sums - w.lazyProduct(x.transpose())).leftCols(tokens).array() - 1;
  return (error.array().abs() < 64 * std::numeric_limits<T>::epsilon()).all();
}

// One line for each fault. The shapes lie around the edges of a vector, a block and a packed part.
inline std::vector<std::string> gemm_faults(const reference::Gemm& gemm) {
  std::vector<std::string> faults;
  const auto product = [&](int m, int n, int k) {
    if (!products_agree(gemm, m, n, k))
      faults.push_back("product " + std::to_string(m) + " " + std::to_string(n) + " " + std::to_string(k));
  };
  for (const int m : {0, 1, 2, 3, 5, 6, 7, 17}) {
    for (const int n : {0, 1, 7, 8, 13, 31}) {
      for (const int k : {0, 1, 11}) product(m, n, k);
    }
  }
  product(1, 129, 131);
  product(7, 35, 257);
  product(193, 9, 3);
  product(7, 1031, 2);
  for (int tokens = 1; tokens < 50; ++tokens) {
    if (!strips_agree(gemm.strip, tokens) || !strips_agree(gemm.strip_f32, tokens))
      faults.push_back("strip " + std::to_string(tokens));
  }

  std::vector<double> x{NAN, HUGE_VAL, -HUGE_VAL, 0, 1e-300, 709.78, 709.79, -745.1, -745.2, 1e300, -1e300};
  for (int i = 0; i < 4000; ++i) x.push_back(0.36617 * i - 750);
  std::vector<double> y = x;
  gemm.exp(y.data(), std::ssize(y));
  for (size_t i = 0; i < x.size(); ++i) {
    const double right = std::exp(x[i]), place = std::nextafter(right, HUGE_VAL) - right;
    if (std::isnan(right) ? !std::isnan(y[i]) : y[i] != right && !(std::abs(y[i] - right) <= place))
      faults.push_back("exp " + std::to_string(x[i]));
  }
  return faults;
}

}  // namespace firstdiff::test
