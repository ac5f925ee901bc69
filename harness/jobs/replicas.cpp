// Ranks that hold the same part of a tensor must hold the same bits.
#include <fmt/format.h>

#include <cmath>

#include "harness/jobs/check.h"
#include "harness/jobs/rank_blame.h"

namespace firstdiff {
namespace {

// One rank's values of a tensor, by the run of columns that they fill.
using Copies = std::map<int64_t, std::map<int, Matrix>>;

Copies copies_of(const Ranks& ranks, const Evidence& evidence, int node, const StageInfo& stage,
                 const std::vector<std::unique_ptr<Trace::Reader>>& readers) {
  const TensorKey key = evidence.key(node, stage.id);
  const std::vector<int> holders = ranks.holders(key);
  std::map<int64_t, int> holding;
  for (const int rank : holders) {
    for (const Columns& run : ranks.own(rank).share(stage.id).columns)
      holding[run.first] += run.count > 0 ? 1 : 0;
  }
  Copies copies;
  for (const int rank : holders) {
    const Share& share = ranks.own(rank).share(stage.id);
    if (std::ranges::none_of(share.columns, [&](const Columns& run) { return holding[run.first] > 1; }))
      continue;
    const Matrix own = reference::to_matrix(readers[rank]->read(key).view(), line_width(share.stage));
    // The rest of a cache's room may hold anything.
    const Index rows = stage.kind == StageKind::cache
                           ? std::min<Index>(own.rows(), evidence.history().length(node))
                           : own.rows();
    Index column = 0;
    for (const Columns& run : share.columns) {
      if (holding[run.first] > 1) copies[run.first][rank] = own.block(0, column, rows, run.count);
      column += run.count;
    }
  }
  return copies;
}

// Among the last rows, which both have.
Index count_differences(const Matrix& a, const Matrix& b) {
  const Index rows = std::min(a.rows(), b.rows());
  const auto ours = a.bottomRows(rows).array(), theirs = b.bottomRows(rows).array();
  return (ours != theirs && !(ours.isNaN() && theirs.isNaN())).count();
}

// Those that differ from a majority; without one, all.
std::vector<int> outvoted(const std::map<int, Matrix>& copies) {
  std::vector<int> all;
  for (const auto& [rank, own] : copies) {
    const auto agree = std::ranges::count_if(
        copies, [&values = own](const auto& other) { return count_differences(values, other.second) == 0; });
    if (2 * agree <= std::ssize(copies)) all.push_back(rank);
  }
  return all;
}

}  // namespace

Replicas compare_replicas(const Ranks& ranks, const Evidence& evidence) {
  Replicas found;
  std::vector<std::unique_ptr<Trace::Reader>> readers;
  readers.reserve(ranks.size());
  for (int rank = 0; rank < ranks.size(); ++rank) readers.push_back(ranks.own(rank).reader());
  for (const StageInfo& stage : evidence.schema.all()) {
    poll_interrupt();
    for (int n = 0; n < evidence.history().size(); ++n) {
      if (!evidence.has(n, stage.id) || ranks.is_sum(stage.id)) continue;
      for (const auto& [column, copies] : copies_of(ranks, evidence, n, stage, readers)) {
        const auto& [lowest, expected] = *copies.begin();
        for (const auto& [rank, own] : copies) {
          const Index differences = count_differences(expected, own);
          if (differences > 0 || own.rows() != expected.rows()) found.distinct.insert(rank);
          const FlowPlace place(evidence.history()[n].event, evidence.schema.order(stage.id));
          if (differences == 0 || (found.first && found.place <= place)) continue;
          const Index rows = std::min(own.rows(), expected.rows());
          found.place = place;
          found.first = locate(evidence.model, evidence.trace.header(), evidence.history()[n], stage.id);
          found.first->moment = n;
          found.first->ranks = outvoted(copies);
          found.first->message = fmt::format(
              "ranks {} and {} must hold the same {}, but {} of its {} values differ, by {:.2g} % in all; "
              "each is "
              "within noise of the reference. If this engine's ranks round differently on purpose, put "
              "\"replicas\": \"close\" in the mapping",
              lowest, rank, name_of(stage.id.stage), differences, rows * own.cols(),
              100 * (own.bottomRows(rows) - expected.bottomRows(rows)).norm() /
                  expected.bottomRows(rows).norm());
        }
      }
    }
  }
  return found;
}

}  // namespace firstdiff
