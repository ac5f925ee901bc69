// The first Mamba. Δ, B and C are selected from the convolution's result u. Channel i keeps N numbers S_i:
//
//   S_i ← exp(-exp(A_log_i) Δ_i) ⊙ S_i + Δ_i u_i B;   y_i = S_i · C + D_i u_i
#include <fmt/format.h>

#include "reference/ops/ops.h"
#include "reference/ops/recurrence.h"
#include "reference/ops/steps.h"

namespace firstdiff::reference {
namespace {

Matrix normalise_parts(Pass& pass, const Mamba1& m, const Matrix& selected) {
  constexpr std::array kParts{"the norm of dt", "the norm of B", "the norm of C"};
  if (pass.departs({Stage::x_norm, "dt, B and C are not normalised"}, Departure::term))
    return pass.value(Stage::x_norm, selected);
  Matrix y(selected.rows(), selected.cols());
  Index first = 0;
  for (size_t i = 0; i < m.norms.size(); ++i) {
    const Index width = m.norms[i].group_size();
    y.middleCols(first, width) =
        pass.norm({Stage::x_norm, kParts.at(i)}, m.norms[i], selected.middleCols(first, width));
    first += width;
  }
  return pass.value(Stage::x_norm, y);
}

// `decay` has all of the first channel's factors, then the second's, and so on.
Matrix scan(Pass& pass, const Matrix& step, const Matrix& u, const Matrix& b, const Matrix& c,
            const Matrix& decay) {
  const Index channels = u.cols(), size = b.cols();
  const bool decay_last = pass.departs({Stage::scan, "the state decays after the update"}, Departure::order);
  const bool output_first =
      pass.departs({Stage::scan, "the output is read before the update"}, Departure::order);

  // An engine may round the state to an activation before it multiplies it by C.
  const auto read = [&](Matrix state, Index t) {
    pass.rounding().stored(Stage::scan, elements(state));
    return pass.dot_transposed(Stage::scan, c.middleRows(t, 1), state);
  };
  Matrix y = Matrix::Zero(u.rows(), channels);
  for (const Segment& s : pass.segments()) {
    if (skips_scan(pass, &s)) continue;
    Matrix S = pass.load(Stage::recurrent_state, s, channels, size);
    for (Index t = s.first; t < s.first + s.rows; ++t) {
      const auto w = Matrix::Map(decay.row(t).data(), channels, size).array();
      if (output_first) y.row(t) = read(S, t);
      S.array() *= w;
      Matrix update = step.row(t).transpose() * b.row(t);
      pass.rounding().stored(Stage::scan, elements(update));
      update.array().colwise() *= u.row(t).transpose().array();
      pass.rounding().stored(Stage::scan, elements(update));
      if (decay_last) update.array() *= w;
      add_to_state(pass, elements(S), t, 1, update);
      if (!output_first) y.row(t) = read(S, t);
    }
    pass.store(Stage::recurrent_state, s, std::move(S));
  }
  return pass.value({Stage::scan, "S C"}, y);
}

}  // namespace

std::string_view describe(Tensors& t, const Mamba1& m, Stage x, Stage out) {
  using enum Stage;
  const int channels = m.z.outputs();
  t.channels(z_proj, {x}, channels);
  t.is(text::product("z", m.z));
  t.channels(conv_in, {x}, channels);
  t.is(text::product("in", m.conv_in));
  describe_convolution(t, conv_in, m.conv, channels);
  t.channels(x_proj, {conv}, m.select.outputs());
  t.is(text::product("x", m.select));
  t.next(x_norm, m.select.outputs());
  t.is("$0, with a norm for each of its parts: dt's input, B and C");
  t.next(dt_proj, channels);
  t.is(text::product("dt", m.dt, fmt::format("$0[:{}]", m.dt.inputs())));
  const std::string update =
      "S ← exp(−exp(A_log) Δ) ⊙ S + Δ · $0 · B, where B and C are the last parts of $1, and Δ = softplus($2 "
      "+ dt_bias)";
  const Tensors::From from{conv, x_norm, dt_proj};
  t.channels(Stage::scan, from, channels).inputs.push_back({t.layer, recurrent_state});
  t.is("S · C + D ⊙ $0, with S as $3 after the token: " + update);
  t.add(recurrent_state, from,
        {{}, StageKind::accumulated, {m.state_size, 1}, {"head", "key", "value"}, channels});
  t.is("S after every token: " + update);
  t.channels(scan_gated, {Stage::scan, z_proj}, channels);
  t.is("$0 ⊙ SiLU($1)");
  t.project(out, "out", m.out);
  return "Mamba";
}

Matrix forward(Pass& pass, const Mamba1& m, const Matrix& x, Stage out) {
  const Index size = m.state_size;
  const Matrix z = pass.linear(Stage::z_proj, m.z, x);
  const Matrix conv_in = pass.linear(Stage::conv_in, m.conv_in, x);
  const Matrix u = pass.activate(Stage::conv, Activation::silu, convolve(pass, m.conv, conv_in));
  const Matrix projected = pass.linear(Stage::x_proj, m.select, u);
  Matrix selected = normalise_parts(pass, m, projected);

  const Matrix dt = pass.linear(Stage::dt_proj, m.dt, selected.leftCols(m.dt.inputs()));
  if (pass.departs({Stage::scan, "B and C are taken before their norms"}, Departure::term))
    selected = projected;
  Matrix b = pass.inner({Stage::scan, "B"}, selected.middleCols(m.dt.inputs(), size));
  Matrix c = pass.inner({Stage::scan, "C"}, selected.rightCols(size));
  if (pass.departs({Stage::scan, "B and C have changed places"}, Departure::layout)) b.swap(c);

  const Matrix step = time_step(pass, dt, m.dt_bias);
  Matrix g = log_decay_over(pass, per_channel(step, size), m.a_log);
  if (pass.departs({Stage::scan, "each channel decays at its first rate alone"}, Departure::mapping))
    g = per_channel(Slice{0, 1, size, u.cols()}.apply(g), size);
  const bool stepless = pass.departs({Stage::scan, "the input is not multiplied by Δ"}, Departure::term);
  const Matrix read = scan(pass, stepless ? Matrix::Ones(u.rows(), u.cols()) : step, u, b, c,
                           pass.decay({Stage::scan, "the decay"}, std::move(g)));
  const Matrix skip = pass.multiply({Stage::scan, "D u"}, u, pass.per_token({Stage::scan, "D"}, m.skip));
  const Matrix y = pass.add(Stage::scan, read, skip, {"S C", "the skip term D u"});

  const Matrix gate = pass.activate({Stage::scan_gated, "the gate"}, Activation::silu, z);
  return pass.linear(out, m.out, pass.multiply(Stage::scan_gated, y, gate));
}

}  // namespace firstdiff::reference
