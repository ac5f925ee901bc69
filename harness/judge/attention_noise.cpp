// With y = Σ p_s v_s, an error e in the score of position s changes y by p_s e (v_s - y). So
//
//   Var y = Σ p_s² Var(score_s) (v_s - y)²  +  Σ (Var p_s + p_s² · the relative variance of v_s) v_s²
//
// and the two sums, of the softmax and of the weighted values, add a multiple of y².
#include "harness/judge/attention_noise.h"

#include "core/simd.h"
#include "harness/judge/product_noise.h"
#include "reference/linalg/parallel.h"

namespace firstdiff {
namespace {

constexpr Index kPositionsAtOnce = 512;

// Squared amplitudes, each for one unit of what it is named after.
struct Shares {
  double of_terms;   // of a score: Σ q² k²
  double of_score;   // score², before the softcap,
  double of_capped;  // and after
  double of_exp;
  double of_value;  // p² v²
  Roundoff weight;
  double inverse_cap;
};

// Turns Σ q² k² into the factor of (v - y)², and gives `of_squares` the whole factor of v². Returns the sum
// of the first.
FIRSTDIFF_ALSO_AVX512 double weigh_positions(const Shares& shares, std::span<double> terms,
                                             const double* scores, const double* weights,
                                             double* of_squares) {
  const Shares k = shares;
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (size_t s = 0; s < terms.size(); ++s) {
    const double p = weights[s], square = scores[s] * scores[s];
    const double slope = 1 - square * k.inverse_cap * k.inverse_cap;
    const double score =
        slope * slope * (k.of_terms * terms[s] + k.of_score * square) + k.of_capped * square + k.of_exp;
    const double rounding = k.weight.u * p + (p > 0 ? k.weight.t : 0);
    terms[s] = p * p * score;
    of_squares[s] = terms[s] + rounding * rounding + k.of_value * p * p;
    total += terms[s];
  }
  return total;
}

}  // namespace

Matrix attention_variance(const Arithmetics& arithmetics, const reference::Attended& tile) {
  const auto square = [](double x) { return x * x; };
  const Arithmetic& arithmetic = arithmetics.of(Stage::attn);
  const Index tokens = tile.q.rows(), positions = tile.keys.rows();
  const Roundoff stored = roundoff(arithmetic.type);
  const double accumulated = roundoff(arithmetic.accumulate).u;
  const auto& input = arithmetic.matmul_input;
  const double factors = input && input->block == 0 ? 2 * square(roundoff(*input).u) : 0;
  const double of_scores = square(sum_roundoff(arithmetic, tile.q.cols())) + factors,
               of_values = square(sum_roundoff(arithmetic, positions)) + factors;
  const auto of_cache = [&](Stage cache) { return square(roundoff(arithmetics.of(cache).type).u); };
  const Shares shares{.of_terms = square(tile.scale) * (of_scores + of_cache(Stage::k_cache)),
                      .of_score = of_scores + 2 * square(stored.u),
                      .of_capped = tile.softcap > 0 ? 2 * square(stored.u) : 0,
                      .of_exp = square(accumulated),
                      .of_value = of_values + of_cache(Stage::v_cache),
                      .weight = stored,
                      .inverse_cap = tile.softcap > 0 ? 1 / tile.softcap : 0};

  const Matrix queries = tile.q.cwiseAbs2(), y2 = tile.y.cwiseAbs2();
  std::vector<Matrix> parts((positions + kPositionsAtOnce - 1) / kPositionsAtOnce);
  reference::parallel_for(std::ssize(parts), [&](Index i) {
    const Index first = i * kPositionsAtOnce, count = std::min(kPositionsAtOnce, positions - first);
    const auto values = tile.values.middleRows(first, count);
    Matrix of_distances =
        reference::times_transposed(queries, tile.keys.middleRows(first, count).cwiseAbs2());
    Matrix of_squares(tokens, count);
    Eigen::VectorXd totals(tokens);
    for (Index t = 0; t < tokens; ++t) {
      totals[t] =
          weigh_positions(shares, reference::elements(of_distances.row(t)), tile.scores.row(t).data() + first,
                          tile.weights.row(t).data() + first, of_squares.row(t).data());
    }
    parts[i] = reference::times(of_squares, values.cwiseAbs2()) -
               2 * tile.y.cwiseProduct(reference::times(of_distances, values)) + totals.asDiagonal() * y2;
  });
  // The tile's first token sees fewer positions than its last.
  const auto seen = static_cast<double>(std::max<Index>(1, positions - tokens));
  Matrix variance = (of_values + square(kSharedErrorMargin * accumulated) * seen) * y2;
  for (const Matrix& part : parts) variance += part;
  return variance.cwiseMax(0) * (1.0 / 3);
}

}  // namespace firstdiff
