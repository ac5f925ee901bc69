#include "optimized/plan/forward.h"

#include "optimized/kernels/argmax.h"
#include "optimized/kernels/gather.h"
#include "optimized/plan/mixers.h"

namespace firstdiff::gpu {
namespace {

Rows plan_embedding(PlanBuilder& b) {
  const Model& model = b.resources.model;
  const Output row =
      model.embedding_norm ? b.temporary("embedding row", model.hidden) : b.stage(Stage::embed);
  b.add("embed", Gather{b.batch, b.resources.weights.matrix(model.embedding), row,
                        static_cast<float>(model.embedding_scale)});
  if (!model.embedding_norm) return row.buffer;
  const RmsNorm norm = b.norm(Stage::embed, *model.embedding_norm, row.buffer).params;
  b.add("embed_norm", norm);
  return norm.out.buffer;
}

Rows plan_layer(PlanBuilder& b, const Layer& layer, const Rows& hidden) {
  const auto scale = static_cast<float>(layer.residual_scale);
  Named<RmsNorm> input = b.norm(Stage::mixer_norm, layer.mixer_norm, hidden);
  input.params.x_tap = b.tap(Stage::input);
  const MixerTail tail =
      std::visit([&](const auto& mixer) { return plan_mixer(b, mixer, input); }, layer.mixer);
  const Residual mixed{hidden, b.stage(Stage::mixer_residual), scale};
  b.project("mixer_out", tail.norm, {mixed.after(tail.out)});

  input = b.norm(Stage::mlp_norm, layer.mlp_norm, mixed.sum.buffer);
  const Residual output{mixed.sum.buffer, b.stage(Stage::output), scale};
  std::visit([&](const auto& mlp) { plan_feed_forward(b, mlp, input, output); }, layer.mlp);
  return output.sum.buffer;
}

// One "logits" operation for each piece, on its last row, with the decode kernel.
void plan_head(PlanBuilder& b, const Rows& hidden, std::span<const BatchPiece> pieces) {
  const Model& model = b.resources.model;
  const DType precision = b.resources.config.precision;
  const Rows normed = b.tap(Stage::final_norm), logits = b.tap(Stage::logits);
  for (int i = 0; i < b.batch.pieces; ++i) {
    const RmsNorm norm{.rows = 1,
                       .width = model.hidden,
                       .x = hidden.from(pieces[i].first_row + pieces[i].length - 1, 0),
                       .norm = b.norm_weights(model.final_norm),
                       .out = {precision, {}, normed.data ? normed.from(i, 0) : Rows{}}};
    Projection head = b.projection(model.head, {precision, logits.from(i, 0)});
    head.scale = static_cast<float>(model.logit_scale);
    b.add("logits", MatVec{norm, 1, {head}});
  }
  b.add("argmax", Argmax{b.batch.pieces, model.vocab, logits, b.workspace.chosen_tokens()});
}

}  // namespace

Plan plan_forward(const Resources& resources, Workspace& workspace, PlanKind kind,
                  std::span<const BatchPiece> pieces) {
  const int rows = pieces.back().first_row + pieces.back().length;
  PlanBuilder b(resources, workspace, kind, workspace.batch(rows, static_cast<int>(pieces.size())));

  Rows hidden = plan_embedding(b);
  for (b.layer = 0; b.layer < std::ssize(resources.model.layers); ++b.layer) {
    hidden = plan_layer(b, resources.model.layers[b.layer], hidden);
  }
  b.layer = kNoLayer;
  plan_head(b, hidden, pieces);
  return std::move(b.plan);
}

}  // namespace firstdiff::gpu
