#include "harness/compare/name_diff.h"

namespace firstdiff {
namespace {

struct Notable {
  Measured tensor;
  int64_t worst_row;
};

Detail detail_of(const Side& a, const Side& b, const Alignment& alignment, const StageInfo& stage,
                 const Notable& notable, Bound bound) {
  const int n = notable.tensor.moment;
  const TensorId id = notable.tensor.id;
  PairedTensor pair(a, b, alignment, stage);
  Detail detail = detail_around(pair, n, stage.kind, notable.worst_row, bound);
  const Node& node = b.history[n];
  const auto cache = [&, reader = b.trace.reader()](int at) {
    return at == kEmpty ? std::vector<double>() : reader->read(b.key(at, id)).view().values();
  };
  if (stage.kind == StageKind::cache && stage.reach == 0 && node.kind == Node::eval &&
      (node.parent == kEmpty || b.shapes.at(id)[node.parent]))
    detail.cache = cache_rows(cache(node.parent), cache(n), detail.width, {node.position, node.length()});
  return detail;
}

}  // namespace

NameDiff NameDiff::of(const Side& a, const Side& b, const Alignment& alignment, const StageInfo& stage,
                      const DiffOptions& options) {
  const TensorId id = stage.id;
  NameDiff out;
  PairedTensor pair(a, b, alignment, stage);
  std::optional<Notable> earliest, worst_pass;
  for (int n = 0; n < b.history.size(); ++n) {
    DiffTally tally;
    try {
      const auto add = [&](const RowPair& row) {
        tally.add(row, options.bound);
        if (id.stage == Stage::logits) out.shifts.emplace_back(n, logit_shift(row));
      };
      if (!pair.visit(n, add)) continue;
    } catch (const PairedTensor::ShapeMismatch& shapes) {
      out.tensors.push_back(Measured::of(n, id, Measured::diverged, NAN, {NAN, NAN, NAN, NAN}));
      if (!out.first) out.first = {n, shapes};
      continue;
    }
    const Measured tensor =
        Measured::of(n, id, tally.diverged() ? Measured::diverged : Measured::pass, tally.score, tally.sums);
    out.tensors.push_back(tensor);
    if (tally.diverged()) {
      if (!earliest) earliest = {tensor, tally.worst_row};
      if (!out.first) out.first = {n, tally};
    } else if (tally.score > (worst_pass ? worst_pass->tensor.score : 0)) {
      worst_pass = {tensor, tally.worst_row};
    }
  }
  for (const auto& notable : {earliest, worst_pass}) {
    if (notable && options.details)
      out.details.emplace_back(notable->tensor, detail_of(a, b, alignment, stage, *notable, options.bound));
  }
  return out;
}

}  // namespace firstdiff
