#include "harness/judge/noise.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/simd.h"
#include "harness/judge/comparison.h"

namespace firstdiff {
namespace {

using Array = Eigen::ArrayXd;
using reference::elements;

// Drawing a number costs more than the arithmetic that it perturbs, so runs are taken from a table that fits
// the L1 cache.
constexpr size_t kTableSize = 1 << 12, kRun = 128;

// Tensor cores may cut an f32 input down to tf32's 11 bits rather than round it.
constexpr double kTf32Roundoff = 0x1p-10;

struct Roundoff {
  double u;  // the largest relative error of one rounding
  double t;  // the largest absolute error near zero: half of f16's least subnormal, else a flush to zero
};

Roundoff roundoff(DType type) {
  if (type == DType::bf16) return {0x1p-8, 0x1p-126};
  if (type == DType::f16) return {0x1p-11, 0x1p-25};
  return {type == DType::f64 ? 0x1p-53 : 0x1p-24, 0x1p-126};
}

uint64_t split_mix(uint64_t& state) {
  uint64_t z = state += 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

// Evenly spaced values in a random order, so that their mean is zero. A run may go round the end.
const float* table() {
  static const auto values = [] {
    std::array<float, kTableSize + kRun> drawn{};
    uint64_t state = 0;
    for (size_t i = 0; i < kTableSize; ++i) {
      drawn[i] = static_cast<float>(2 * i + 1) / kTableSize - 1;
      std::swap(drawn[i], drawn[split_mix(state) % (i + 1)]);
    }
    std::copy_n(drawn.begin(), kRun, drawn.begin() + kTableSize);
    return drawn;
  }();
  return values.data();
}

// x[i] += amplitude(i) · ξ
template <class Amplitude>
void add_draws(std::span<double> x, const float* table, uint64_t& state, Amplitude amplitude) {
  for (size_t first = 0; first < x.size(); first += kRun) {
    const float* xi = table + split_mix(state) % kTableSize;
    const size_t count = std::min(kRun, x.size() - first);
#pragma omp simd
    for (size_t i = 0; i < count; ++i) x[first + i] += amplitude(first + i) * xi[i];
  }
}

FIRSTDIFF_ALSO_AVX512 void perturb(std::span<double> x, const float* table, uint64_t& state, Roundoff r) {
  add_draws(x, table, state, [x, r](size_t i) { return r.u * std::abs(x[i]) + r.t; });
}

FIRSTDIFF_ALSO_AVX512 void perturb_by(std::span<double> x, const float* table, uint64_t& state,
                                      const double* amplitude) {
  add_draws(x, table, state, [amplitude](size_t i) { return amplitude[i]; });
}

FIRSTDIFF_ALSO_AVX512 void raise_to_floor(Roundoff r, std::span<const double> x, double share,
                                          double* squares) {
#pragma omp simd
  for (size_t i = 0; i < x.size(); ++i) {
    const double amplitude = r.u * std::abs(x[i]) + r.t, floor = amplitude * amplitude * (1.0 / 3);
    squares[i] = share * squares[i] < floor ? floor : share * squares[i];
  }
}

// y += a b for one row a, and squares += the squares of those terms. A scan spends its time here.
FIRSTDIFF_ALSO_AVX512 void add_terms(std::span<const double> a, const double* b, size_t stride,
                                     std::span<double> y, double* squares) {
  size_t k = 0;
  for (; k + 4 <= a.size(); k += 4, b += 4 * stride) {
    const double a0 = a[k], a1 = a[k + 1], a2 = a[k + 2], a3 = a[k + 3];
#pragma omp simd
    for (size_t j = 0; j < y.size(); ++j) {
      const double t0 = a0 * b[j], t1 = a1 * b[stride + j], t2 = a2 * b[2 * stride + j],
                   t3 = a3 * b[3 * stride + j];
      y[j] += (t0 + t1) + (t2 + t3);
      squares[j] = squares[j] + t0 * t0 + t1 * t1 + t2 * t2 + t3 * t3;
    }
  }
  for (; k < a.size(); ++k, b += stride) {
    for (size_t j = 0; j < y.size(); ++j) {
      y[j] += a[k] * b[j];
      squares[j] += (a[k] * b[j]) * (a[k] * b[j]);
    }
  }
}

// Σ a b and Σ (a b)²
FIRSTDIFF_ALSO_AVX512 std::pair<double, double> sum_terms(std::span<const double> a, const double* b) {
  double sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum, squares)
  for (size_t k = 0; k < a.size(); ++k) {
    const double term = a[k] * b[k];
    sum += term;
    squares += term * term;
  }
  return {sum, squares};
}

DType at_least_f32(const Arithmetic& arithmetic) {
  return arithmetic.accumulate == DType::f64 ? DType::f64 : DType::f32;
}

// Engines differ on whether small weights are rounded with the matrices, so that is noise.
Array parameter_amplitude(const Arithmetic& arithmetic, std::span<const double> values) {
  const DType type = arithmetic.weights.value_or(arithmetic.maybe_weights.value_or(at_least_f32(arithmetic)));
  const auto w = Array::Map(values.data(), std::ssize(values));
  Array rounded = w;
  round_to(type, elements(rounded));
  return (rounded == w).select(0, roundoff(type).u * w.abs() + roundoff(type).t);
}

// The squared amplitude of what happens to x on its way into a product.
Matrix input_noise(const MatmulInput& input, const Matrix& x) {
  if (input.kind == MatmulInput::floating) return 3 * rounding_variance(input.type, x);
  if (input.kind == MatmulInput::tf32) return 2 * (kTf32Roundoff * x).cwiseAbs2();  // the weight's too
  Matrix noise = Matrix::Zero(x.rows(), x.cols());
  if (input.kind != MatmulInput::int8) return noise;
  for (Index t = 0; t < x.rows(); ++t) {
    for (Index first = 0; first < x.cols(); first += input.block) {
      const auto block = x.row(t).segment(first, std::min<Index>(input.block, x.cols() - first)).array();
      const double step = block.abs().maxCoeff() / 127;
      if (step == 0) continue;
      // Half a step, as the engine's input is not quite ours, and the quantiser's own error, which is far
      // from uniform beside an outlier. The block's scale is stored as f16.
      noise.row(t).segment(first, block.size()) = step * step / 4 +
                                                  3 * ((block / step).round() * step - block).square() +
                                                  (roundoff(DType::f16).u * block).square();
    }
  }
  return noise;
}

// u·√(K/2): a sum's error for each unit of √(Σ term² + y²)
double sum_roundoff(DType accumulate, Index terms) {
  return roundoff(accumulate).u * std::sqrt(static_cast<double>(terms) / 2);
}

}  // namespace

Matrix rounding_variance(DType type, const Matrix& x) {
  Matrix variance = Matrix::Zero(x.rows(), x.cols());
  add_rounding_variance(type, x, variance);
  return variance;
}

void add_rounding_variance(DType type, const Matrix& x, Matrix& variance) {
  const auto [u, t] = roundoff(type);
  variance.array() += (u * x.array().abs() + t).square() * (1.0 / 3);
}

void at_least_one_rounding(DType type, const Matrix& x, double share, Matrix& squares) {
  raise_to_floor(roundoff(type), elements(x), share, squares.data());
}

Matrix measure_product(const Arithmetic& arithmetic, const Linear& linear, const Matrix& x,
                       std::optional<DType> input, Matrix& variance) {
  const double sum = sum_roundoff(arithmetic.accumulate, x.cols());
  const double weight = arithmetic.maybe_weights ? roundoff(*arithmetic.maybe_weights).u : 0;
  Matrix squares = input_noise(arithmetic.matmul_input, x) + (sum * sum + weight * weight) * x.cwiseAbs2();
  if (input) squares += 3 * rounding_variance(*input, x);
  if (input && !holds(arithmetic.type, *input)) squares += 3 * rounding_variance(arithmetic.type, x);
  Matrix y = reference::Weights{linear.weight, arithmetic.weights}.apply(x, squares);
  squares = (squares + (sum * y).cwiseAbs2()) * (1.0 / 3);
  variance = std::move(squares);
  return y;
}

void add_bias_variance(const Arithmetic& arithmetic, const Linear& linear, const Matrix& y,
                       Matrix& variance) {
  if (linear.bias.empty()) return;
  add_rounding_variance(arithmetic.type, y, variance);
  variance.rowwise() += Eigen::RowVectorXd(parameter_amplitude(arithmetic, linear.bias).square() / 3);
}

Noise::Noise(const Arithmetics& arithmetics, const ProductNoises& products, uint64_t seed)
    : arithmetics_(arithmetics), products_(products), state_(split_mix(seed)) {}

double Noise::draw() { return table()[split_mix(state_) % kTableSize]; }

void Noise::round(DType type, Values x) { perturb(x, table(), state_, roundoff(type)); }

void Noise::add(Values x, std::span<const double> amplitude) {
  perturb_by(x, table(), state_, amplitude.data());
}

void Noise::carried(Stage state, Values x) {
  const Arithmetic& arithmetic = arithmetics_.of(state);
  round(holds(arithmetic.type, arithmetic.accumulate) ? arithmetic.accumulate : arithmetic.type, x);
}

void Noise::parameters(Site site, Values w) {
  const Array amplitude = parameter_amplitude(arithmetics_.of(site.stage), w);
  add(w, elements(amplitude));
}

void Noise::angles(Site site, Values x) { round(at_least_f32(arithmetics_.of(site.stage)), x); }

void Noise::frequencies(Site site, Values f) {
  angles(site, f);
  const Arithmetic& arithmetic = arithmetics_.of(site.stage);
  if (!arithmetic.stepped_rope) return;
  // Pair m's angle is m products away from the position. The ratio's one rounding error enters every product,
  // so it grows as m. Those of the products are independent, so they grow as √m.
  const double u = roundoff(at_least_f32(arithmetic)).u, ratio = draw();
  for (size_t pair = 0; pair < f.size(); ++pair) {
    const auto m = static_cast<double>(pair);
    f[pair] *= 1 + u * (m * ratio + std::sqrt(m) * draw());
  }
}

void Noise::near_one(Site site, Values x) {
  add(x, std::vector<double>(x.size(), roundoff(arithmetics_.of(site.stage).accumulate).u));
}

// Just under zero, an engine's error may cross it where none of a few lanes does, and the variance would be
// zero. So there each lane goes further up than its own error, to the alarm's multiple of it.
void Noise::kink(Site site, Matrix& x) {
  const auto exact = products_.at(site).kink.array();
  const Matrix error = (x.array() - exact).abs();
  x = (exact < error.array()).select(exact + kAlarm * error.array(), x);
}

void Noise::chunked(Site site, Matrix& log_decay, const reference::Segment& segment) {
  const Arithmetic& arithmetic = arithmetics_.of(site.stage);
  Eigen::RowVectorXd running(log_decay.cols());
  for (Index t = 0; t < segment.rows; ++t) {
    auto row = log_decay.row(segment.first + t);
    if (t % arithmetic.chunk == 0) running.setZero();
    running += 2 * roundoff(arithmetic.accumulate).u * row;
    add(elements(row), elements(running));
  }
}

Matrix Noise::summed(Site site, Index terms, Matrix y, Matrix squares) {
  squares =
      sum_roundoff(arithmetics_.of(site.stage).accumulate, terms) * (squares + y.cwiseAbs2()).cwiseSqrt();
  add(elements(y), elements(squares));
  return y;
}

Matrix Noise::dot(Site site, const reference::Block& a, const reference::Block& b) {
  if (a.rows() != 1)
    return summed(site, a.cols(), reference::times(a, b), reference::times(a.cwiseAbs2(), b.cwiseAbs2()));
  Matrix y = Matrix::Zero(1, b.cols()), squares = y;
  add_terms(elements(a), b.data(), b.outerStride(), elements(y), squares.data());
  return summed(site, a.cols(), std::move(y), std::move(squares));
}

Matrix Noise::dot_transposed(Site site, const reference::Block& a, const reference::Block& b) {
  if (a.rows() != 1) {
    return summed(site, a.cols(), reference::times_transposed(a, b),
                  reference::times_transposed(a.cwiseAbs2(), b.cwiseAbs2()));
  }
  Matrix y(1, b.rows()), squares(1, b.rows());
  for (Index j = 0; j < b.rows(); ++j)
    std::tie(y(0, j), squares(0, j)) = sum_terms(elements(a), b.row(j).data());
  return summed(site, a.cols(), std::move(y), std::move(squares));
}

void Noise::positive_sum(Site site, double& total, std::span<const double> values) {
  const DType accumulate = arithmetics_.of(site.stage).accumulate;
  const auto terms = Array::Map(values.data(), std::ssize(values));
  // Added after an outlier, each term under half its last place is lost whole. Those errors share a sign.
  const double lost = (terms < roundoff(accumulate).u * total).select(terms, 0).sum();
  const double amplitude =
      sum_roundoff(accumulate, terms.size()) * std::sqrt(terms.square().sum() + total * total) + lost;
  total += std::min(amplitude, total / 2) * draw();
}

Matrix Noise::product(Site site, const Linear& linear, const Matrix& x) {
  const ProductNoise& noise = products_.at(site);
  if (noise.skip) return {};
  Matrix y = Rounding::product(site, linear, x);
  add(elements(y), elements(noise.amplitude));
  return y;
}

}  // namespace firstdiff
