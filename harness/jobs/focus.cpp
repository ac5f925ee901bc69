#include "harness/jobs/focus.h"

namespace firstdiff {
namespace {

Scene with_first_span_only(Scene scene) {
  scene.window.spans.resize(1);
  scene.inputs.resize(1);
  return scene;
}

NodeRows part_in_focus(const Case& c, const Replay& replayed, TensorId id) {
  for (const NodeRows& part : split_by_node(c, replayed)) {
    if (part.check.stage->id == id) return part;
  }
  throw std::logic_error("the diverging tensor is not in its own scene");
}

}  // namespace

Focus::Focus(const Evidence& evidence, Scene scene, TensorId id, int lanes)
    : case_(evidence, with_first_span_only(std::move(scene))),
      replayed_(replay(case_, {.lanes = lanes, .only = id.stage})),
      part_(part_in_focus(case_, replayed_, id)),
      first_(case_.window.has_last_only(id.stage) ? part_.rows - 1 : part_.first),
      rows_(part_.first + part_.rows - first_) {
  const Index size = evidence.rows(part_.node, id), length = evidence.history().length(part_.node);
  if (stage().reach == 0 || size == 0 || size >= length) return;
  // The judge has placed the rows, and it may have taken them for a ring.
  const Tensor stored = evidence.trace.read(key());
  const Matrix placed = engine();
  while (turn_ < size && rows_of(stored, placed).bottomRows(1) != placed.bottomRows(1)) ++turn_;
}

Matrix Focus::rows_of(const Tensor& tensor, Matrix rows) const {
  const Matrix stored = reference::to_matrix(tensor.view(), rows.cols());
  const Node& node = case_.evidence->history()[part_.node];
  // An activation may lack its first rows, and so may a sliding cache.
  Index lacking = 0;
  if (!stage().is_state()) lacking = node.rows() - stored.rows() - case_.window.spans[0].first;
  if (stage().reach > 0) lacking = std::max<Index>(0, node.length() - stored.rows());
  for (Index t = 0; t < rows_; ++t) {
    if (const Index row = first_ + t - lacking; row >= 0 && row < stored.rows())
      rows.row(t) = stored.row((row + turn_) % stored.rows());
  }
  return rows;
}

}  // namespace firstdiff
