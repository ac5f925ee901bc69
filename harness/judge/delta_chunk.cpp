// With Γ[t, j] the decay from token j to token t, and γ[t] that from the chunk's start:
//
//   T = (I + β K Kᵀ ⊙ Γ, below the diagonal)⁻¹;   U = T β V;   W = T β γ K;   the updates are Δ = U - W S
//   Y = γ Q S + (Q Kᵀ ⊙ Γ) Δ;   S ← γ[last] S + Kᵀ (Γ[last, :] Δ)
//
// Where each channel of the keys has its own decay, Γ and γ go inside the sums over the channels.
#include "harness/judge/delta_chunk.h"

#include <bit>

#include "reference/linalg/gemm.h"

namespace firstdiff {
namespace {

using reference::Block;
using reference::ChunkError;
using reference::DeltaChunk;
using reference::Index;
using reference::Matrix;
using reference::times;
using reference::times_transposed;

constexpr Index kSubstitutedBlock = 16;
constexpr double kForgotten = 1e-60;  // a smaller decay is taken as zero, since subnormals are slow

// The rows of a triangle go in strips, and each strip ends at the diagonal. That halves the work.
template <class Multiply>
void for_each_strip_of(Index rows, Multiply multiply) {
  for (Index first = 0; first < rows; first += reference::kStripRows) {
    const Index count = std::min<Index>(reference::kStripRows, rows - first);
    multiply(first, count, first + count);
  }
}

// For a factor that is zero above its diagonal.
Matrix lower_times(const Matrix& lower, const Matrix& b) {
  Matrix y(lower.rows(), b.cols());
  for_each_strip_of(y.rows(), [&](Index first, Index count, Index end) {
    reference::gemm().times({&y(first, 0), count, y.cols(), y.cols()},
                            {&lower(first, 0), count, end, lower.cols()},
                            {b.data(), end, b.cols(), b.cols()});
  });
  return y;
}

// a b ⊙ lower
Matrix times_within(const Matrix& lower, const Block& a, const Matrix& b) {
  constexpr Index kPanel = reference::kPanelWidth<double>;
  Matrix y = Matrix::Zero(a.rows(), b.cols());
  for_each_strip_of(y.rows(), [&](Index first, Index count, Index end) {
    const Index width = std::min(y.cols(), (end + kPanel - 1) / kPanel * kPanel);
    reference::gemm().times({&y(first, 0), count, width, y.cols()},
                            {a.row(first).data(), count, a.cols(), a.outerStride()},
                            {b.data(), b.rows(), width, b.cols()});
  });
  y.array() *= lower.array();
  return y;
}

// Keeps the 11 leading bits, as tensor cores do. The error is one-sided, so it is made rather than drawn.
Matrix cut_to_tf32(Matrix x) {
  for (double& value : reference::elements(x))
    value = std::bit_cast<double>(std::bit_cast<uint64_t>(value) >> 42 << 42);
  return x;
}

// (I + lower)⁻¹: small blocks by substitution, and larger ones by joining their halves.
Matrix inverse_of(const Block& lower, bool tf32_joins) {
  const Index size = lower.rows();
  if (size <= kSubstitutedBlock) return reference::inverse_of_unit_lower(lower);
  Matrix inverse = Matrix::Identity(size, size);
  const auto join = [tf32_joins](const Matrix& a, const Matrix& b) {
    return tf32_joins ? times(cut_to_tf32(a), cut_to_tf32(b)) : times(a, b);
  };
  const auto half = static_cast<Index>(std::bit_floor(static_cast<size_t>(size - 1)));
  const Index rest = size - half;
  const Matrix early = inverse_of(lower.topLeftCorner(half, half), tf32_joins);
  const Matrix late = inverse_of(lower.bottomRightCorner(rest, rest), tf32_joins);
  inverse.topLeftCorner(half, half) = early;
  inverse.bottomRightCorner(rest, rest) = late;
  inverse.bottomLeftCorner(rest, half) = -join(join(late, lower.bottomLeftCorner(rest, half)), early);
  return inverse;
}

// Where a token repeats, T[t, j] depends on t - j alone, so that is the order in which a row is rounded.
Matrix stored_by_distance(Matrix x, const AddRounding& round) {
  for (Index t = 0; t < x.rows(); ++t) x.row(t).head(t + 1).reverseInPlace();
  round(x, true);
  for (Index t = 0; t < x.rows(); ++t) {
    x.row(t).head(t + 1).reverseInPlace();
    x.row(t).tail(x.cols() - t - 1).setZero();
  }
  return x;
}

// What does not depend on the state or the values.
struct Solution {
  Matrix keys;     // Kᵀ
  Matrix to_end;   // Γ[last, :], as a column, or with the shape of K
  Matrix overlap;  // β K Kᵀ ⊙ Γ
  Matrix scores;   // Q Kᵀ ⊙ Γ

