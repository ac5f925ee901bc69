// RWKV-7's time mix and channel mix. Each head keeps S [d, d], and has the old S on the right:
//
//   S ← diag(w) S - (κ ⊙ a)(Sᵀκ)ᵀ + k vᵀ;   y = Sᵀr
#include <fmt/format.h>

#include <cmath>

#include "reference/ops/ops.h"
#include "reference/ops/recurrence.h"
#include "reference/ops/steps.h"

namespace firstdiff::reference {
namespace {

// up f(down x), with the bias
Matrix low_rank(Pass& pass, Site result, const Rwkv7::LowRank& pair, Activation function, const Matrix& x) {
  const Matrix low = pass.linear({result.stage, "the down projection"}, pair.down, x);
  return pass.linear(result, pair.up, pass.activate({result.stage, "the low rank"}, function, low));
}

// v + (v⁰ - v) ⊙ σ(up down x_v), where v⁰ is the first layer's v
Matrix value_residual(Pass& pass, const Rwkv7::LowRank& pair, const Matrix& v, const Matrix& x_v) {
  const Stage stage = Stage::v_mixed;
  const Matrix first = pass.earlier({stage, "layer 0's v"}, {0, Stage::v_proj});
  const Matrix share =
      pass.activate({stage, "the share of layer 0's v"}, Activation::sigmoid,
                    low_rank(pass, {stage, "the up projection"}, pair, Activation::identity, x_v));
  const Matrix difference = pass.add({stage, "layer 0's v - v"}, first, -v);
  return pass.add(stage, v, pass.multiply({stage, "the value residual"}, difference, share),
                  {"v", "the value residual"});
}

struct ScanInputs {
  Matrix r, k, v, kappa, kappa_a, log_w;
};

Matrix scan(Pass& pass, const Rwkv7& m, const ScanInputs& in) {
  const Index d = m.head_size;
  const bool decay_first =
      pass.departs({Stage::scan, "the removal reads the state after it decays"}, Departure::order);
  const bool output_first =
      pass.departs({Stage::scan, "the output is read before the update"}, Departure::order);
  const bool no_removal =
      pass.departs({Stage::scan, "the update does not remove (κ ⊙ a)(Sᵀκ)ᵀ"}, Departure::term);
  const bool by_value =
      pass.departs({Stage::scan, "the decay runs along the values, not the keys"}, Departure::layout);
  const Matrix w = pass.decay({Stage::scan, "the decay"}, in.log_w);

  Matrix y = Matrix::Zero(in.r.rows(), in.r.cols()), change(d, d);
  for (const Segment& s : pass.segments()) {
    if (skips_scan(pass, &s)) continue;
    Matrix state = pass.load(Stage::recurrent_state, s, m.heads, d * d);
    for (int n = 0; n < m.heads; ++n) {
      auto S = Matrix::Map(state.row(n).data(), d, d);
      for (Index t = s.first; t < s.first + s.rows; ++t) {
        const auto head = [&](const Matrix& x) { return x.block(t, n * d, 1, d); };
        auto y_t = y.block(t, n * d, 1, d);

        if (output_first) y_t = pass.dot(Stage::scan, head(in.r), S);
        Matrix key = head(in.kappa);
        if (decay_first) key.array() *= head(w).array();
        Matrix removed = pass.dot(Stage::scan, key, S);
        if (no_removal) removed.setZero();
        if (by_value) {
          S.array().rowwise() *= head(w).row(0).array();
        } else {
          scale_rows(elements(S), elements(head(w)));
        }
        change.setZero();
        add_outer(elements(change), elements(head(in.k)), elements(head(in.v)));
        add_outer(elements(change), elements(head(in.kappa_a)), elements(removed *= -1));
        add_to_state(pass, elements(S), t, 1, change);
        if (!output_first) y_t = pass.dot(Stage::scan, head(in.r), S);
      }
    }
    pass.store(Stage::recurrent_state, s, std::move(state));
  }
  return pass.value(Stage::scan, y);
}

// (Σ r ⊙ k ⊙ r_k) v, for each head
Matrix bonus(Pass& pass, const Rwkv7& m, const Matrix& r, const Matrix& k, const Matrix& v) {
  const Stage stage = Stage::scan_gated;
  const Index d = m.head_size;
  const Matrix terms = pass.multiply({stage, "r ⊙ k ⊙ r_k"}, pass.multiply({stage, "r ⊙ k"}, r, k),
                                     pass.per_token({stage, "r_k"}, m.r_k));
  Matrix sums = pass.dot(stage, Matrix::Map(terms.data(), terms.size() / d, d), Matrix::Ones(d, 1));
  pass.rounding().stored(stage, elements(sums));
  const Matrix spread = sums.replicate(1, d);
  return pass.multiply({stage, "the bonus"}, v, Matrix::Map(spread.data(), v.rows(), v.cols()));
}

const OwnFormula kSixDigits({{"rwkv7-decay-six-digits",
                              "RWKV-7's log decay has 0.606531 in place of e^(-1/2), as in llama.cpp"},
                             [](const Model& model, Site site, Edits::Subject subject) {
                               auto* result = as<Result>(subject);
                               if (result && site == Site(Stage::log_decay) && first_of<Rwkv7>(model))
                                 result->value *= double{0.606531F} / std::exp(-0.5);
                             }});

}  // namespace

std::string_view describe(Tensors& t, const Rwkv7& m, Stage x, Stage out) {
  using enum Stage;
  t.window(shift_state, x, 1, t.hidden);
  const auto add = [&](Stage stage, const std::string& of_input) {
    t.heads(stage, {x, shift_state}, m.heads, m.head_size);
    t.is(of_input + ", where x = " + shifted_text(0, "its mix"));
  };
  add(r_proj, text::product("r", m.r, "x"));
  add(k_proj, text::product("k", m.k, "x"));
  add(v_proj, text::product("v", m.v, "x"));
  add(a_proj, "a0 + W_up · W_down · x");
  add(gate_proj, "W_up · σ(W_down · x)");
  add(log_decay, "−e^(−1/2) · σ(w0 + W_up · tanh(W_down · x))");
  if (m.value_mix) {
    t.heads(v_mixed, {v_proj, x, shift_state}, m.heads, m.head_size).inputs.push_back({0, v_proj});
    t.is("$0 + ($3 − $0) ⊙ σ(v0 + W_up · W_down · " + shifted_text(1, "v's mix") + ")");
  }
  const Stage v = m.value_mix ? v_mixed : v_proj;
  describe_scan(
      t, {r_proj, k_proj, v, a_proj, log_decay}, gate_proj, m.heads, m.head_size, m.head_size,
      {"Sᵀ · $0",
       "S ← diag(exp($4)) S − (κ ⊙ a)(Sᵀκ)ᵀ + k · $2ᵀ, where a = σ($3), k = $1 ⊙ (1 + (a − 1) ⊙ k_a), "
       "and κ is $1 ⊙ k_k at unit length",
       "(y + (Σ $2 ⊙ k ⊙ r_k) · $4) ⊙ $1 for each head, where k = $3 ⊙ (1 + (σ($5) − 1) ⊙ k_a), and y = " +
           text::norm(m.norm, t.hidden)});
  for (const Stage in_bonus : {r_proj, k_proj, v, a_proj}) t.last().inputs.push_back({t.layer, in_bonus});
  t.project(out, "out", m.out);
  return "RWKV-7";
}

Matrix forward(Pass& pass, const Rwkv7& m, const Matrix& x, Stage out) {
  const Matrix delta = difference_from_previous(pass, Stage::r_proj, Stage::shift_state, x);
  const auto shifted = [&](Stage feeds, Rwkv7::Input input) {
    return shift(pass, feeds, x, delta, pass.per_token({feeds, "the mix"}, m.mix[input]));
  };
  ScanInputs in;
  in.r = pass.linear(Stage::r_proj, m.r, shifted(Stage::r_proj, Rwkv7::kR));
  const Matrix k = pass.linear(Stage::k_proj, m.k, shifted(Stage::k_proj, Rwkv7::kK));
  const Matrix x_v = shifted(Stage::v_proj, Rwkv7::kV);
  in.v = pass.linear(Stage::v_proj, m.v, x_v);
  const Matrix a_proj =
      low_rank(pass, Stage::a_proj, m.a, Activation::identity, shifted(Stage::a_proj, Rwkv7::kA));
  const Matrix gate =
      low_rank(pass, Stage::gate_proj, m.gate, Activation::sigmoid, shifted(Stage::gate_proj, Rwkv7::kG));
  const Matrix w = low_rank(pass, {Stage::log_decay, "the up projection"}, m.decay, Activation::tanh,
                            shifted(Stage::log_decay, Rwkv7::kW));
  in.log_w =
      pass.value(Stage::log_decay, -pass.constant(Stage::log_decay, std::exp(-0.5)) *
                                       pass.activate({Stage::log_decay, "the rate"}, Activation::sigmoid, w));
  if (m.value_mix) in.v = value_residual(pass, *m.value_mix, in.v, x_v);

  // k ← k ⊙ (1 + (a - 1) ⊙ k_a), which some engines expand to k + a ⊙ (k ⊙ k_a) - k ⊙ k_a
  const Matrix a = pass.activate({Stage::scan, "a"}, Activation::sigmoid, a_proj);
  const Matrix k_a = pass.multiply({Stage::scan, "k ⊙ k_a"}, k, pass.per_token({Stage::scan, "k_a"}, m.k_a));
  const Matrix change = pass.add({Stage::scan, "a ⊙ k ⊙ k_a - k ⊙ k_a"},
                                 pass.multiply({Stage::scan, "a ⊙ k ⊙ k_a"}, k_a, a), -k_a);
  in.k = pass.add({Stage::scan, "k + (a - 1) ⊙ k ⊙ k_a"}, k, change);

  const bool late = pass.departs({Stage::scan, "κ is taken from k after a has changed it"}, Departure::order);
  in.kappa =
      pass.multiply({Stage::scan, "k ⊙ k_k"}, late ? in.k : k, pass.per_token({Stage::scan, "k_k"}, m.k_k));
  if (!pass.departs({Stage::scan, "κ is not normalised"}, Departure::term))
    in.kappa = pass.unit_length({Stage::scan, "κ"}, m.head_size, Rwkv7::kL2Floor, in.kappa,
                                Normalisation::EpsRule::floor);
  in.kappa_a = pass.multiply({Stage::scan, "κ ⊙ a"}, in.kappa, a);
  const Matrix y = scan(pass, m, in);

  const bool early =
      pass.departs({Stage::scan_gated, "the bonus takes k before a has changed it"}, Departure::order);
  const Matrix normed = pass.norm({Stage::scan_gated, "the norm"}, m.norm, y);
  const Matrix sum = pass.add({Stage::scan_gated, "the sum before the gate"}, normed,
                              bonus(pass, m, in.r, early ? k : in.k, in.v), {"the norm", "the bonus"});
  return pass.linear(out, m.out, pass.multiply(Stage::scan_gated, sum, gate));
}

std::string_view describe(Tensors& t, const ChannelMix& m, Stage x, Stage out) {
  using enum Stage;
  t.window(mlp_shift_state, x, 1, t.hidden);
  t.channels(mlp_up, {x, mlp_shift_state}, m.up.outputs());
  t.is(text::product("up", m.up, shifted_text(0, "mix")));
  t.next(mlp_act, m.up.outputs());
  t.is("ReLU($0)²");
  t.project(out, "down", m.down);
  return "channel mix";
}

// W_down relu(W_up (x + (x_{t-1} - x) ⊙ mix))²
Matrix forward(Pass& pass, const ChannelMix& m, const Matrix& x, Stage out) {
  const Matrix delta = difference_from_previous(pass, Stage::mlp_up, Stage::mlp_shift_state, x);
  const Matrix shifted =
      shift(pass, Stage::mlp_up, x, delta, pass.per_token({Stage::mlp_up, "the mix"}, m.mix));
  const Matrix cut = pass.activate({Stage::mlp_act, "the ReLU"}, Activation::relu,
                                   pass.linear(Stage::mlp_up, m.up, shifted));
  const bool plain = pass.departs({Stage::mlp_act, "the ReLU is not squared"}, Departure::function);
  return pass.linear(out, m.down,
                     plain ? pass.value(Stage::mlp_act, cut) : pass.multiply(Stage::mlp_act, cut, cut));
}

}  // namespace firstdiff::reference
