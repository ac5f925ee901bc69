// Qwen3.5's linear attention. Each value head keeps S [dk, dv]:
//
//   S ← exp(g) S;   S ← S + k (β (v - Sᵀk))ᵀ;   y = Sᵀq
#include <cmath>

#include "reference/layers.h"
#include "reference/operations.h"

namespace firstdiff::reference {
namespace {

Matrix scan(Pass& pass, const GatedDeltaNet& m, const Matrix& q, const Matrix& k, const Matrix& v,
            const Matrix& beta, const Matrix& g) {
  const Index dk = m.key_size, dv = m.value_size;
  const HeadMap map = pass.heads(Stage::scan, m.map);
  const bool recall_first =
      pass.departs({Stage::scan, "the correction reads the state before it decays"}, Departure::order);
  const bool decay_last = pass.departs({Stage::scan, "the state decays after the update"}, Departure::order);
  const bool output_first =
      pass.departs({Stage::scan, "the output is read before the update"}, Departure::order);
  const bool no_recall =
      pass.departs({Stage::scan, "the update adds β v without subtracting Sᵀk"}, Departure::term);
  const Matrix decay = pass.decay({Stage::scan, "the decay"}, g);

  // One head's state S takes the tokens of a chunk, one at a time.
  const auto advance = [&](Eigen::Map<Matrix>& S, const DeltaChunk& c) {
    Matrix y(c.v.rows(), dv);
    for (Index t = 0; t < y.rows(); ++t) {
      const auto q_t = c.q.middleRows(t, 1), k_t = c.k.middleRows(t, 1);
      const double w = c.decay(t, 0), before = decay_last ? 1 : w;  // the decay that the update finds

      const double recall = no_recall ? 0 : recall_first ? 1 : before;
      Matrix delta = c.beta(t, 0) * (c.v.row(t) - recall * pass.dot(Stage::scan, k_t, S));
      pass.rounding().accumulated(Stage::scan, elements(delta));
      if (decay_last) delta *= w;
      if (output_first) y.row(t) = before * pass.dot(Stage::scan, q_t, S);
      pass.update(elements(S), Matrix::Constant(1, dk, w), k_t, delta);
      if (!output_first) y.row(t) = pass.dot(Stage::scan, q_t, S);
    }
    return y;
  };

  const Index longest = pass.rounding().chunk_length(Stage::scan);
  Matrix y(v.rows(), v.cols());
  for (const Segment& s : pass.segments()) {
    Matrix state = pass.load(Stage::recurrent_state, s, map.heads, dk * dv);
    for (int n = 0; n < map.heads; ++n) {
      auto S = Matrix::Map(state.row(n).data(), dk, dv);
      for (Index t = s.first; t < s.first + s.rows; t += longest) {
        const Index rows = std::min(longest, s.first + s.rows - t), key = map.source(n) * dk;
        const DeltaChunk chunk{t,
                               q.block(t, key, rows, dk),
                               k.block(t, key, rows, dk),
                               v.block(t, n * dv, rows, dv),
                               beta.block(t, n, rows, 1),
                               decay.block(t, n, rows, 1),
                               S};
        const auto error = s.rows > 1 ? pass.rounding().solved_at_once(Stage::scan, chunk) : std::nullopt;
        y.block(t, n * dv, rows, dv) = advance(S, chunk);
        if (error) {
          y.block(t, n * dv, rows, dv) += error->output;
          S += error->state;
        }
      }
    }
    pass.store(Stage::recurrent_state, s, std::move(state));
  }
  return pass.value(Stage::scan, y);
}

}  // namespace

Matrix mix(Pass& pass, const GatedDeltaNet& m, const Matrix& x) {
  const Matrix qkv = pass.linear(Stage::qkv_proj, m.qkv, x);
  const Matrix z = pass.linear(Stage::z_proj, m.z, x);
  const Matrix b = pass.linear(Stage::b_proj, m.b, x);
  const Matrix a = pass.linear(Stage::a_proj, m.a, x);
  const Matrix conv = pass.activate(Stage::conv, Activation::silu, convolve(pass, m.conv, qkv));

  const Index dk = m.key_size, keys = m.map.sources * dk;
  const Site qk{Stage::scan, "q and k"};
  const Matrix unit = pass.unit_length(qk, dk, GatedDeltaNet::kL2Eps, conv.leftCols(2 * keys));
  const Matrix q = pass.value({Stage::scan, "q"}, unit.leftCols(keys) / std::sqrt(dk));
  const Matrix k = pass.inner({Stage::scan, "k"}, unit.rightCols(keys));
  const Matrix v = pass.inner({Stage::scan, "v"}, conv.rightCols(z.cols()));
  const Matrix beta = pass.activate({Stage::scan, "β"}, Activation::sigmoid, b);
  const Matrix y = scan(pass, m, q, k, v, beta, log_decay_over(pass, time_step(pass, a, m.dt_bias), m.a_log));

  const Matrix gate = pass.activate({Stage::scan_gated, "the gate"}, Activation::silu, z);
  const Site norm{Stage::scan_gated, "the norm"};
  const Matrix gated =
      pass.departs({Stage::scan_gated, "the gate is applied before the norm"}, Departure::order)
          ? pass.value(Stage::scan_gated,
                       pass.norm(norm, m.norm, pass.multiply({Stage::scan_gated, "the gated scan"}, y, gate)))
          : pass.multiply(Stage::scan_gated, pass.norm(norm, m.norm, y), gate);
  return pass.linear(Stage::mixer_out, m.out, gated);
}

}  // namespace firstdiff::reference
