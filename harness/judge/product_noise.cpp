#include "harness/judge/product_noise.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/simd.h"
#include "harness/judge/quantiser.h"
#include "reference/linalg/rough_product.h"

namespace firstdiff {
namespace {

// An 8-bit float keeps a share of each value, down to the least step that its block's scale allows.
Matrix float8_noise(const NumberFormat& input, const Matrix& x) {
  const Quantiser quantiser = quantiser_for(input);
  const Float8 type = float8_of(quantiser);
  // One scale may serve all the rows.
  const double of_all = input.block == NumberFormat::kWholeRow && x.size() > 0 ? x.cwiseAbs().maxCoeff() : 0;
  Matrix noise(x.rows(), x.cols());
  for (Index t = 0; t < x.rows(); ++t) {
    for (Index first = 0; first < x.cols(); first += input.block) {
      const auto block =
          x.row(t).segment(first, std::min<Index>(input.block, x.cols() - first)).array().abs();
      noise.row(t).segment(first, block.size()) =
          (type.u * block + type.t * std::max(of_all, block.maxCoeff()) / type.largest).square();
    }
  }
  return noise;
}

// With the fixed scale that a checkpoint gives, small values are lost and large ones are clipped.
Matrix fixed_scale_noise(const NumberFormat& input, double scale, const Matrix& x) {
  const Float8 type =
      input.element == NumberFormat::int8 ? Float8{DType::f64, 0, 0.5, 127} : float8_of(quantiser_for(input));
  const Matrix size = x.cwiseAbs(), lost = size.cwiseMin(type.t * scale);
  return (type.u * size.array() + type.t * scale).square() + 3 * lost.array().square() +
         3 * (size.array() - type.largest * scale).max(0).square();
}

// The squared amplitude of what happens to x on its way into a product.
Matrix input_noise(const std::optional<NumberFormat>& format, const Matrix& x) {
  if (const double u = factor_roundoff(format); u > 0) return 2 * (u * x).cwiseAbs2();  // the weight's too
  Matrix noise = Matrix::Zero(x.rows(), x.cols());
  if (!format) return noise;
  const NumberFormat& input = *format;
  if (input.block == 0) {
    const Roundoff r = roundoff(input);
    return (r.u * x.array().abs() + r.t).square();
  }
  if (input.element != NumberFormat::int8) return float8_noise(input, x);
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

// The same for one product, whose input may have a fixed scale from the checkpoint instead.
Matrix quantised_input_noise(const Arithmetic& arithmetic, const Linear& linear, const Matrix& x) {
  const auto& format = arithmetic.matmul_input;
  const Quantisation* stored = linear.weight.quantisation();
  if (!format || format->block == 0 || !stored || !stored->input_scale) return input_noise(format, x);
  return input_noise(format, x).cwiseMax(fixed_scale_noise(*format, *stored->input_scale, x));
}

// The squared amplitude of what ggml's quantiser may do otherwise than its replay. A value near the middle
// between two levels may go to either, and so may a scale between two values of f16.
Matrix doubt_of_levels(const NumberFormat& format, DType input, const Matrix& x) {
  const double u = 2 * roundoff(input).u + 4 * roundoff(DType::f32).u, u16 = roundoff(DType::f16).u;
  Matrix noise = Matrix::Zero(x.rows(), x.cols());
  for (Index t = 0; t < x.rows(); ++t) {
    for (Index first = 0; first < x.cols(); first += format.block) {
      const auto block = x.row(t).segment(first, std::min<Index>(format.block, x.cols() - first)).array();
      const double step = block.abs().maxCoeff() / 127;
      if (step == 0) continue;
      const Eigen::Array<double, 1, Eigen::Dynamic> levels = block.abs() / step;
      auto own = noise.row(t).segment(first, block.size()).array();
      own = 3 * step * step * ((levels - levels.floor() - 0.5).abs() <= u * levels).cast<double>();
      std::array scales{step * (1 - u), step * (1 + u)};
      round_to(DType::f16, scales);
      if (format.rule != NumberFormat::q8_k) own += 3 * ((scales[1] - scales[0]) * levels).square();
      // Q8_1 also keeps the block's sum as f16, from a scale that is not yet rounded.
      if (format.rule == NumberFormat::q8_1) {
        const double total = std::abs((block / step).round().sum());
        own += std::pow(2 * u16 * total * step + roundoff(DType::f16).t * (1 + total), 2) / format.block;
      }
    }
  }
  return noise;
}

// The roundoff in which an engine may dequantise the weights: that of its 16-bit activations, else 0. One
// with 8-bit inputs does not dequantise. `input` is the type in which the product's input was traced.
double dequantising_roundoff(const Arithmetic& arithmetic, const Linear& linear, std::optional<DType> input) {
  const auto& format = arithmetic.matmul_input;
  if (!linear.weight.quantisation() || arithmetic.exact_weights || (format && format->block > 0)) return 0;
  // Rounding a product of two factors to the declared type is what the replay does.
  const Quantisation& form = *linear.weight.quantisation();
  if (arithmetic.weights && !form.has_offsets && !form.has_zero_points) return 0;
  double u = format ? roundoff(*format).u : 0;
  for (const auto type :
       {std::optional(arithmetic.type), input, arithmetic.weights, arithmetic.maybe_weights})
    u = std::max(u, type ? roundoff(*type).u : 0);
  return u >= roundoff(DType::f16).u ? u : 0;
}

// a·K/2. Truncation takes about a from each partial sum, always towards zero, and those average half the
// total.
double truncation_loss(const Arithmetic& arithmetic, Index terms) {
  return arithmetic.truncates ? roundoff(arithmetic.accumulate).u * static_cast<double>(terms) / 2 : 0;
}

// Adds share · x², and the squared amplitudes of two roundings of x.
FIRSTDIFF_ALSO_AVX512 void add_input_squares(std::span<const double> x, double share, Roundoff one,
                                             Roundoff other, double* squares) {
#pragma omp simd
  for (size_t i = 0; i < x.size(); ++i) {
    const double a = one.u * std::abs(x[i]) + one.t, b = other.u * std::abs(x[i]) + other.t;
    squares[i] += share * x[i] * x[i] + a * a + b * b;
  }
}

}  // namespace

double factor_roundoff(const std::optional<NumberFormat>& input) {
  return input && input->is_tensor_core_input() ? roundoff(*input).u : 0;
}

double sum_roundoff(const Arithmetic& arithmetic, Index terms) {
  return roundoff(arithmetic.accumulate).u * std::sqrt(static_cast<double>(terms) / 2) +
         truncation_loss(arithmetic, terms);
}

double shrinkage(const Arithmetic& arithmetic, Index terms) {
  return factor_roundoff(arithmetic.matmul_input) + truncation_loss(arithmetic, terms);
}

Matrix measure_product(const Arithmetic& arithmetic, const Linear& linear, const Matrix& x,
                       std::optional<DType> input, Matrix& variance, bool is_rough) {
  const double sum = sum_roundoff(arithmetic, x.cols());
  const double weight = arithmetic.maybe_weights ? roundoff(*arithmetic.maybe_weights).u : 0;
  const Quantisation* stored = linear.weight.quantisation();
  Matrix squares = quantised_input_noise(arithmetic, linear, x);
  // Two roundings of each weight: the scale's and the product's, or the product's and the sum's.
  const double unpacking = dequantising_roundoff(arithmetic, linear, input);
  add_input_squares(reference::elements(x), sum * sum + weight * weight + 2 * unpacking * unpacking,
                    input ? roundoff(*input) : Roundoff{},
                    input && !holds(arithmetic.type, *input) ? roundoff(arithmetic.type) : Roundoff{},
                    squares.data());
  // Before its offset is added, a weight is as large as the largest of its group, and is rounded as such.
  const bool has_offset = unpacking > 0 && (stored->has_offsets || stored->has_zero_points);
  const double of_peak = has_offset ? unpacking * unpacking * x.squaredNorm() / squares.sum() : 0;
  const reference::Weights weights{linear.weight, arithmetic.weights};
  Matrix y = is_rough && !has_offset ? rough_product(weights, x, squares)
                                     : weights.apply(x, squares, std::isfinite(of_peak) ? of_peak : 0);
  // The rounding of a scale that a whole row shares does not average out.
  const double of_result =
      sum + factor_roundoff(arithmetic.matmul_input) + (unpacking > 0 && stored->group == 0 ? unpacking : 0);
  squares = (squares + (of_result * y).cwiseAbs2()) * (1.0 / 3);
  variance = std::move(squares);
  return y;
}

Eigen::VectorXd variance_of_common_factor(const Arithmetic& arithmetic, const Linear& linear, const Matrix& x,
                                          DType input, const Matrix& y, const Matrix& variance) {
  // Two roundings may be shared by all outputs: that of an input that outweighs the rest, and a common
  // scale's.
  const auto shared = [&](double u) { return Eigen::VectorXd::Constant(x.rows(), 2 * u * u / 3); };
  if (const double u = dequantising_roundoff(arithmetic, linear, input); u > 0) return shared(u);
  const auto& format = arithmetic.matmul_input;
  if (!format || (format->element != NumberFormat::e4m3 && format->element != NumberFormat::e5m2)) return {};

  // Every output has the errors of the same inputs. `pull` is what each input adds to the factor.
  constexpr Index kRowsAtOnce = 64;
  Matrix weighted = y;
  if (!linear.bias.empty()) weighted.rowwise() += Eigen::RowVectorXd::Map(linear.bias.data(), y.cols());
  const Matrix biased = weighted;
  weighted = biased.cwiseQuotient(variance + rounding_variance(arithmetic.type, biased));
  weighted.array().colwise() /= weighted.cwiseProduct(biased).rowwise().sum().array();
  const reference::Weights weights{linear.weight, arithmetic.weights};
  Matrix pull = Matrix::Zero(x.rows(), x.cols());
  for (Index first = 0; first < y.cols(); first += kRowsAtOnce) {
    const Index count = std::min(kRowsAtOnce, y.cols() - first);
    pull += reference::times(weighted.middleCols(first, count), weights.rows(first, count));
  }
  // What is clipped or lost to zero errs one way. So does rounding, by about u², where smaller values are
  // commoner.
  const Float8 type = float8_of(quantiser_for(*format));
  const Quantisation* stored = linear.weight.quantisation();
  const Eigen::ArrayXXd size = x.cwiseAbs();
  const double own = size.maxCoeff() / type.largest, fixed = stored ? stored->input_scale.value_or(own) : own;
  const Eigen::ArrayXXd one_way =
      (size - type.largest * fixed).max(0) + (size < type.t * std::max(own, fixed)).select(size, 0);
  const Eigen::ArrayXd lean = (pull.array().abs() * one_way).rowwise().sum() + type.u * type.u;
  const Eigen::ArrayXd drawn =
      pull.cwiseAbs2().cwiseProduct(quantised_input_noise(arithmetic, linear, x)).rowwise().sum() / 3;
  return (kSharedErrorMargin * kSharedErrorMargin * drawn + lean.square()).matrix() +
         shared(roundoff(arithmetic.type).u);
}

Matrix replay_quantised_product(const Arithmetic& arithmetic, const Linear& linear, const Matrix& x,
                                DType input, const Matrix& result, Matrix* variance) {
  const NumberFormat format = arithmetic.matmul_input.value();
  const reference::Weights weights{linear.weight, arithmetic.weights};
  const Matrix levelled = quantised(quantiser_for(format), x);
  Matrix y;
  if (variance) {
    const double sum = sum_roundoff(arithmetic, x.cols());
    *variance =
        doubt_of_levels(format, input, x) + sum * sum * x.cwiseAbs2() + 3 * rounding_variance(input, x);
    // Levels and offsets are summed apart, and each sum is as large as if every weight were its group's
    // largest.
    y = weights.apply(levelled, *variance, format.rule == NumberFormat::q8_0 ? 0 : 1);
    *variance = (*variance + (sum * y).cwiseAbs2()) * (1.0 / 3);
  } else {
    y = weights.apply(levelled);
  }
  const Matrix plain = weights.apply(x);
  for (Index t = 0; t < x.rows(); ++t) {
    Eigen::RowVectorXd engine = result.row(t);
    if (!linear.bias.empty()) engine -= Eigen::RowVectorXd::Map(linear.bias.data(), engine.size());
    const auto misfit = [&](const auto& row) {
      return (engine - engine.dot(row) / row.squaredNorm() * row).squaredNorm();
    };
    // One output has no direction.
    const bool skipped = y.cols() > 2 ? misfit(plain.row(t)) < misfit(y.row(t))
                                      : (engine - plain.row(t)).norm() < (engine - y.row(t)).norm();
    if (skipped) y.row(t) = plain.row(t);
  }
  return y;
}

}  // namespace firstdiff
