#include "optimized/plan/forward.h"

#include "optimized/kernels/argmax.h"
#include "optimized/kernels/gather.h"
#include "optimized/kernels/swiglu.h"
#include "optimized/plan/mixers.h"

namespace firstdiff::gpu {
namespace {

// Makes `projection` also give result = addend + its value, and returns that.
Rows add_residual(PlanBuilder& b, Named<Projection>& projection, const Rows& addend, Stage result) {
  projection.params.addend = addend;
  projection.params.sum = b.stage(result);
  return projection.params.sum.buffer;
}

// Returns silu(gate) ⊙ up.
Rows plan_mlp_activation(PlanBuilder& b, const Layer& layer, const Rows& residual) {
  const Mlp& mlp = std::get<Mlp>(layer.mlp);
  const auto norm = b.norm(Stage::mlp_norm, layer.mlp_norm, residual);
  const Output act = b.stage(Stage::mlp_act);
  if (b.decoding()) {
    b.add("mlp_act", GatedMatVec{norm.params, b.projection(mlp.gate, b.tap_only(Stage::mlp_gate)),
                                 b.projection(mlp.up, b.tap_only(Stage::mlp_up)), act});
  } else {
    const auto gate = b.projection(Stage::mlp_gate, mlp.gate);
    const auto up = b.projection(Stage::mlp_up, mlp.up);
    b.project({}, norm, {gate, up});
    b.add("mlp_act",
          SwiGlu{b.batch.rows, mlp.up.outputs(), gate.params.out.buffer, up.params.out.buffer, act});
  }
  return act.buffer;
}

Rows plan_layer(PlanBuilder& b, const Layer& layer, const Rows& hidden) {
  Named<RmsNorm> input = b.norm(Stage::mixer_norm, layer.mixer_norm, hidden);
  input.params.x_tap = b.tap(Stage::input);

  MixerTail tail = std::visit([&](const auto& mixer) { return plan_mixer(b, mixer, input); }, layer.mixer);
  const Rows residual = add_residual(b, tail.out, hidden, Stage::mixer_residual);
  b.project("mixer_out", tail.norm, {tail.out});

  auto down =
      b.projection(Stage::mlp_out, std::get<Mlp>(layer.mlp).down, plan_mlp_activation(b, layer, residual));
  const Rows output = add_residual(b, down, residual, Stage::output);
  b.project("mlp_out", {}, {down});
  return output;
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
    b.add("logits", MatVec{norm, 1, {b.projection(model.head, {precision, logits.from(i, 0)})}});
  }
  b.add("argmax", Argmax{b.batch.pieces, model.vocab, logits, b.workspace.chosen_tokens()});
}

}  // namespace

Plan plan_forward(const Resources& resources, Workspace& workspace, PlanKind kind,
                  std::span<const BatchPiece> pieces) {
  const int rows = pieces.back().first_row + pieces.back().length;
  PlanBuilder b(resources, workspace, kind, workspace.batch(rows, static_cast<int>(pieces.size())));

  const Gather embed{b.batch, resources.weights.matrix(resources.model.embedding), b.stage(Stage::embed)};
  b.add("embed", embed);
  Rows hidden = embed.out.buffer;
  for (b.layer = 0; b.layer < std::ssize(resources.model.layers); ++b.layer) {
    hidden = plan_layer(b, resources.model.layers[b.layer], hidden);
  }
  b.layer = kNoLayer;
  plan_head(b, hidden, pieces);
  return std::move(b.plan);
}

}  // namespace firstdiff::gpu
