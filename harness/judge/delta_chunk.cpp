// With Γ[t, j] the decay from token j to token t, and γ[t] that from the chunk's start:
//
//   T = (I + β K Kᵀ ⊙ Γ, below the diagonal)⁻¹;   U = T β V;   W = T β γ K;   the updates are Δ = U - W S
//   Y = γ Q S + (Q Kᵀ ⊙ Γ) Δ;   S ← γ[last] S + Kᵀ (Γ[last, :] Δ)
#include "harness/judge/delta_chunk.h"

namespace firstdiff {
namespace {

using reference::ChunkError;
using reference::DeltaChunk;
using reference::Index;
using reference::Matrix;
using reference::times;
using reference::times_transposed;

constexpr Index kInvertedBlock = 16;
constexpr double kForgotten = 1e-60;  // a smaller decay is taken as zero, since subnormals are slow

// What does not depend on the state or the values.
struct Solution {
  Matrix between;              // Γ, which is zero above the diagonal
  Eigen::VectorXd from_start;  // γ
  Matrix inverse;              // T
  Matrix scores;               // Q Kᵀ ⊙ Γ

  explicit Solution(const DeltaChunk& c)
      : between(Matrix::Identity(c.k.rows(), c.k.rows())), from_start(c.decay), inverse(between) {
    for (Index t = 1; t < c.k.rows(); ++t) {
      between.row(t).head(t) = c.decay(t, 0) * between.row(t - 1).head(t);
      from_start[t] *= from_start[t - 1];
    }
    between = (between.array().abs() < kForgotten).select(0, between);
    const Matrix overlap = times_transposed(c.k, c.k).cwiseProduct(between);
    for (Index t = 1; t < c.k.rows(); ++t) {
      for (Index j = 0; j < t; ++j)
        inverse.row(t).head(j + 1) -= c.beta(t, 0) * overlap(t, j) * inverse.row(j).head(j + 1);
    }
    scores = times_transposed(c.q, c.k).cwiseProduct(between);
  }
};

// The outputs, and what the tokens add to the state.
ChunkError evaluate_chunk(const DeltaChunk& c, const Solution& solution, const AddRounding& round) {
  const auto stored = [&](Matrix x, bool by_token = true) {
    round(x, by_token);
    return x;
  };
  // Where a token repeats, T[t, j] depends on t - j alone, so that is the order in which a row is rounded.
  const auto stored_by_distance = [&](Matrix x) {
    for (Index t = 0; t < x.rows(); ++t) x.row(t).head(t + 1).reverseInPlace();
    round(x, true);
    for (Index t = 0; t < x.rows(); ++t) {
      x.row(t).head(t + 1).reverseInPlace();
      x.row(t).tail(x.cols() - t - 1).setZero();
    }
    return x;
  };
  Matrix inverse = stored_by_distance(solution.inverse);
  inverse.diagonal().setOnes();

  const auto beta = c.beta.col(0).asDiagonal();
  const auto gamma = solution.from_start.asDiagonal();
  Matrix updates = stored(times(inverse, stored(beta * c.v)));
  Matrix output = Matrix::Zero(c.v.rows(), c.v.cols());
  if (!c.state.isZero(0)) {
    const Matrix state = stored(c.state, false);
    updates -= times(stored(times(inverse, stored(gamma * stored(beta * c.k)))), state);
    output = gamma * times(c.q, state);
  }
  output += times(stored_by_distance(solution.scores), stored(updates));
  const Matrix kept = stored(solution.between.bottomRows<1>().asDiagonal() * updates);
  return {std::move(output), times(Matrix(c.k.transpose()), kept)};
}

}  // namespace

ChunkError error_of_solving(const DeltaChunk& chunk, const AddRounding& round, double join_error) {
  Solution solution(chunk);
  const ChunkError exact = evaluate_chunk(chunk, solution, [](Matrix&, bool) {});
  for (Index t = kInvertedBlock; t < chunk.k.rows(); ++t) {
    for (Index block = 0; block < t / kInvertedBlock; ++block) {
      const Index away = t / kInvertedBlock - block;
      solution.inverse.row(t).segment(block * kInvertedBlock, kInvertedBlock) *=
          1 + join_error * static_cast<double>(away);
    }
  }
  const ChunkError rounded = evaluate_chunk(chunk, solution, round);
  return {rounded.output - exact.output, rounded.state - exact.state};
}

}  // namespace firstdiff
