#include "harness/judge/noise.h"

#include <cmath>

#include "core/simd.h"
#include "harness/judge/comparison.h"

namespace firstdiff {
namespace {

using Array = Eigen::ArrayXd;
using reference::elements;

// Drawing a number costs more than the arithmetic that it perturbs, so runs are taken from a table.
constexpr size_t kTableSize = 1 << 14, kRun = 128;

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

const std::vector<double>& table() {
  static const std::vector<double> values = [] {
    std::vector<double> drawn(kTableSize + kRun);
    uint64_t state = 0;
    for (double& value : drawn) value = static_cast<double>(split_mix(state) >> 11) * 0x1p-52 - 1;
    return drawn;
  }();
  return values;
}

FIRSTDIFF_ALSO_AVX2 void raise_to_floor(Roundoff r, std::span<const double> x, const double* squares,
                                        double share, double* variance) {
#pragma omp simd
  for (size_t i = 0; i < x.size(); ++i) {
    const double amplitude = r.u * std::abs(x[i]) + r.t, floor = amplitude * amplitude * (1.0 / 3);
    variance[i] = share * squares[i] < floor ? floor : share * squares[i];
  }
}

FIRSTDIFF_ALSO_AVX2 void perturb(Roundoff r, std::span<double> x, const double* xi) {
#pragma omp simd
  for (size_t i = 0; i < x.size(); ++i) x[i] += (r.u * std::abs(x[i]) + r.t) * xi[i];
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
  const auto [u, t] = roundoff(type);
  return (u * x.array().abs() + t).square() * (1.0 / 3);
}

Matrix at_least_one_rounding(DType type, const Matrix& x, const Matrix& squares, double share) {
  Matrix variance(x.rows(), x.cols());
  raise_to_floor(roundoff(type), elements(x), squares.data(), share, variance.data());
  return variance;
}

Matrix measure_product(const Arithmetic& arithmetic, const Linear& linear, const Matrix& x,
                       std::optional<DType> input, Matrix& amplitude) {
  const double sum = sum_roundoff(arithmetic.accumulate, x.cols());
  const double weight = arithmetic.maybe_weights ? roundoff(*arithmetic.maybe_weights).u : 0;
  Matrix squares = input_noise(arithmetic.matmul_input, x) + (sum * sum + weight * weight) * x.cwiseAbs2();
  if (input) squares += 3 * rounding_variance(*input, x);
  if (input && !holds(arithmetic.type, *input)) squares += 3 * rounding_variance(arithmetic.type, x);
  Matrix y = reference::Weights{linear.weight, arithmetic.weights}.apply(x, squares);
  amplitude = (squares + (sum * y).cwiseAbs2()).cwiseSqrt();
  return y;
}

Matrix bias_variance(const Arithmetic& arithmetic, const Linear& linear, const Matrix& y) {
  if (linear.bias.empty()) return Matrix::Zero(y.rows(), y.cols());
  const Eigen::RowVectorXd bias = parameter_amplitude(arithmetic, linear.bias).square() / 3;
  return rounding_variance(arithmetic.type, y).rowwise() + bias;
}

Noise::Noise(const Arithmetics& arithmetics, const ProductNoises& products, uint64_t seed)
    : arithmetics_(arithmetics), products_(products), state_(split_mix(seed)) {}

const double* Noise::draw() { return table().data() + split_mix(state_) % kTableSize; }

void Noise::round(DType type, Values x) {
  const Roundoff r = roundoff(type);
  for (size_t first = 0; first < x.size(); first += kRun)
    perturb(r, x.subspan(first, std::min(kRun, x.size() - first)), draw());
}

void Noise::add(Values x, std::span<const double> amplitude) {
  for (size_t first = 0; first < x.size(); first += kRun) {
    auto run = Array::Map(&x[first], static_cast<Index>(std::min(kRun, x.size() - first)));
    run += Array::Map(&amplitude[first], run.size()) * Array::Map(draw(), run.size());
  }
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
  const double u = roundoff(at_least_f32(arithmetic)).u, ratio = *draw();
  for (size_t pair = 0; pair < f.size(); ++pair) {
    const auto m = static_cast<double>(pair);
    f[pair] *= 1 + u * (m * ratio + std::sqrt(m) * *draw());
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

void Noise::dot(Site site, Matrix& y, const reference::Block& a, const reference::Block& b) {
  Matrix squares = y.cwiseAbs2();
  if (a.rows() == 1) {
    for (Index k = 0; k < b.rows(); ++k) squares.row(0) += (a(0, k) * b.row(k)).cwiseAbs2();
  } else {
    squares += reference::times(a.cwiseAbs2(), b.cwiseAbs2());
  }
  squares = sum_roundoff(arithmetics_.of(site.stage).accumulate, a.cols()) * squares.cwiseSqrt();
  add(elements(y), elements(squares));
}

void Noise::positive_sum(Site site, double& total, std::span<const double> values) {
  const DType accumulate = arithmetics_.of(site.stage).accumulate;
  const auto terms = Array::Map(values.data(), std::ssize(values));
  // Added after an outlier, each term under half its last place is lost whole. Those errors share a sign.
  const double lost = (terms < roundoff(accumulate).u * total).select(terms, 0).sum();
  const double amplitude =
      sum_roundoff(accumulate, terms.size()) * std::sqrt(terms.square().sum() + total * total) + lost;
  total += std::min(amplitude, total / 2) * *draw();
}

Matrix Noise::product(Site site, const Linear& linear, const Matrix& x) {
  const ProductNoise& noise = products_.at(site);
  if (noise.skip) return Matrix::Zero(x.rows(), linear.outputs());
  Matrix y = Rounding::product(site, linear, x);
  add(elements(y), elements(noise.amplitude));
  return y;
}

}  // namespace firstdiff
