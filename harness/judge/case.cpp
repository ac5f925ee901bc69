#include "harness/judge/case.h"

#include <utility>

#include "harness/judge/sliding.h"
#include "reference/linalg/parallel.h"

namespace firstdiff {
namespace {

Matrix to_state(const Evidence& evidence, int node, const StageInfo& stage, const Tensor& stored,
                bool whole) {
  Matrix state = reference::to_matrix(stored.view(), stage.width());
  if (const Index length = evidence.history().length(node); stage.reach > 0 && state.rows() < length) {
    Matrix by_position = Matrix::Zero(length, state.cols());
    by_position.bottomRows(state.rows()) = state;
    return by_position;
  }
  if (stage.kind == StageKind::cache && !whole)
    state.conservativeResizeLike(Matrix::Zero(evidence.history().length(node), state.cols()));
  return state;
}

bool is_made_from(const Schema& schema, const StageInfo& later, const StageInfo& earlier) {
  return std::ranges::any_of(later.inputs, [&](TensorId input) {
    return input == earlier.id ||
           (input.layer == earlier.id.layer && schema.order(input) > schema.order(earlier.id) &&
            is_made_from(schema, schema.at(input), earlier));
  });
}

// Latent attention has two sets of caches, one made from the other, and an engine keeps only one of them. If
// the trace shows which, the other is not quantised.
void quantise_kept_caches_only(Case& c) {
  const Evidence& evidence = *c.evidence;
  const int node = c.window.spans.back().node;
  for (const StageInfo& unseen : evidence.schema.layer(c.window.index)) {
    std::optional<Quantiser>& quantiser = c.arithmetics[c.arithmetics.index_of(unseen.id.stage)].cache;
    if (!quantiser || evidence.has(node, unseen.id)) continue;
    for (const StageInfo& seen : evidence.schema.layer(c.window.index)) {
      if (seen.kind == StageKind::cache && evidence.has(node, seen.id) &&
          (is_made_from(evidence.schema, seen, unseen) || is_made_from(evidence.schema, unseen, seen)))
        quantiser.reset();
    }
  }
}

}  // namespace

CarriedPtr carry(std::vector<Matrix> lanes) { return std::make_shared<Carried>(Carried{std::move(lanes)}); }

Scene Scene::of(const Evidence& evidence, Window window, const std::vector<Residual>& residuals,
                const States& known) {
  Scene scene{std::move(window)};
  for (const Span& span : scene.window.spans) {
    scene.inputs.push_back(residuals[span.node]);
    const int parent = evidence.history()[span.node].parent;
    if (scene.window.part != Window::layer || parent == kEmpty || parent >= scene.window.spans[0].node)
      continue;
    for (const StageInfo& stage : evidence.schema.layer(scene.window.index)) {
      if (stage.is_state()) scene.states[{parent, stage.id.stage}] = known.at({parent, stage.id.stage});
    }
  }
  return scene;
}

Case::Case(const Evidence& evidence, Scene scene)
    : Scene(std::move(scene)),
      evidence(&evidence),
      arithmetics(evidence.arithmetics(window.phase, window.index)) {
  if (window.part == Window::layer) quantise_kept_caches_only(*this);
  std::vector<std::pair<int, const StageInfo*>> traced;  // states, with their nodes
  for (size_t i = 0; i < window.spans.size() && window.part == Window::layer; ++i) {
    if (window.run_ending_in(window.spans[i].node).empty()) continue;
    for (const StageInfo& stage : evidence.schema.layer(window.index)) {
      if (stage.is_state() && evidence.has(window.spans[i].node, stage.id))
        traced.emplace_back(window.spans[i].node, &stage);
    }
  }
  // A state is stored as changes to the one before, so all are read in order, by the trace's own reader.
  std::vector<Tensor> stored(traced.size());
  for (const Stage stage : window.tapped) tapped[stage];
  reference::parallel_for(1 + std::ssize(window.tapped), [&](Index job) {
    if (job > 0) tapped.at(window.tapped[job - 1]) = read_rows(evidence, window, window.tapped[job - 1]);
    for (size_t i = 0; i < traced.size() && job == 0; ++i)
      stored[i] = evidence.trace.read(evidence.key(traced[i].first, traced[i].second->id));
  });
  for (const Stage stage : window.tapped) {
    if (evidence.trace.is_sum({window.index, stage}))
      size_of_terms[stage] = read_size_of_terms(evidence, window, stage);
  }
  std::vector<std::vector<Matrix>> decoded(traced.size());
  reference::parallel_for(std::ssize(traced), [&](Index i) {
    const auto [node, stage] = traced[i];
    const Tensor tensor = std::exchange(stored[i], {});
    decoded[i].push_back(first_judged_row(evidence, node, *stage) > 0
                             ? reference::to_matrix(tensor.view(), stage->width())
                             : to_state(evidence, node, *stage, tensor, false));
  });
  std::map<StateKey, Matrix> sliding;
  for (size_t i = 0; i < traced.size(); ++i) {
    const auto [node, stage] = traced[i];
    if (first_judged_row(evidence, node, *stage) > 0) {
      sliding[{node, stage->id.stage}] = std::move(decoded[i][0]);
    } else {
      states[{node, stage->id.stage}] = carry(std::move(decoded[i]));
    }
  }
  place_sliding_caches(*this, sliding);
}

Matrix read_state(const Evidence& evidence, int node, const StageInfo& stage, bool whole) {
  return to_state(evidence, node, stage, evidence.trace.read(evidence.key(node, stage.id)), whole);
}

}  // namespace firstdiff
