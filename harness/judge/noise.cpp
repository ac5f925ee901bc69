#include "harness/judge/noise.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/simd.h"
#include "harness/judge/comparison.h"
#include "harness/judge/delta_chunk.h"
#include "harness/judge/product_noise.h"
#include "harness/judge/quantiser.h"
#include "reference/linalg/rough_product.h"

namespace firstdiff {
namespace {

using Array = Eigen::ArrayXd;
using reference::elements;

// Drawing a number costs more than the arithmetic that it perturbs, so runs are taken from a table that fits
// the L1 cache.
constexpr size_t kTableSize = 1 << 12, kRun = 128;

// NVIDIA's bounds: the relative error of tanh.approx, and the absolute one of sin.approx and cos.approx on
// [-π, π]. Those two first multiply the angle by 1/2π, and cut the product towards zero.
constexpr double kFastTanhError = 0x1p-11, kFastSineError = 0x1p-21, kFastAngleError = 0x1p-23;

// The square of a 16-bit value ends in the bits 001 and then zeros, so an f32 sum rounds it down more often
// than up. Over normal values, each addition loses this share of a rounding on average.
constexpr double kSquaresLean = 1.0 / 32;

constexpr Index kLongestSolvedChunk = 256;  // the cost of solving a chunk is cubic, for kernels as well

constexpr uint64_t kStateStep = 0x9e3779b97f4a7c15;

uint64_t split_mix(uint64_t& state) {
  uint64_t z = state += kStateStep;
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

double draw(uint64_t& state) { return table()[split_mix(state) % kTableSize]; }  // one ξ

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

// The noise of a sum: y += share · √(squares + y²) · ξ
FIRSTDIFF_ALSO_AVX512 void perturb_sums(std::span<double> y, const float* table, uint64_t& state,
                                        const double* squares, double share) {
  add_draws(y, table, state, [=](size_t i) { return share * std::sqrt(squares[i] + y[i] * y[i]); });
}

// One token's change to a head's state, and what it reads from the result.
struct StateUpdate {
  std::span<const double> w, k, v;
  const double* q;
  Roundoff decayed, carried;  // of the state after each half of the update
};

// S ← diag(w) S + kᵀv with both roundings, and if it reads, y += q S and squares += the squares of those
// terms. A scan spends its time here, so the state is gone through once. Eight rows at a time draw for one
// rounding, then for the other.
template <bool kReads>
FIRSTDIFF_ALSO_AVX512 void update_state(double* S, const StateUpdate& update, const float* table,
                                        uint64_t& state, double* y, double* squares) {
  constexpr size_t kRows = 8;
  const auto [w, k, v, q, decayed, carried] = update;
  const Roundoff one = decayed, other = carried;
  const double* values = v.data();
  for (size_t first = 0; first < k.size(); first += kRows) {
    const size_t end = std::min(first + kRows, k.size());
    uint64_t later = state + ((end - first) * v.size() + kRun - 1) / kRun * kStateStep;
    const float *xi = nullptr, *eta = nullptr;
    size_t left = 0;  // of their runs
    for (size_t i = first; i < end; ++i, S += v.size()) {
      const double decay = w[i], key = k[i], query = kReads ? q[i] : 0;
      for (size_t from = 0, count = 0; from < v.size(); from += count, xi += count, eta += count) {
        if (left == 0) {
          xi = table + split_mix(state) % kTableSize;
          eta = table + split_mix(later) % kTableSize;
          left = kRun;
        }
        left -= count = std::min(left, v.size() - from);
#pragma omp simd
        for (size_t j = from; j < from + count; ++j) {
          double s = decay * S[j];
          s += (one.u * std::abs(s) + one.t) * xi[j - from];
          s += key * values[j];
          s += (other.u * std::abs(s) + other.t) * eta[j - from];
          S[j] = s;
          if constexpr (kReads) {
            const double term = query * s;
            y[j] += term;
            squares[j] += term * term;
          }
        }
      }
    }
    state = later;
  }
}

FIRSTDIFF_ALSO_AVX512 void raise_to_floor(Roundoff r, std::span<const double> x, double share,
                                          const double* squares, double* variance) {
#pragma omp simd
  for (size_t i = 0; i < x.size(); ++i) {
    const double amplitude = r.u * std::abs(x[i]) + r.t, floor = amplitude * amplitude * (1.0 / 3);
    variance[i] = share * squares[i] < floor ? floor : share * squares[i];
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

FIRSTDIFF_ALSO_AVX512 void add_variance_of(Roundoff r, std::span<const double> x, double* variance) {
#pragma omp simd
  for (size_t i = 0; i < x.size(); ++i) {
    const double amplitude = r.u * std::abs(x[i]) + r.t;
    variance[i] += amplitude * amplitude * (1.0 / 3);
  }
}

Roundoff carried_roundoff(const Arithmetic& state) {
  return roundoff(holds(state.type, state.accumulate) ? state.accumulate : state.type);
}

}  // namespace

Matrix rounding_variance(DType type, const Matrix& x) {
  Matrix variance = Matrix::Zero(x.rows(), x.cols());
  add_rounding_variance(type, x, variance);
  return variance;
}

void add_rounding_variance(DType type, const Matrix& x, Matrix& variance) {
  add_variance_of(roundoff(type), elements(x), variance.data());
}

void at_least_one_rounding(DType type, const Matrix& x, double share, const Matrix& squares,
                           Matrix& variance) {
  variance.resizeLike(squares);
  raise_to_floor(roundoff(type), elements(x), share, squares.data(), variance.data());
}

void add_bias_variance(const Arithmetic& arithmetic, const Linear& linear, const Matrix& y,
                       Matrix& variance) {
  if (linear.bias.empty()) return;
  add_rounding_variance(arithmetic.type, y, variance);
  variance.rowwise() += Eigen::RowVectorXd(parameter_amplitude(arithmetic, linear.bias).square() / 3);
}

Noise::Noise(const Arithmetics& arithmetics, const ProductNoises& products, uint64_t seed,
             Recurring recurring)
    : arithmetics_(arithmetics),
      products_(products),
      state_(split_mix(seed)),
      of_tokens_(~recurring.seed),
      recurring_{split_mix(recurring.seed), recurring.tokens},
      exp_bias_(draw(recurring_.seed)) {
  of_tokens_ = split_mix(of_tokens_);
}

template <class Add>
void Noise::in_runs(std::span<double> x, std::span<const int32_t> tokens, Add add) {
  if (tokens.empty()) return add(x, 0, state_);
  const uint64_t seed = split_mix(recurring_.seed);
  const size_t width = x.size() / tokens.size();
  for (size_t t = 0; t < tokens.size(); ++t) {
    uint64_t state = seed + static_cast<uint64_t>(tokens[t]);
    add(x.subspan(t * width, width), t * width, state);
  }
}

std::span<const int32_t> Noise::tokens_of(const Values& x) const {
  return recurring_.tokens.first(x.tokens == std::ssize(recurring_.tokens) ? x.tokens : 0);
}

void Noise::round(Roundoff r, Values x) {
  in_runs(x, tokens_of(x),
          [r](std::span<double> run, size_t, uint64_t& state) { perturb(run, table(), state, r); });
}

// A chunked scan is made of matrix products, whose factors are the values that it would otherwise store.
Roundoff Noise::stored_roundoff(Stage stage) const {
  const Arithmetic& arithmetic = arithmetics_.of(stage);
  Roundoff r = roundoff(arithmetic.type);
  if (arithmetic.cuts_results) r = {2 * r.u, 2 * r.t};  // a whole last place, not half of one
  if (arithmetic.role == Role::scan) r.u = std::max(r.u, factor_roundoff(arithmetic.matmul_input));
  return r;
}

void Noise::stored(Site site, Values x) { round(stored_roundoff(site.stage), x); }

void Noise::add(Values x, std::span<const double> amplitude) {
  in_runs(x, tokens_of(x), [&](std::span<double> run, size_t offset, uint64_t& state) {
    perturb_by(run, table(), state, amplitude.data() + offset);
  });
}

void Noise::carried(Stage state, Values x) { round(carried_roundoff(arithmetics_.of(state)), x); }

// Where a token repeats, a slowly decaying state hardly changes, and is rounded the same way each time. So in
// the lanes for repeated tokens, its draws depend on the token and the element alone.
Matrix Noise::update(std::span<double> S, Index row, const reference::Block& w, const reference::Block& k,
                     const reference::Block& v, const reference::Block& q) {
  const bool recurs = !recurring_.tokens.empty();
  uint64_t of_token = of_tokens_ + (recurs ? static_cast<uint64_t>(recurring_.tokens[row]) : 0);
  Matrix y = Matrix::Zero(q.rows(), v.cols()), squares = y;
  const auto kernel = q.size() > 0 ? update_state<true> : update_state<false>;
  kernel(S.data(),
         {elements(w), elements(k), elements(v), q.data(), roundoff(arithmetics_.of(Stage::scan).accumulate),
          carried_roundoff(arithmetics_.of(Stage::recurrent_state))},
         table(), recurs ? of_token : state_, y.data(), squares.data());
  return q.size() > 0 ? summed(Stage::scan, k.cols(), std::move(y), squares) : Matrix();
}

// The quantiser's own error comes back wherever a row does, and beside an outlier it is far from uniform. It
// takes either sign in a lane. The engine's input is not quite ours, so an error of the same size is drawn
// too.
void Noise::quantise(const Quantiser& quantiser, Matrix& x) {
  Matrix xi = Matrix::Zero(x.rows(), x.cols());
  round(Roundoff{0, 1}, elements(xi));
  const Matrix own = quantised(quantiser, x) - x;
  x += std::copysign(1.0, draw(recurring_.seed)) * own + steps_times(quantiser, x, xi);
}

void Noise::cached(Stage state, Matrix& rows) {
  if (const auto& quantiser = arithmetics_.of(state).cache) quantise(*quantiser, rows);
}

void Noise::fed(Site site, Matrix& x) {
  const auto& input = arithmetics_.of(site.stage).matmul_input;
  if (input && input->block > 0) quantise(quantiser_for(*input), x);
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
  const double u = roundoff(at_least_f32(arithmetic)).u, ratio = draw(state_);
  for (size_t pair = 0; pair < f.size(); ++pair) {
    const auto m = static_cast<double>(pair);
    f[pair] *= 1 + u * (m * ratio + std::sqrt(m) * draw(state_));
  }
}

void Noise::sine(Site site, const Matrix& angles, Matrix& y) {
  if (!arithmetics_.of(site.stage).fast_sincos) return;
  const Matrix amplitude = kFastSineError + kFastAngleError * angles.array().abs();
  add(elements(y), elements(amplitude));
}

void Noise::near_one(Site site, Values x) {
  round(Roundoff{0, roundoff(arithmetics_.of(site.stage).accumulate).u}, x);
}

void Noise::activated(Site site, Activation function, const Matrix& x, Matrix& y) {
  if (!arithmetics_.of(site.stage).fast_tanh) return;
  Matrix amplitude;  // at first, the part of y that is a multiple of a tanh
  if (function == Activation::tanh) amplitude = y;
  if (function == Activation::sigmoid) amplitude = y.array() - 0.5;
  if (function == Activation::silu || function == Activation::gelu_tanh) amplitude = y - x / 2;
  if (amplitude.size() == 0) return;
  amplitude *= kFastTanhError;
  add({elements(y), y.rows()}, elements(amplitude));
}

// A library's exp leans one way near zero, by a part of its last place. A slowly decaying state takes that
// same error at every token, in every head.
void Noise::decays(Site site, Values w) {
  Array::Map(w.data(), std::ssize(w)) *=
      1 + roundoff(at_least_f32(arithmetics_.of(site.stage))).u * exp_bias_;
}

// Just under zero, an engine's error may cross it where none of a few lanes does, and the variance would be
// zero. So there each lane goes further up than its own error, to the alarm's multiple of it.
void Noise::kink(Site site, Matrix& x) {
  if (site.branch == Site::kUnshared) return;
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

Index Noise::chunk_length(Site site) const {
  return std::min<Index>(arithmetics_.of(site.stage).chunk, kLongestSolvedChunk);
}

std::optional<reference::ChunkError> Noise::solved_at_once(Site site, const reference::DeltaChunk& chunk) {
  const Roundoff r = stored_roundoff(site.stage);
  const auto tokens =
      recurring_.tokens.empty() ? recurring_.tokens : recurring_.tokens.subspan(chunk.first, chunk.k.rows());
  const auto round_rows = [&](Matrix& x, bool by_token) {
    in_runs(elements(x), tokens.first(by_token ? tokens.size() : 0),
            [r](std::span<double> run, size_t, uint64_t& state) { perturb(run, table(), state, r); });
  };
  return error_of_solving(chunk, round_rows, r.u >= roundoff(DType::f16).u);
}

// In the lanes for repeated tokens, all rows are rounded alike.
void Noise::stored_in_chunk(Site site, Matrix& x) {
  const std::vector<int32_t> tokens(recurring_.tokens.empty() ? 0 : x.rows());
  in_runs(elements(x), tokens,
          [r = stored_roundoff(site.stage)](std::span<double> run, size_t, uint64_t& state) {
            perturb(run, table(), state, r);
          });
}

Matrix Noise::inverse(Site site, const reference::Block& unit_lower) {
  return stored_inverse(
      unit_lower, [&](Matrix& x, bool) { stored_in_chunk(site, x); },
      stored_roundoff(site.stage).u >= roundoff(DType::f16).u);
}

Matrix Noise::summed(Site site, Index terms, Matrix y, const Matrix& squares) {
  const Arithmetic& arithmetic = arithmetics_.of(site.stage);
  double share = sum_roundoff(arithmetic, terms);
  // Attention's two products round both factors, as other products do their input.
  if (const auto& input = arithmetic.matmul_input; arithmetic.role == Role::attention) {
    const double factor = input && input->block == 0 ? roundoff(*input).u : 0;
    share = std::sqrt(share * share + 2 * factor * factor);
  }
  perturb_sums(elements(y), table(), state_, squares.data(), share);
  return y;
}

// A scaled input is mostly for products with quantised weights, so attention has one only if it says so
// itself. Queries are rotated as the keys are. No engine makes int8 of the probabilities.
Matrix Noise::quantised_factor(Site site, const reference::Block& a, bool is_query) {
  const Arithmetic& arithmetic = arithmetics_.of(site.stage);
  const auto& input = arithmetic.matmul_input;
  if (arithmetic.role != Role::attention || !arithmetic.own_matmul_input || !input || input->block == 0 ||
      (!is_query && input->element == NumberFormat::int8))
    return {};
  Quantiser quantiser = quantiser_for(*input);
  const auto& keys = arithmetics_.of(Stage::k_cache).cache;
  if (is_query && keys && keys->rotation > 0 && a.cols() % keys->rotation == 0)
    quantiser.rotation = keys->rotation;
  Matrix noisy = a;
  quantise(quantiser, noisy);
  return noisy;
}

Matrix Noise::dot(Site site, const reference::Block& given, const reference::Block& b) {
  const Matrix noisy = quantised_factor(site, given, false);
  const reference::Block a = noisy.size() > 0 ? reference::Block(noisy) : given;
  if (a.rows() != 1)
    return summed(site, a.cols(), reference::times(a, b), reference::times(a.cwiseAbs2(), b.cwiseAbs2()));
  Matrix y = Matrix::Zero(1, b.cols()), squares = y;
  add_terms(elements(a), b.data(), b.outerStride(), elements(y), squares.data());
  return summed(site, a.cols(), std::move(y), squares);
}

Matrix Noise::dot_transposed(Site site, const reference::Block& given, const reference::Block& b) {
  const Matrix noisy = quantised_factor(site, given, true);
  const reference::Block a = noisy.size() > 0 ? reference::Block(noisy) : given;
  if (a.rows() != 1) {
    return summed(site, a.cols(), reference::times_transposed(a, b),
                  reference::times_transposed(a.cwiseAbs2(), b.cwiseAbs2()));
  }
  Matrix y(1, b.rows()), squares(1, b.rows());
  for (Index j = 0; j < b.rows(); ++j)
    std::tie(y(0, j), squares(0, j)) = sum_terms(elements(a), b.row(j).data());
  return summed(site, a.cols(), std::move(y), squares);
}

void Noise::positive_sum(Site site, double& total, std::span<const double> values) {
  const double u = roundoff(arithmetics_.of(site.stage).accumulate).u;
  // A term under half the last place of the sum so far is lost whole, and those errors share a sign. At the
  // worst, the largest term came first.
  double lost = 0, so_far = Array::Map(values.data(), std::ssize(values)).maxCoeff();
  for (const double term : values) {
    lost += term < u * std::min(so_far, total) ? term : 0;
    so_far += term;
  }
  // After an outlier, every partial sum is nearly as large as the total.
  const auto terms = static_cast<double>(values.size());
  const double rounded = u * std::sqrt(terms) * total;
  const double leaning = roundoff(at_least_f32(arithmetics_.of(site.stage))).u * kSquaresLean * terms * total;
  total += std::min(kSharedErrorMargin * rounded + leaning + lost, total / 2) * draw(state_);
}

Matrix Noise::product(Site site, const Linear& linear, const Matrix& x) {
  Matrix y;
  if (site.branch == Site::kUnshared) {
    Matrix variance;
    y = measure_product(arithmetics_.of(site.stage), linear, x, std::nullopt, variance);
    variance = (3 * variance).cwiseSqrt();
    add(elements(y), elements(variance));
  } else {
    const ProductNoise& noise = products_.at(site);
    if (noise.skip) return {};
    const reference::Weights weights{linear.weight, weight_type(site)};
    y = reference::may_be_rough(arithmetics_.of(site.stage).type, linear.weight) ? rough_product(weights, x)
                                                                                 : weights.apply(x);
    add({elements(y), y.rows()}, elements(noise.amplitude));
  }
  if (const double share = shrinkage(arithmetics_.of(site.stage), x.cols()); share > 0)
    y *= 1 + share * draw(recurring_.seed);
  return y;
}

}  // namespace firstdiff
