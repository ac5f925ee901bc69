#include "reference/layers.h"

namespace firstdiff::reference {
namespace {

// W_down (silu(W_gate x) ⊙ W_up x)
Matrix mlp(Pass& pass, const Mlp& m, const Matrix& x) {
  Matrix gate = pass.linear(Stage::mlp_gate, m.gate, x);
  Matrix up = pass.linear(Stage::mlp_up, m.up, x);
  if (pass.departs({Stage::mlp_act, "the activation is applied to up rather than to gate"},
                   Departure::function)) {
    gate.swap(up);
  }
  const Matrix opened = pass.activate({Stage::mlp_act, "the gate"}, Activation::silu, gate);
  return pass.linear(Stage::mlp_out, m.down, pass.multiply(Stage::mlp_act, opened, up));
}

}  // namespace

Matrix embed(Pass& pass, const Model& model, std::span<const int32_t> tokens) {
  const Weights table{model.embedding, pass.rounding().weight_type(Stage::embed)};
  Matrix h(tokens.size(), model.hidden);
  for (Index t = 0; t < h.rows(); ++t) h.row(t) = table.rows(tokens[t], 1);
  return pass.value(Stage::embed, h);
}

Matrix layer(Pass& pass, const Layer& layer, const Matrix& input) {
  Matrix h = pass.value(Stage::input, input);
  const Matrix x = pass.norm(Stage::mixer_norm, layer.mixer_norm, h);
  h = pass.add(Stage::mixer_residual, h,
               std::visit([&](const auto& m) { return mix(pass, m, x); }, layer.mixer));
  return pass.add(Stage::output, h,
                  mlp(pass, std::get<Mlp>(layer.mlp), pass.norm(Stage::mlp_norm, layer.mlp_norm, h)));
}

Matrix final_norm(Pass& pass, const Model& model, const Matrix& h) {
  return pass.norm(Stage::final_norm, model.final_norm, pass.inner({Stage::final_norm, "its input"}, h));
}

Matrix head(Pass& pass, const Model& model, const Matrix& x) {
  return pass.linear(Stage::logits, model.head, x);
}

}  // namespace firstdiff::reference
