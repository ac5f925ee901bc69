#include "harness/judge/sliding.h"

#include <algorithm>
#include <cmath>

#include "harness/judge/lane.h"

namespace firstdiff {
namespace {

// One cache of one node.
struct Held {
  Stage stage;
  const Matrix& stored;
  Matrix placed;  // by position; at first, the rows that are expected
  Index first;    // judged row

  // A ring is a trimmed cache that has been turned by some rows.
  auto stored_row(Index position, Index turn) const {
    const Index dropped = placed.rows() - stored.rows();
    return stored.row(dropped <= 0 ? position : (position - dropped + turn) % stored.rows());
  }
};

double misfit_of_turn(const std::vector<Held>& caches, Index turn) {
  double total = 0;
  for (const Held& cache : caches) {
    double error = 0;
    for (Index p = cache.first; p < cache.placed.rows(); ++p)
      error += (cache.stored_row(p, turn) - cache.placed.row(p)).squaredNorm();
    if (error != 0) total += error / cache.placed.bottomRows(cache.placed.rows() - cache.first).squaredNorm();
  }
  return std::isnan(total) ? HUGE_VAL : total;  // Rows that are out of use may hold NaN.
}

// Attention does not depend on the order of its rows, so any turn is right, if keys and values share it. Most
// rings hold position p in row p mod their size. Any other is found by where its newest row is.
Index best_turn(const std::vector<Held>& caches) {
  const Held& lead = caches.front();
  const Index size = lead.stored.rows(), length = lead.placed.rows();
  if (size == 0 || size >= length) return 0;
  Index newest = 0;
  (lead.stored.rowwise() - lead.placed.row(length - 1))
      .rowwise()
      .squaredNorm()
      .unaryExpr([](double distance) { return std::isnan(distance) ? HUGE_VAL : distance; })
      .minCoeff(&newest);
  Index best = 0;
  for (const Index turn : {length % size, (newest + 1) % size}) {
    // Where a bug has spoilt the rows, no turn fits, and a slightly better one means nothing.
    if (turn != best && misfit_of_turn(caches, turn) < misfit_of_turn(caches, best) / 2) best = turn;
  }
  return best;
}

}  // namespace

Index first_judged_row(const Evidence& evidence, int node, const StageInfo& cache) {
  if (cache.reach == 0) return 0;
  if (evidence.rows(node, cache.id) == 0 && lacking_rows(evidence, node, cache) > 0)
    return 0;  // so that an empty one is still judged
  const Node& at = evidence.history()[node];
  const int first_query = at.kind == Node::eval ? at.position : at.length();
  return std::max({0, at.length() - evidence.rows(node, cache.id), cache.first_seen(first_query)});
}

int lacking_rows(const Evidence& evidence, int node, const StageInfo& cache) {
  if (cache.reach == 0) return 0;
  const int length = evidence.history().length(node);
  return std::max(0, length - cache.first_seen(length) - evidence.rows(node, cache.id));
}

void place_sliding_caches(Case& c, const std::map<StateKey, Matrix>& stored) {
  if (stored.empty()) return;
  const Evidence& evidence = *c.evidence;
  const ReplayOptions options{.lanes = 0, .only = stored.begin()->first.second};
  const Router router(c, options);
  Exact exact(c, options);
  std::map<StateKey, Matrix> expected = run_lane(c, options, 0, exact, router.chooser()).untraced;

  for (const Span& span : c.window.spans) {
    const Node& node = evidence.history()[span.node];
    std::vector<Held> caches;
    for (auto each = stored.lower_bound({span.node, {}});
         each != stored.end() && each->first.first == span.node; ++each) {
      const Stage stage = each->first.second;
      Matrix rows = std::move(expected.at(each->first));
      if (const auto parent = c.states.find({node.parent, stage});
          parent != c.states.end() && !c.caches.contains(parent->first))
        rows.topRows(node.position) = parent->second->in(0).topRows(node.position);
      caches.push_back({stage, each->second, std::move(rows),
                        first_judged_row(evidence, span.node, evidence.schema.at({c.window.index, stage}))});
    }
    if (caches.empty()) continue;
    const Index turn = best_turn(caches);
    for (Held& cache : caches) {
      for (Index p = cache.first; p < cache.placed.rows(); ++p)
        cache.placed.row(p) = cache.stored_row(p, turn);
      c.states[{span.node, cache.stage}] = carry({std::move(cache.placed)});
    }
  }
}

}  // namespace firstdiff