  explicit Solution(const DeltaChunk& c) : keys(c.k.transpose()) {
    if (c.decay.cols() == 1) {
      decay_by_head(c);
    } else {
      decay_by_channel(c);
    }
    overlap = c.beta.col(0).asDiagonal() * overlap;
  }

  void decay_by_head(const DeltaChunk& c) {
    Matrix between = Matrix::Identity(c.k.rows(), c.k.rows());  // Γ, which is zero above the diagonal
    for (Index t = 1; t < c.k.rows(); ++t)
      between.row(t).head(t) = c.decay(t, 0) * between.row(t - 1).head(t);
    between = (between.array().abs() < kForgotten).select(0, between);
    overlap = times_within(between, c.k, keys);
    scores = times_within(between, c.q, keys);
    to_end = between.bottomRows<1>().transpose();
  }

  void decay_by_channel(const DeltaChunk& c) {
    to_end = Matrix::Ones(c.k.rows(), c.k.cols());
    overlap = scores = Matrix::Zero(c.k.rows(), c.k.rows());
    for (Index t = 0; t < c.k.rows(); ++t) {
      auto earlier = to_end.topRows(t).array();
      earlier.rowwise() *= c.decay.row(t).array();
      earlier = (earlier < kForgotten).select(0, earlier);
      const Matrix keys = c.k.topRows(t + 1).cwiseProduct(to_end.topRows(t + 1));
      overlap.row(t).head(t + 1) = times_transposed(c.k.middleRows(t, 1), keys);
      scores.row(t).head(t + 1) = times_transposed(c.q.middleRows(t, 1), keys);
    }
  }
};

// γ, with the shape of K
Matrix decay_from_start(const DeltaChunk& c) {
  Matrix gamma = c.decay;
  for (Index t = 1; t < gamma.rows(); ++t) gamma.row(t).array() *= gamma.row(t - 1).array();
  if (gamma.cols() == 1) return gamma.col(0).replicate(1, c.k.cols());
  return gamma;
}

Matrix as_stored_inverse(Matrix inverse, const AddRounding& round) {
  inverse = stored_by_distance(std::move(inverse), round);
  inverse.diagonal().setOnes();
  return inverse;
}

}  // namespace

Matrix stored_inverse(const Block& unit_lower, const AddRounding& round, bool tf32_joins) {
  return as_stored_inverse(inverse_of(unit_lower, tf32_joins), round);
}

// Each value is made exactly, and as a kernel has it. Where a product has one factor in common, it is taken
// only of the difference.
ChunkError error_of_solving(const DeltaChunk& c, const AddRounding& round, bool tf32_joins) {
  const auto stored = [&](Matrix x, bool by_token = true) {
    round(x, by_token);
    return x;
  };
  const Solution solution(c);
  const auto beta = c.beta.col(0).asDiagonal();
  const Matrix exact_inverse = inverse_of(solution.overlap, false);
  const Matrix inverse =
      as_stored_inverse(tf32_joins ? inverse_of(solution.overlap, true) : exact_inverse, round);

  Matrix terms = beta * c.v;  // the exact updates are T times these
  Matrix updates = stored(lower_times(inverse, stored(terms)));
  ChunkError error{Matrix::Zero(c.v.rows(), c.v.cols())};
  if (!c.state.isZero(0)) {
    const Matrix gamma = decay_from_start(c), keys = beta * c.k, state = stored(c.state, false);
    updates -= times(stored(lower_times(inverse, stored(gamma.cwiseProduct(stored(keys))))), state);
    terms -= times(gamma.cwiseProduct(keys), c.state);
    error.output = times(gamma.cwiseProduct(c.q), state - c.state);
  }
  const Matrix exact_updates = lower_times(exact_inverse, terms), read = stored(updates);
  error.output += lower_times(stored_by_distance(solution.scores, round), read) -
                  lower_times(solution.scores, exact_updates);

  if (solution.to_end.cols() > 1) {
    const Matrix exact_keys = c.k.cwiseProduct(solution.to_end), keys = stored(exact_keys);
    error.state = times(Matrix(keys.transpose()), stored(std::move(updates))) -
                  times(Matrix(exact_keys.transpose()), exact_updates);
  } else {
    const auto to_end = solution.to_end.col(0).asDiagonal();
    Matrix kept = stored(to_end * updates);
    kept -= to_end * exact_updates;
    error.state = times(solution.keys, kept);
  }
  return error;
}

}  // namespace firstdiff
