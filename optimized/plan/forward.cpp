#include "optimized/plan/forward.h"

#include <fmt/core.h>

#include "core/error.h"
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

template <class Op>
concept Mixes = requires(PlanBuilder& b, const Op& op, const Named<RmsNorm>& input) {
  plan_mixer(b, op, input);
};

template <class Op>
concept FeedsForward = requires(PlanBuilder& b, const Op& op, const Named<RmsNorm>& input,
                                const Residual& sum) {
  plan_feed_forward(b, op, input, sum);
};

Rows plan_layer(PlanBuilder& b, const Layer& layer, Rows hidden) {
  for (const Sublayer& sublayer : layer.sublayers) {
    const Branch& branch = sublayer.branches[0];
    Named<RmsNorm> input = b.norm(sublayer.kind == Sublayer::mixer ? Stage::mixer_norm : Stage::mlp_norm,
                                  sublayer.before.value(), hidden);
    if (&sublayer == &layer.sublayers.front()) input.params.x_tap = b.tap(Stage::input);
    // The order in which a plan asks for buffers lays out the workspace.
    const auto residual = [&] {
      return Residual{hidden,
                      b.stage(&sublayer == &layer.sublayers.back() ? Stage::output : Stage::mixer_residual),
                      static_cast<float>(branch.scale)};
    };
    const auto plan = [&]<class Op>(const Op& op) {
      Residual sum;
      if constexpr (Mixes<Op>) {
        const MixerTail tail = plan_mixer(b, op, input);
        sum = residual();
        b.project("mixer_out", tail.norm, {sum.after(tail.out)});
      } else if constexpr (FeedsForward<Op>) {
        sum = residual();
        plan_feed_forward(b, op, input, sum);
      }
      return sum.sum.buffer;
    };
    hidden = std::visit(plan, branch.operation);
  }
  return hidden;
}

// Each of these says what the engine lacks; empty if nothing.
template <class Op>
std::string_view lack_for(const Op&) {
  return Mixes<Op> || FeedsForward<Op> ? "" : "one of its operations";
}

std::string_view lack_for(const Attention& m) { return m.window > 0 ? "sliding-window attention" : ""; }
std::string_view lack_for(const Mamba2& m) {
  return m.least_step > 0 ? "a floor on Mamba-2's time step" : "";
}

std::string_view lack_for(const Mlp& m) {
  return !m.gate                                       ? "an MLP without a gate"
         : m.activation != firstdiff::Activation::silu ? "an activation other than SiLU"
                                                       : "";
}

std::string_view lack_for(const Experts& m) {
  if (m.rule != RoutingRule())
    return "routing other than by a softmax that is normalised over the chosen experts";
  if (!m.shared || !m.shared_gate) return "experts without a gated shared one";
  return lack_for(*m.shared).empty() ? lack_for(m.routed.at(0)) : lack_for(*m.shared);
}

std::string_view lack_for(const Sublayer& sublayer, bool is_last) {
  if (sublayer.branches.size() > 1) return "several branches in one sublayer";
  const auto of_operation = [&]<class Op>(const Op& op) -> std::string_view {
    const bool in_place = sublayer.kind == Sublayer::mixer ? Mixes<Op> : !Mixes<Op> && is_last;
    return in_place || !lack_for(op).empty() ? lack_for(op) : "sublayers in this order";
  };
  if (const auto lack = std::visit(of_operation, sublayer.branches[0].operation); !lack.empty()) return lack;
  return sublayer.after     ? "a norm after a sublayer"
         : !sublayer.before ? "a sublayer without a norm before it"
                            : "";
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

void require_plannable(const Model& model) {
  for (size_t i = 0; i < model.layers.size(); ++i) {
    for (const Sublayer& sublayer : model.layers[i].sublayers) {
      const std::string_view lack = lack_for(sublayer, &sublayer == &model.layers[i].sublayers.back());
      if (lack.empty()) continue;
      throw InputError(
          fmt::format("the CUDA engine cannot run this {} model, as it lacks what layer {} has: {}; "
                      "choose another engine with --engine",
                      model.family, i, lack));
    }
  }
}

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
