#include "harness/compare/name_diff.h"

namespace firstdiff {
namespace {

struct Notable {
  Measured tensor;
  int64_t worst_row;
};

// The caches are compared a row at a time, and a value for each row then says whether it differs.
CacheRows rows_written(const Side& side, int n, TensorId id, int64_t width) {
  const Node& node = side.history[n];
  const auto ours = side.trace.reader(), parents = side.trace.reader();
  std::vector<double> differs(element_count(*side.shapes.at(id)[n]) / width), before;
  for (int64_t first = 0; first < std::ssize(differs);) {
    const TensorView rows = ours->view_rows(side.key(n, id), width, first, std::ssize(differs) - first);
    const std::vector<double> after = rows.values();
    before.resize(after.size());
    if (node.parent != kEmpty)
      before = parents->read_rows(side.key(node.parent, id), width, first, rows.rows()).view().values();
    for (int64_t at = 0; at < std::ssize(after); at += width) {
      const CacheRows one = cache_rows({&before[at], static_cast<size_t>(width)},
                                       {&after[at], static_cast<size_t>(width)}, width, {});
      differs[first++] = one.written.empty() ? 0 : 1;
    }
  }
  return cache_rows({}, differs, 1, {node.position, node.length()});
}

Detail detail_of(const Side& a, const Side& b, const Alignment& alignment, const StageInfo& stage,
                 const Notable& notable, Bound bound) {
  const int n = notable.tensor.moment;
  const TensorId id = notable.tensor.id;
  PairedTensor pair(a, b, alignment, stage);
  Detail detail = detail_around(pair, n, stage.kind, notable.worst_row, bound);
  const Node& node = b.history[n];
  if (stage.kind == StageKind::cache && stage.reach == 0 && node.kind == Node::eval &&
      (node.parent == kEmpty || b.shapes.at(id)[node.parent]))
    detail.cache = rows_written(b, n, id, detail.width);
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
        const bool same = tally.add(row, options.bound);
        if (id.stage == Stage::logits) out.shifts.emplace_back(n, same ? LogitShift() : logit_shift(row));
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
