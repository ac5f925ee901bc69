// Mamba-2. Each head keeps S [N, P], and shares B and C with its group:
//
//   S ← exp(-exp(A_log) Δ) S + B (Δ u)ᵀ;   y = SᵀC + D u
#include <fmt/format.h>

#include <cmath>

#include "reference/ops/ops.h"
#include "reference/ops/recurrence.h"
#include "reference/ops/steps.h"

namespace firstdiff::reference {
namespace {

Matrix scan(Pass& pass, const Mamba2& m, const Matrix& u, const Matrix& input, const Matrix& b,
            const Matrix& c, const Matrix& g) {
  const Index size = m.state_size, p = m.head_size;
  const HeadMap map = pass.heads(Stage::scan, m.map);
  const bool decay_last = pass.departs({Stage::scan, "the state decays after the update"}, Departure::order);
  const bool output_first =
      pass.departs({Stage::scan, "the output is read before the update"}, Departure::order);
  const Matrix decay = pass.decay({Stage::scan, "the decay"}, g);

  Matrix y = Matrix::Zero(input.rows(), input.cols()), update(size, p), underflow(1, size);
  for (const Segment& s : pass.segments()) {
    if (skips_scan(pass, &s)) continue;
    Matrix state = pass.load(Stage::recurrent_state, s, map.heads, size * p);
    for (int n = 0; n < map.heads; ++n) {
      auto S = Matrix::Map(state.row(n).data(), size, p);
      for (Index t = s.first; t < s.first + s.rows; ++t) {
        const auto b_t = b.block(t, map.source(n) * size, 1, size),
                   c_t = c.block(t, map.source(n) * size, 1, size);
        auto y_t = y.block(t, n * p, 1, p);

        if (output_first) y_t = pass.dot(Stage::scan, c_t, S);
        // An engine may store the update as an activation, and may form it as (Δ B) uᵀ, where u magnifies
        // the underflow of Δ B.
        underflow.setZero();
        pass.rounding().stored(Stage::scan, elements(underflow));
        update.setZero();
        add_outer(elements(update), elements(b_t), elements(input.block(t, n * p, 1, p)));
        if (!underflow.isZero(0))
          add_outer(elements(update), elements(underflow), elements(u.block(t, n * p, 1, p)));
        pass.rounding().stored(Stage::scan, elements(update));
        if (decay_last) update *= decay(t, n);
        add_to_state(pass, elements(S), t, decay(t, n), update);
        if (!output_first) y_t = pass.dot(Stage::scan, c_t, S);
      }
    }
    pass.store(Stage::recurrent_state, s, std::move(state));
  }
  return pass.value({Stage::scan, "SᵀC"}, y);
}

Matrix gated_norm(Pass& pass, const Mamba2& m, const Matrix& y, const Matrix& z) {
  const Stage stage = Stage::scan_gated;
  const Matrix gate = pass.activate({stage, "the gate"}, Activation::silu, z);
  if (m.gating == Mamba2::gate_alone) return pass.multiply(stage, y, gate);
  const bool norm_first = m.gating == Mamba2::norm_then_gate;
  const Site other_way{
      stage, norm_first ? "the gate is applied before the norm" : "the norm is applied before the gate"};
  return norm_first != pass.departs(other_way, Departure::order)
             ? pass.multiply(stage, pass.norm({stage, "the norm"}, m.norm, y), gate)
             : pass.norm(stage, m.norm, pass.multiply({stage, "the gated scan"}, y, gate));
}

ScanEquations equations_of(const Mamba2& m) {
  const bool is_limited = m.least_step > 0 || std::isfinite(m.greatest_step);
  return {
      "SᵀC + D u",
      fmt::format("S ← exp(−exp(A_log) Δ) S + B (Δ u)ᵀ, where $0 is split into u, B and C, head n takes the "
                  "B and C of group {}, and Δ = softplus($1 + dt_bias){}",
                  text::head_of(m.map),
                  is_limited ? fmt::format(", kept within [{:g}, {:g}]", m.least_step, m.greatest_step) : ""),
      m.gating == Mamba2::gate_alone ? "$0 ⊙ SiLU($1)"
      : m.gating == Mamba2::norm_then_gate
          ? "SiLU($1) ⊙ " + text::norm(m.norm, m.z.outputs())
          : text::norm(m.norm, m.z.outputs(), "y") + ", where y = $0 ⊙ SiLU($1)"};
}

template <bool kWhole>
void group_the_norm(const Model& model, Site site, Edits::Subject subject) {
  auto* norm = as<Normalisation>(subject);
  if (!norm || (site.stage != Stage::scan_gated && !name_of(site.stage).ends_with("mamba.norm"))) return;
  if (const auto* m = first_of<Mamba2>(model)) norm->group = m->z.outputs() / (kWhole ? 1 : m->map.sources);
  if (kWhole && model.layers.empty()) norm->group = norm->width;  // in a traced model
}

const OwnFormula kNormWhole({{"mamba-norm-whole",
                              "Mamba-2's gated norm takes all channels together, as transformers 5.17 does",
                              "mamba-norm-per-group"},
                             group_the_norm<true>,
                             [](const Model& model) {  // for a Hugging Face folder
                               const auto* m = first_of<Mamba2>(model);
                               std::error_code ignored;
                               return m && m->map.sources > 1 &&
                                      std::filesystem::exists(model.path / "config.json", ignored);
                             }});
const OwnFormula kNormPerGroup({{"mamba-norm-per-group",
                                 "Mamba-2's gated norm takes each group's channels alone, as llama.cpp and "
                                 "newer transformers do; the default",
                                 "mamba-norm-whole"},
                                group_the_norm<false>});

}  // namespace

std::string_view describe(Tensors& t, const Mamba2& m, Stage x, Stage out) {
  using enum Stage;
  t.heads(z_proj, {x}, m.map.heads, m.head_size);
  t.is(text::product("z", m.z));
  t.channels(conv_in, {x}, m.conv_in.outputs());
  t.is(text::product("in", m.conv_in));
  t.channels(dt_proj, {x}, m.map.heads);
  t.is(text::product("dt", m.dt));
  describe_convolution(t, conv_in, m.conv, m.conv_in.outputs());
  describe_scan(t, {conv, dt_proj}, z_proj, m.map.heads, m.state_size, m.head_size, equations_of(m));
  t.project(out, "out", m.out);
  return "Mamba-2";
}

Matrix forward(Pass& pass, const Mamba2& m, const Matrix& x, Stage out) {
  const Matrix z = pass.linear(Stage::z_proj, m.z, x);
  const Matrix conv_in = pass.linear(Stage::conv_in, m.conv_in, x);
  const Matrix dt = pass.linear(Stage::dt_proj, m.dt, x);
  const Matrix conv = pass.activate(Stage::conv, Activation::silu, convolve(pass, m.conv, conv_in));

  const Index inner = z.cols(), groups = Index{m.map.sources} * m.state_size;
  const Matrix u = pass.inner({Stage::scan, "u"}, conv.leftCols(inner));
  Matrix b = pass.inner({Stage::scan, "B"}, conv.middleCols(inner, groups));
  Matrix c = pass.inner({Stage::scan, "C"}, conv.rightCols(groups));
  if (pass.departs({Stage::scan, "B and C have changed places"}, Departure::layout)) b.swap(c);

  Matrix step = time_step(pass, dt, m.dt_bias);
  if (pass.departs({Stage::scan, "dt goes through its bias and softplus twice"}, Departure::function))
    step = time_step(pass, step, m.dt_bias);
  if (m.least_step > 0 && !pass.departs({Stage::scan, "the time step lacks its floor"}, Departure::function))
    step = step.cwiseMax(m.least_step);
  if (std::isfinite(m.greatest_step) &&
      !pass.departs({Stage::scan, "the time step lacks its ceiling"}, Departure::function))
    step = step.cwiseMin(m.greatest_step);
  // An engine may hold the limits as activations.
  if (m.least_step > 0 || std::isfinite(m.greatest_step))
    step = pass.value({Stage::scan, "the limited step"}, step);
  const Matrix input = pass.departs({Stage::scan, "the input is not multiplied by Δ"}, Departure::term)
                           ? u
                           : pass.multiply({Stage::scan, "Δ u"}, u, per_channel(step, m.head_size));
  const Matrix read = scan(pass, m, u, input, b, c, log_decay_over(pass, step, m.a_log));
  const Matrix skip = per_channel(pass.per_token({Stage::scan, "D"}, m.skip), m.head_size);
  const Matrix y =
      pass.add(Stage::scan, read, pass.multiply({Stage::scan, "D u"}, u, skip), {"SᵀC", "the skip term D u"});

  return pass.linear(out, m.out, gated_norm(pass, m, y, z));
}

}  // namespace firstdiff::reference
