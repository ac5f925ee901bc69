#include "reference/ops/recurrence.h"

#include "core/simd.h"

namespace firstdiff::reference {
namespace {

// Two rows at a time, so that v and y are loaded half as often.
template <bool kReads>
FIRSTDIFF_ALSO_AVX512 void update_exactly(double* S, const double* w, std::span<const double> k,
                                          std::span<const double> v, const double* q, double* y) {
  const size_t width = v.size();
  size_t i = 0;
  for (; kReads && i + 2 <= k.size(); i += 2, S += 2 * width) {
    const double w0 = w[i], w1 = w[i + 1], k0 = k[i], k1 = k[i + 1], q0 = q[i], q1 = q[i + 1];
#pragma omp simd
    for (size_t j = 0; j < width; ++j) {
      const double s0 = w0 * S[j] + k0 * v[j], s1 = w1 * S[width + j] + k1 * v[j];
      S[j] = s0;
      S[width + j] = s1;
      y[j] = y[j] + q0 * s0 + q1 * s1;
    }
  }
  for (; i < k.size(); ++i, S += width) {
    const double decay = w[i], key = k[i], query = kReads ? q[i] : 0;
#pragma omp simd
    for (size_t j = 0; j < width; ++j) {
      S[j] = decay * S[j] + key * v[j];
      if constexpr (kReads) y[j] += query * S[j];
    }
  }
}

}  // namespace

Matrix Rounding::update(std::span<double> S, Index, const Block& w, const Block& k, const Block& v,
                        const Block& q) {
  Matrix y = Matrix::Zero(q.rows(), v.cols());
  const auto kernel = q.size() > 0 ? update_exactly<true> : update_exactly<false>;
  kernel(S.data(), w.data(), elements(k), elements(v), q.data(), y.data());
  return y;
}

bool skips_scan(const Pass& pass, const Segment* segment) {
  return !pass.taps().needs(Stage::scan) && !pass.taps().needs(Stage::recurrent_state, segment);
}

// The state is taken as one long row, whose key is 1.
void add_to_state(Pass& pass, std::span<double> S, Index row, double decay, const Matrix& change) {
  const double key = 1;
  pass.rounding().update(S, row, Matrix::Map(&decay, 1, 1), Matrix::Map(&key, 1, 1),
                         Matrix::Map(change.data(), 1, change.size()), Matrix());
}

}  // namespace firstdiff::reference
