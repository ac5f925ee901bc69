#include "reference/layers.h"

#include "reference/operations.h"

namespace firstdiff::reference {

Matrix embed(Pass& pass, const Model& model, std::span<const int32_t> tokens) {
  const Weights table{model.embedding, pass.rounding().weight_type(Stage::embed)};
  Matrix h(tokens.size(), model.hidden);
  for (Index t = 0; t < h.rows(); ++t) h.row(t) = table.rows(tokens[t], 1);
  if (model.embedding_scale != 1 || model.embedding_norm)
    h = pass.value({Stage::embed, "the table's row"}, h);
  h *= model.embedding_scale;
  return model.embedding_norm ? pass.norm(Stage::embed, *model.embedding_norm, h)
                              : pass.value(Stage::embed, h);
}

Matrix layer(Pass& pass, const Layer& layer, const Matrix& input) {
  Matrix h = pass.value(Stage::input, input);
  const Matrix x = pass.norm(Stage::mixer_norm, layer.mixer_norm, h);
  const Matrix mixed = std::visit([&](const auto& m) { return mix(pass, m, x); }, layer.mixer);
  h = pass.add(Stage::mixer_residual, h,
               scaled(pass, {Stage::mixer_residual, "the scaled mixer_out"}, layer.residual_scale, mixed));
  const Matrix f = pass.norm(Stage::mlp_norm, layer.mlp_norm, h);
  const Matrix fed = std::visit([&](const auto& m) { return feed_forward(pass, m, f); }, layer.mlp);
  return pass.add(Stage::output, h,
                  scaled(pass, {Stage::output, "the scaled mlp_out"}, layer.residual_scale, fed));
}

Matrix final_norm(Pass& pass, const Model& model, const Matrix& h) {
  return pass.norm(Stage::final_norm, model.final_norm, pass.inner({Stage::final_norm, "its input"}, h));
}

Matrix head(Pass& pass, const Model& model, const Matrix& x) {
  if (model.logit_scale == 1) return pass.linear(Stage::logits, model.head, x);
  return pass.value(Stage::logits,
                    model.logit_scale * pass.linear({Stage::logits, "the head's product"}, model.head, x));
}

}  // namespace firstdiff::reference
