// Qwen3.5's linear attention. Each value head keeps S [dk, dv]:
//
//   S ← exp(g) S;   S ← S + k (β (v - Sᵀk))ᵀ;   y = Sᵀq
#include <cmath>

#include "reference/ops/ops.h"
#include "reference/ops/steps.h"

namespace firstdiff::reference {
namespace {

// One token of one head. Each of q, k and v is one row, and w is exp(g).
struct DeltaToken {
  Block q, k, v;
  double beta, w;
};

// The ways in which a kernel may get the step wrong. Only a hypothesis of the diagnosis takes one.
struct DeltaMistakes {
  explicit DeltaMistakes(Pass& pass)
      : recall_first(
            pass.departs({Stage::scan, "the correction reads the state before it decays"}, Departure::order)),
        decay_last(pass.departs({Stage::scan, "the state decays after the update"}, Departure::order)),
        output_first(pass.departs({Stage::scan, "the output is read before the update"}, Departure::order)),
        no_recall(
            pass.departs({Stage::scan, "the update adds β v without subtracting Sᵀk"}, Departure::term)) {}

  bool any() const { return recall_first || decay_last || output_first || no_recall; }

  bool recall_first, decay_last, output_first, no_recall;
};

Matrix delta_step(Pass& pass, Eigen::Map<Matrix>& S, const DeltaToken& t) {
  Matrix delta = t.beta * (t.v - t.w * pass.dot(Stage::scan, t.k, S));
  pass.rounding().accumulated(Stage::scan, elements(delta));
  pass.update(elements(S), Matrix::Constant(1, S.rows(), t.w), t.k, delta);
  return pass.dot(Stage::scan, t.q, S);
}

Matrix wrong_delta_step(Pass& pass, Eigen::Map<Matrix>& S, const DeltaToken& t, const DeltaMistakes& wrong) {
  const double before = wrong.decay_last ? 1 : t.w;  // the decay that the update finds
  const double recall = wrong.no_recall ? 0 : wrong.recall_first ? 1 : before;
  Matrix delta = t.beta * (t.v - recall * pass.dot(Stage::scan, t.k, S));
  pass.rounding().accumulated(Stage::scan, elements(delta));
  if (wrong.decay_last) delta *= t.w;
  const Matrix early = wrong.output_first ? Matrix(before * pass.dot(Stage::scan, t.q, S)) : Matrix();
  pass.update(elements(S), Matrix::Constant(1, S.rows(), t.w), t.k, delta);
  return wrong.output_first ? early : pass.dot(Stage::scan, t.q, S);
}

Matrix scan(Pass& pass, const GatedDeltaNet& m, const Matrix& q, const Matrix& k, const Matrix& v,
            const Matrix& beta, const Matrix& g) {
  const Index dk = m.key_size, dv = m.value_size;
  const HeadMap map = pass.heads(Stage::scan, m.map);
  const DeltaMistakes wrong(pass);
  const Matrix decay = pass.decay({Stage::scan, "the decay"}, g);

  // One head's state S takes the tokens of a chunk, one at a time.
  const auto advance = [&](Eigen::Map<Matrix>& S, const DeltaChunk& c) {
    Matrix y(c.v.rows(), dv);
    for (Index t = 0; t < y.rows(); ++t) {
      const DeltaToken token{c.q.middleRows(t, 1), c.k.middleRows(t, 1), c.v.middleRows(t, 1), c.beta(t, 0),
                             c.decay(t, 0)};
      y.row(t) = wrong.any() ? wrong_delta_step(pass, S, token, wrong) : delta_step(pass, S, token);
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

const OwnFormula kL2NormFloor(
    {{"l2-norm-floor",
      "the delta net divides q and k by max(‖x‖, ε), with the model's ε, not by √(Σx² + 1e-6)"},
     [](const Model& model, Site, Edits::Subject subject) {
       auto* norm = as<Normalisation>(subject);
       if (!norm || norm->mean || norm->rule != Normalisation::EpsRule::under_root) return;
       norm->rule = Normalisation::EpsRule::floor;
       norm->eps = model.final_norm.eps;
     }});

}  // namespace

std::string_view describe(Tensors& t, const GatedDeltaNet& m, Stage x, Stage out) {
  using enum Stage;
  t.channels(qkv_proj, {x}, m.qkv.outputs());
  t.heads(z_proj, {x}, m.map.heads, m.value_size);
  t.channels(b_proj, {x}, m.map.heads);
  t.channels(a_proj, {x}, m.map.heads);
  describe_convolution(t, qkv_proj, m.conv, m.qkv.outputs());
  describe_scan(t, {conv, b_proj, a_proj}, z_proj, m.map.heads, m.key_size, m.value_size);
  t.next(out, t.hidden);
  return "gated delta net";
}

Matrix forward(Pass& pass, const GatedDeltaNet& m, const Matrix& x, Stage out) {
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
  return pass.linear(out, m.out, gated);
}

}  // namespace firstdiff::reference
