#include "optimized/plan/forward.h"

#include <fmt/format.h>

#include "optimized/kernels/add_terms.h"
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

// What the stages of a sublayer are called. Its operations take the same names.
struct SublayerStages {
  Stage before, out, after, sum;
};

SublayerStages stages_of(const Layer& layer, const Sublayer& sublayer) {
  using enum Stage;
  SublayerStages stages = sublayer.kind == Sublayer::mixer
                              ? SublayerStages{mixer_norm, mixer_out, mixer_post_norm, mixer_residual}
                              : SublayerStages{mlp_norm, mlp_out, mlp_post_norm, mlp_residual};
  if (&sublayer == &layer.sublayers.back()) stages.sum = output;
  return stages;
}

// Returns the branch's own value, which is the stage `result`.
Rows plan_branch(PlanBuilder& b, const Branch& branch, const Input& input, Stage result,
                 const Residual& residual) {
  b.result = result;
  const auto plan = [&]<class Op>(const Op& op) {
    if constexpr (requires { plan_mixer(b, op, input); }) {
      const MixerTail tail = plan_mixer(b, op, input);
      b.project(name_of(result), tail.input, {residual.after(tail.out)});
    } else if constexpr (requires { plan_feed_forward(b, op, input, residual); }) {
      plan_feed_forward(b, op, input, residual);
    } else {
      throw std::logic_error("the engine has no plan for this operation");
    }
  };
  std::visit(plan, branch.operation);
  return b.stage(result).buffer;
}

// Σ scale · branch(input), which `residual` takes in. Without an addend, it is returned.
Rows plan_branches(PlanBuilder& b, const Sublayer& sublayer, const Input& input, Stage out,
                   Residual residual) {
  const std::vector<Branch>& branches = sublayer.branches;
  const auto scale = [&](int i) { return static_cast<float>(branches[i].scale); };
  AddTerms sum{b.batch.rows, b.resources.model.hidden};
  if (branches.size() == 1) {
    residual.scale = scale(0);
    const Rows y = plan_branch(b, branches[0], input, out, residual);
    if (residual.addend.data || scale(0) == 1) return y;
    sum.first = {y, scale(0)};
    sum.result.out = b.temporary("scaled branch", sum.width);
    b.add("scale", sum);
    return sum.result.out.buffer;
  }
  const auto numbered = [&](int i) { return own_stage(fmt::format("{}_{}", name_of(out), i)); };
  sum.first = {plan_branch(b, branches[0], input, numbered(0), {}), scale(0)};
  const size_t second = b.plan.operations.size();
  sum.second = {plan_branch(b, branches[1], Input(input.rows), numbered(1), {}), scale(1)};
  for (Operation& operation : std::span(b.plan.operations).subspan(second)) {
    if (operation.name == "projections") operation.name += "_1";  // every mixer has one
  }
  sum.result = residual.finishing(b, out);
  b.add(name_of(out), sum);
  return sum.result.out.buffer;
}

Rows plan_layer(PlanBuilder& b, const Layer& layer, Rows hidden) {
  Input input;
  for (const Sublayer& sublayer : layer.sublayers) {
    const SublayerStages stages = stages_of(layer, sublayer);
    input = sublayer.before ? Input(b.norm(stages.before, *sublayer.before, hidden))
                            : Input(sublayer.shares_input ? input.rows : hidden);
    if (input.norm && &sublayer == &layer.sublayers.front()) input.norm->params.x_tap = b.tap(Stage::input);
    const Residual residual{hidden, b.stage(stages.sum)};
    if (sublayer.after) {
      const Rows term = plan_branches(b, sublayer, input, stages.out, {});
      b.add(name_of(stages.after),
            NormAndAdd{b.norm(stages.after, *sublayer.after, term).params, residual.addend, residual.sum});
    } else {
      plan_branches(b, sublayer, input, stages.out, residual);
    }
    hidden = residual.sum.buffer;
  }
  return hidden;
}

// The logits of each piece's last row, with the decode kernel. Decode's pieces share one "logits" operation,
// and prefill's have one each.
void plan_head(PlanBuilder& b, const Rows& hidden, std::span<const BatchPiece> pieces) {
  const Model& model = b.resources.model;
  const DType precision = b.resources.config.precision;
  const Rows normed = b.tap(Stage::final_norm), logits = b.tap(Stage::logits);
  const int rows = b.decoding() ? b.batch.rows : 1;
  const Rows buffer = rows > 1 ? b.temporary("final_norm", model.hidden).buffer : Rows{};
  for (int i = 0; i < b.batch.pieces; i += rows) {
    const RmsNorm norm{.rows = rows,
                       .width = model.hidden,
                       .x = hidden.from(pieces[i].first_row + pieces[i].length - 1, 0),
                       .norm = b.norm_weights(model.final_norm),
                       .out = {precision, buffer, normed.from(i, 0)}};
    Projection head = b.projection(model.head, {precision, logits.from(i, 0)});
    head.scale = static_cast<float>(model.logit_scale);
    head.softcap = static_cast<float>(model.logit_softcap);
    b.add("logits", MatVec{norm, 1, {head}, rows});
  }
  unsigned* tally =
      b.workspace.counters("argmax", sizeof(ArgmaxTally) / sizeof(unsigned), b.resources.device);
  b.add("argmax", Argmax{b.batch.pieces, model.vocab, logits, b.workspace.chosen_tokens(),
                         reinterpret_cast<ArgmaxTally*>(tally)});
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
