#include "reference/formulas.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/simd.h"
#include "reference/linalg/gemm.h"

namespace firstdiff::reference {
namespace {

Matrix exp_of(Matrix x) {
  gemm().exp(x.data(), x.size());
  return x;
}

// σ(x), or x σ(x). It goes in runs that stay in the L1 cache.
FIRSTDIFF_ALSO_AVX512 void apply_gate(std::span<const double> x, double* y, bool times_x) {
  constexpr size_t kRun = 512;
  for (size_t first = 0; first < x.size(); first += kRun) {
    const size_t end = std::min(first + kRun, x.size());
#pragma omp simd
    for (size_t i = first; i < end; ++i) y[i] = -x[i];
    gemm().exp(y + first, static_cast<Index>(end - first));
    if (times_x) {
#pragma omp simd
      for (size_t i = first; i < end; ++i) y[i] = x[i] / (1 + y[i]);
    } else {
#pragma omp simd
      for (size_t i = first; i < end; ++i) y[i] = 1 / (1 + y[i]);
    }
  }
}

Matrix sigmoid_of(const Matrix& x, bool times_x) {
  Matrix y(x.rows(), x.cols());
  apply_gate(elements(x), y.data(), times_x);
  return y;
}

}  // namespace

Matrix evaluate(Activation function, const Matrix& x) {
  const auto each = [&](double (*f)(double)) -> Matrix { return x.unaryExpr(f); };
  switch (function) {
    case Activation::identity:
      break;
    case Activation::sigmoid:
      return sigmoid_of(x, false);
    case Activation::silu:
      return sigmoid_of(x, true);
    case Activation::softplus:
      return each([](double v) { return std::max(v, 0.0) + std::log1p(std::exp(-std::abs(v))); });
    case Activation::tanh:
      return each([](double v) { return std::tanh(v); });
    case Activation::exp:
      return exp_of(x);
    case Activation::gelu:
      return each([](double v) { return v * std::erfc(-v / std::numbers::sqrt2) / 2; });
    case Activation::gelu_tanh:
      return x.array() / (1 + exp_of(-2 * std::sqrt(2 / std::numbers::pi) *
                                     (x.array() + 0.044715 * x.array() * x.array() * x.array()))
                                  .array());
    case Activation::relu:
      return x.cwiseMax(0);
  }
  return x;
}

std::vector<Index> ranking(const Matrix& x, Index row) {
  std::vector<Index> columns(x.cols());
  std::iota(columns.begin(), columns.end(), 0);
  std::ranges::stable_sort(columns, std::greater(),
                           [&](Index c) { return std::isnan(x(row, c)) ? -HUGE_VAL : x(row, c); });
  return columns;
}

Picks best_columns(const Matrix& x, Index count) {
  Picks picks(x.rows(), count);
  for (Index row = 0; row < x.rows(); ++row)
    std::copy_n(ranking(x, row).begin(), count, picks.row(row).begin());
  return picks;
}

Matrix Groups::totals(const Matrix& scores, Index row, const Matrix& values) const {
  Matrix sums = Matrix::Zero(1, count);
  std::vector<int> terms(count);
  for (const Index column : ranking(scores, row)) {
    const Index run = column / (scores.cols() / count);
    if (terms[run]++ < 2) sums(0, run) += values(row, column);
  }
  return sums;
}

std::vector<Index> Groups::best(const Matrix& scores, Index row) const {
  std::vector<Index> runs = count == 1 ? std::vector<Index>{0} : ranking(totals(scores, row, scores), 0);
  runs.resize(used);
  return runs;
}

std::vector<Index> Groups::ranking_within(const std::vector<Index>& runs, const Matrix& scores,
                                          Index row) const {
  std::vector<Index> columns = ranking(scores, row);
  std::erase_if(columns, [&](Index c) { return std::ranges::count(runs, c / (scores.cols() / count)) == 0; });
  return columns;
}

double Normalisation::divisor(double sum_of_squares) const {
  const double s = mean ? sum_of_squares / static_cast<double>(group) : sum_of_squares;
  if (rule == EpsRule::after_root) return std::sqrt(s) + eps;
  if (rule == EpsRule::floor) return std::max(std::sqrt(s), eps);
  return std::sqrt(s + eps);
}

void Rotation::change_yarn(const Yarn& other) {
  yarn = other;
  frequencies = other.frequencies(theta, static_cast<int>(frequencies.size()));
}

Matrix Rotation::angles() const {
  Matrix angles(positions.size(), frequencies.size());
  for (Index t = 0; t < angles.rows(); ++t) {
    for (Index m = 0; m < angles.cols(); ++m) angles(t, m) = positions[t] * frequencies[m];
    if (context == 0 || t >= std::ssize(ends) || ends[t] <= context) continue;
    // θ is multiplied by growth^(R / (R - 2)).
    const double growth =
        dynamic_factor * (static_cast<double>(ends[t]) / static_cast<double>(context) - 1) + 1;
    for (Index m = 1; m < angles.cols() && long_ratios.empty(); ++m)
      angles(t, m) *= std::pow(growth, -static_cast<double>(m) / static_cast<double>(angles.cols() - 1));
    for (Index m = 0; m < std::min<Index>(angles.cols(), std::ssize(long_ratios)); ++m)
      angles(t, m) *= long_ratios[m];
  }
  return angles;
}

Matrix Rotation::apply(const Matrix& x, const Matrix& cos, const Matrix& sin) const {
  Matrix y = x;
  for (Index t = 0; t < x.rows(); ++t) {
    for (Index head = 0; head < x.cols(); head += head_size) {
      for (Index m = 0; m < cos.cols(); ++m) {
        const Index a = head + first + m * step, b = a + distance;
        y(t, a) = x(t, a) * cos(t, m) - x(t, b) * sin(t, m);
        y(t, b) = x(t, a) * sin(t, m) + x(t, b) * cos(t, m);
      }
    }
  }
  return y;
}

Matrix Slice::apply(const Matrix& x) const {
  Matrix y(x.rows(), count * width);
  for (Index n = 0; n < count; ++n) y.middleCols(n * width, width) = x.middleCols(first + n * stride, width);
  return y;
}

}  // namespace firstdiff::reference
