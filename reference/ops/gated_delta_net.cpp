// The linear attention of Qwen3.5 and Kimi. Each value head keeps S [dk, dv], and g is one number, or in Kimi
// one for each row of S:
//
//   S ← exp(g) S;   S ← S + k (β (v - Sᵀk))ᵀ;   y = Sᵀq
#include <fmt/format.h>

#include <cmath>

#include "reference/given.h"
#include "reference/ops/ops.h"
#include "reference/ops/recurrence.h"
#include "reference/ops/steps.h"

namespace firstdiff::reference {
namespace {

// One token of one head. Each of q, k, v and w is one row, and w is exp(g).
struct DeltaToken {
  Index row;  // among those of the pass
  Block q, k, v, w;
  double beta;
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
  Matrix delta = t.beta * (t.v - pass.dot(Stage::scan, t.k.cwiseProduct(t.w), S));
  pass.rounding().accumulated(Stage::scan, elements(delta));
  return pass.rounding().update(elements(S), t.row, t.w, t.k, delta, t.q);
}

Matrix wrong_delta_step(Pass& pass, Eigen::Map<Matrix>& S, const DeltaToken& t, const DeltaMistakes& wrong) {
  const Matrix none = Matrix::Ones(1, S.rows());
  const Matrix before = wrong.decay_last ? none : Matrix(t.w);  // the decay that the update finds
  const Matrix recall = (wrong.no_recall ? 0 : 1) * (wrong.recall_first ? none : before);
  Matrix delta = t.beta * (t.v - pass.dot(Stage::scan, t.k.cwiseProduct(recall), S));
  pass.rounding().accumulated(Stage::scan, elements(delta));
  const Matrix early = wrong.output_first ? pass.dot(Stage::scan, t.q.cwiseProduct(before), S) : Matrix();
  const Matrix late = pass.rounding().update(
      elements(S), t.row, t.w, t.k.cwiseProduct(wrong.decay_last ? Matrix(t.w) : none), delta, t.q);
  return wrong.output_first ? early : late;
}

Matrix scan(Pass& pass, const GatedDeltaNet& m, const Matrix& q, const Matrix& k, const Matrix& v,
            const Matrix& beta, const Matrix& g) {
  const Index dk = m.key_size, dv = m.value_size;
  const HeadMap map = pass.heads(Stage::scan, m.map);
  const DeltaMistakes wrong(pass);
  const Matrix decay = pass.decay({Stage::scan, "the decay"}, g);
  const Index rates = decay.cols() / map.heads;  // of each head
  const bool by_column =
      m.decays_by_channel() && rates == dv &&
      pass.departs({Stage::scan, "the decays run along the values, not the keys"}, Departure::layout);

  // One head's state S takes the tokens of a chunk, one at a time.
  const auto advance = [&](Eigen::Map<Matrix>& S, const DeltaChunk& c) {
    Matrix y(c.v.rows(), dv);
    for (Index t = 0; t < y.rows(); ++t) {
      Matrix w = rates == 1 ? Matrix(Matrix::Constant(1, dk, c.decay(t, 0))) : Matrix(c.decay.row(t));
      if (by_column) {
        S.array().rowwise() *= w.row(0).array();
        w.setOnes();
      }
      const DeltaToken token{c.first + t, c.q.middleRows(t, 1), c.k.middleRows(t, 1), c.v.middleRows(t, 1),
                             w,           c.beta(t, 0)};
      y.row(t) = wrong.any() ? wrong_delta_step(pass, S, token, wrong) : delta_step(pass, S, token);
    }
    return y;
  };

  const Index longest = pass.rounding().chunk_length(Stage::scan);
  Matrix y = Matrix::Zero(v.rows(), v.cols());
  for (const Segment& s : pass.segments()) {
    if (skips_scan(pass, &s)) continue;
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
                               decay.block(t, n * rates, rows, rates),
                               S};
        const auto error = s.step_end() - s.step_start() > 1
                               ? pass.rounding().solved_at_once(Stage::scan, chunk)
                               : std::nullopt;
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

// A kernel for Qwen3.5's delta net would take one decay for each head.
Matrix log_decay_of(Pass& pass, const GatedDeltaNet& m, const Matrix& a) {
  Matrix g = log_decay_over(pass, time_step(pass, a, m.dt_bias), m.a_log);
  if (!m.decays_by_channel()) return g;
  if (pass.departs({Stage::scan, "each head decays as its first channel does"}, Departure::mapping))
    g = per_channel(Slice{0, 1, m.key_size, m.map.heads}.apply(g), m.key_size);
  return g;
}

Matrix convolve_and_activate(Pass& pass, const GatedDeltaNet& m, const Matrix& qkv) {
  if (!pass.taps().needs(Stage::conv) && !pass.taps().needs(Stage::conv_state))
    return given(pass, Stage::conv);
  return pass.activate(Stage::conv, Activation::silu, convolve(pass, m.conv, qkv));
}

Matrix prepare_and_scan(Pass& pass, const GatedDeltaNet& m, const Matrix& conv, const Matrix& b,
                        const Matrix& a) {
  if (skips_scan(pass)) return given(pass, Stage::scan);
  const Index dk = m.key_size, keys = m.map.sources * dk;
  const Site qk{Stage::scan, "the pair of q and k"};
  const Matrix unit = pass.unit_length(qk, dk, GatedDeltaNet::kL2Eps, conv.leftCols(2 * keys));
  const Matrix q =
      pass.value({Stage::scan, "q"}, unit.leftCols(keys) / pass.constant({Stage::scan, "q"}, std::sqrt(dk)));
  const Matrix k = pass.inner({Stage::scan, "k"}, unit.rightCols(keys));
  const Matrix v = pass.inner({Stage::scan, "v"}, conv.rightCols(m.map.heads * m.value_size));
  Matrix beta = pass.activate({Stage::scan, "β"}, Activation::sigmoid, b);
  if (m.beta_scale != 1) beta *= m.beta_scale;
  return scan(pass, m, q, k, v, beta, log_decay_of(pass, m, a));
}

Matrix gate_and_normalise(Pass& pass, const GatedDeltaNet& m, const Matrix& y, const Matrix& z) {
  if (!pass.taps().needs(Stage::scan_gated)) return given(pass, Stage::scan_gated);
  const Matrix gate = pass.activate({Stage::scan_gated, "the gate"}, m.gate, z);
  const Site norm{Stage::scan_gated, "the norm"};
  return pass.departs({Stage::scan_gated, "the gate is applied before the norm"}, Departure::order)
             ? pass.value(
                   Stage::scan_gated,
                   pass.norm(norm, m.norm, pass.multiply({Stage::scan_gated, "the gated scan"}, y, gate)))
             : pass.multiply(Stage::scan_gated, pass.norm(norm, m.norm, y), gate);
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
  const auto project = [&](Stage stage, Stage from, std::string_view name, const Linear& linear) {
    t.channels(stage, {from}, linear.outputs());
    t.is(text::product(name, linear));
  };
  if (m.z_down) project(z_down, x, "z_down", *m.z_down);
  if (m.a_down) project(a_down, x, "a_down", *m.a_down);
  project(qkv_proj, x, "qkv", m.qkv);
  t.heads(z_proj, {m.z_down ? z_down : x}, m.map.heads, m.value_size);
  t.is(text::product("z", m.z));
  project(b_proj, x, "b", m.b);
  project(a_proj, m.a_down ? a_down : x, "a", m.a);
  describe_convolution(t, qkv_proj, m.conv, m.qkv.outputs());
  describe_scan(
      t, {conv, b_proj, a_proj}, z_proj, m.map.heads, m.key_size, m.value_size,
      {fmt::format("Sᵀq / √{}", m.key_size),
       fmt::format(
           "S ← exp(g) S, then S ← S + k (β (v − Sᵀk))ᵀ, where $0 is split into q, k and v, q and k have "
           "unit length, head n takes those of head {}, β = {}, and g = −exp(A_log) · softplus($2 + "
           "dt_bias)",
           text::head_of(m.map), text::times(m.beta_scale, "σ($1)")),
       text::activated(m.gate, "$1") + " ⊙ " + text::norm(m.norm, m.z.outputs())});
  t.project(out, "out", m.out);
  return "gated delta net";
}

Matrix forward(Pass& pass, const GatedDeltaNet& m, const Matrix& x, Stage out) {
  const Matrix z_input = m.z_down ? pass.linear(Stage::z_down, *m.z_down, x) : x;
  const Matrix a_input = m.a_down ? pass.linear(Stage::a_down, *m.a_down, x) : x;
  const Matrix qkv = pass.linear(Stage::qkv_proj, m.qkv, x);
  const Matrix z = pass.linear(Stage::z_proj, m.z, z_input);
  const Matrix b = pass.linear(Stage::b_proj, m.b, x);
  const Matrix a = pass.linear(Stage::a_proj, m.a, a_input);
  const Matrix y = prepare_and_scan(pass, m, convolve_and_activate(pass, m, qkv), b, a);
  return pass.linear(out, m.out, gate_and_normalise(pass, m, y, z));
}

}  // namespace firstdiff::reference
