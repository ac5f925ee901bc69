// RWKV6Qwen2's time mix. Each head keeps S [d, d]:
//
//   S ← diag(w) S + (k ⊙ (1 - w)) vᵀ;   y = Sᵀr / √d
#include <fmt/format.h>

#include <array>
#include <cmath>

#include "reference/ops/ops.h"
#include "reference/ops/recurrence.h"
#include "reference/ops/steps.h"

namespace firstdiff::reference {
namespace {

// x_s = x + δ ⊙ (base_s + up_s tanh(down_s (x + δ ⊙ mix_x))),  δ = x_{t-1} - x_t
std::array<Matrix, Rwkv6::kInputs> token_shift(Pass& pass, const Rwkv6& m, const Matrix& x) {
  constexpr std::array kFeeds{Stage::r_proj, Stage::k_proj, Stage::v_proj, Stage::log_decay,
                              Stage::gate_proj};
  const Stage first = kFeeds[0];
  const Matrix delta = difference_from_previous(pass, first, Stage::shift_state, x);
  const Matrix first_shift =
      pass.multiply({first, "the first shift"}, delta, pass.per_token({first, "time_maa_x"}, m.mix_x));
  const Matrix blend = pass.add({first, "the first blend"}, x, first_shift);

  std::array<Matrix, Rwkv6::kInputs> inputs;
  for (int s = 0; s < Rwkv6::kInputs; ++s) {
    const Stage stage = kFeeds[s];
    Matrix mix = pass.linear({stage, "the mix's down projection"}, m.mix[s].down, blend);
    mix = pass.activate({stage, "the mix's low rank"}, Activation::tanh, mix);
    mix = pass.linear({stage, "the mix's up projection"}, m.mix[s].up, mix);
    mix = pass.add({stage, "the mix"}, pass.per_token({stage, "time_maa"}, m.mix[s].base), mix);
    inputs[s] = shift(pass, stage, x, delta, mix);
  }
  return inputs;
}

// ln w = -exp(time_decay + up tanh(down x))
Matrix log_decay_of(Pass& pass, const Rwkv6& m, const Matrix& x) {
  Matrix low = pass.linear({Stage::log_decay, "the down projection"}, m.decay_down, x);
  low = pass.activate({Stage::log_decay, "the low rank"}, Activation::tanh, low);
  const Matrix exponent = pass.linear({Stage::log_decay, "the exponent"}, m.decay_up, low);
  return pass.value(Stage::log_decay,
                    -pass.activate({Stage::log_decay, "the rate"}, Activation::exp, exponent));
}

Matrix scan(Pass& pass, const Rwkv6& m, const Matrix& r, const Matrix& k, const Matrix& v, const Matrix& g) {
  const Index d = m.head_size;
  const HeadMap map = pass.heads(Stage::scan, m.map);
  const bool decay_last = pass.departs({Stage::scan, "the state decays after the update"}, Departure::order);
  const bool output_first =
      pass.departs({Stage::scan, "the output is read before the update"}, Departure::order);
  Matrix share = 1 - evaluate(Activation::exp, g).array();
  pass.rounding().near_one(Stage::scan, elements(share));
  if (pass.departs({Stage::scan, "k is not multiplied by 1 - w"}, Departure::term)) share.setOnes();
  share = pass.value({Stage::scan, "1 - w"}, share);
  const Matrix w = pass.decay({Stage::scan, "the decay"}, g);

  Matrix y = Matrix::Zero(r.rows(), r.cols());
  for (const Segment& s : pass.segments()) {
    if (skips_scan(pass, &s)) continue;
    Matrix state = pass.load(Stage::recurrent_state, s, map.heads, d * d);
    for (int n = 0; n < map.heads; ++n) {
      auto S = Matrix::Map(state.row(n).data(), d, d);
      for (Index t = s.first; t < s.first + s.rows; ++t) {
        const auto r_t = r.block(t, n * d, 1, d), w_t = w.block(t, n * d, 1, d),
                   v_t = v.block(t, map.source(n) * d, 1, d);
        auto y_t = y.block(t, n * d, 1, d);
        Matrix k_t = k.block(t, map.source(n) * d, 1, d).cwiseProduct(share.block(t, n * d, 1, d));
        pass.rounding().stored(Stage::scan, elements(k_t));
        if (decay_last) k_t.array() *= w_t.array();

        if (output_first) y_t = pass.dot(Stage::scan, r_t, S);
        const Matrix late = pass.rounding().update(elements(S), t, w_t, k_t, v_t, r_t);
        if (!output_first) y_t = late;
      }
    }
    pass.store(Stage::recurrent_state, s, std::move(state));
  }
  return pass.value(Stage::scan, y / pass.constant(Stage::scan, std::sqrt(d)));
}

const OwnFormula kDecayFloor({{"rwkv6-decay-floor", "RWKV6's log decay is never below -5"},
                              [](const Model&, Site site, Edits::Subject subject) {
                                auto* result = as<Result>(subject);
                                if (result && site == Site(Stage::log_decay))
                                  result->value = result->value.cwiseMax(-5.0);
                              }});

}  // namespace

std::string_view describe(Tensors& t, const Rwkv6& m, Stage x, Stage out) {
  using enum Stage;
  t.window(shift_state, x, 1, t.hidden);
  const auto add = [&](Stage stage, int heads, const std::string& of_input) {
    t.heads(stage, {x, shift_state}, heads, m.head_size);
    t.is(fmt::format("{}, where x = {}, and mix = time_maa + W_up · tanh(W_down · {})", of_input,
                     shifted_text(0, "mix"), shifted_text(0, "time_maa_x")));
  };
  add(r_proj, m.map.heads, text::product("r", m.r, "x"));
  add(k_proj, m.map.sources, text::product("k", m.k, "x"));
  add(v_proj, m.map.sources, text::product("v", m.v, "x"));
  add(gate_proj, m.map.heads, text::product("gate", m.gate, "x"));
  add(log_decay, m.map.heads, "−exp(time_decay + W_2 · tanh(W_1 · x))");
  describe_scan(
      t, {r_proj, k_proj, v_proj, log_decay}, gate_proj, m.map.heads, m.head_size, m.head_size,
      {fmt::format("Sᵀ · $0 / √{}", m.head_size),
       "S ← diag(w) S + ($1 ⊙ (1 − w)) · $2ᵀ, where w = exp($3), and head n takes the k and v of head " +
           text::head_of(m.map),
       "$0 ⊙ σ($1)"});
  t.project(out, "out", m.out);
  return "RWKV6";
}

Matrix forward(Pass& pass, const Rwkv6& m, const Matrix& x, Stage out) {
  const auto shifted = token_shift(pass, m, x);
  const Matrix r = pass.linear(Stage::r_proj, m.r, shifted[Rwkv6::kR]);
  const Matrix k = pass.linear(Stage::k_proj, m.k, shifted[Rwkv6::kK]);
  const Matrix v = pass.linear(Stage::v_proj, m.v, shifted[Rwkv6::kV]);
  const Matrix gate = pass.linear(Stage::gate_proj, m.gate, shifted[Rwkv6::kG]);
  const Matrix y = scan(pass, m, r, k, v, log_decay_of(pass, m, shifted[Rwkv6::kW]));
  const Matrix opened = pass.activate({Stage::scan_gated, "the gate"}, Activation::sigmoid, gate);
  return pass.linear(out, m.out, pass.multiply(Stage::scan_gated, y, opened));
}

}  // namespace firstdiff::reference
