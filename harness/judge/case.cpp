#include "harness/judge/case.h"

#include <utility>

#include "reference/parallel.h"

namespace firstdiff {
namespace {

Matrix to_state(const Evidence& evidence, int node, const StageInfo& stage, const Tensor& stored,
                bool whole) {
  Matrix state = reference::to_matrix(stored.view(), stage.width());
  if (stage.kind == StageKind::cache && !whole)
    state.conservativeResizeLike(Matrix::Zero(evidence.history().length(node), state.cols()));
  return state;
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
    for (const StageInfo& stage : evidence.table.layer(scene.window.index)) {
      if (stage.is_state()) scene.states[{parent, stage.id.stage}] = known.at({parent, stage.id.stage});
    }
  }
  return scene;
}

Case::Case(const Evidence& evidence, Scene scene)
    : Scene(std::move(scene)),
      evidence(&evidence),
      arithmetics(evidence.trace.header().precision.in(window.phase)) {
  std::vector<std::pair<int, const StageInfo*>> traced;  // states, with their nodes
  for (size_t i = 0; i < window.spans.size() && window.part == Window::layer; ++i) {
    if (window.run_ending_in(window.spans[i].node).empty()) continue;
    for (const StageInfo& stage : evidence.table.layer(window.index)) {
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
  std::vector<std::vector<Matrix>> decoded(traced.size());
  reference::parallel_for(std::ssize(traced), [&](Index i) {
    decoded[i].push_back(
        to_state(evidence, traced[i].first, *traced[i].second, std::exchange(stored[i], {}), false));
  });
  for (size_t i = 0; i < traced.size(); ++i)
    states[{traced[i].first, traced[i].second->id.stage}] = carry(std::move(decoded[i]));
}

Matrix read_state(const Evidence& evidence, int node, const StageInfo& stage, bool whole) {
  return to_state(evidence, node, stage, evidence.trace.read(evidence.key(node, stage.id)), whole);
}

}  // namespace firstdiff
