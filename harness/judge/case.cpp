#include "harness/judge/case.h"

namespace firstdiff {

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
  for (const Stage stage : window.tapped) tapped[stage] = read_rows(evidence, window, stage);
  if (window.part != Window::layer) return;
  for (const Span& span : window.spans) {
    for (const StageInfo& stage : evidence.table.layer(window.index)) {
      if (!stage.is_state() || !evidence.has(span.node, stage.id)) continue;
      std::vector<Matrix> traced(1);
      traced[0] = read_state(evidence, span.node, stage);
      states[{span.node, stage.id.stage}] = carry(std::move(traced));
    }
  }
}

Matrix read_state(const Evidence& evidence, int node, const StageInfo& stage, bool whole) {
  Matrix state =
      reference::to_matrix(evidence.trace.read(evidence.key(node, stage.id)).view(), stage.width());
  if (stage.kind == StageKind::cache && !whole) {
    state.conservativeResizeLike(Matrix::Zero(evidence.history().length(node), state.cols()));
  }
  return state;
}

}  // namespace firstdiff
