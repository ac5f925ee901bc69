#include "harness/judge/ring.h"

#include <cmath>
#include <set>

#include "harness/judge/case.h"

namespace firstdiff {
namespace {

// The node that evaluated this one's last token, if the trace has what the cache took in there.
std::optional<int> writer_of(const Evidence& evidence, int node, const StageInfo& cache) {
  while (node != kEmpty && evidence.history()[node].rows() == 0) node = evidence.history()[node].parent;
  return cache.source && evidence.has(node, *cache.source) ? std::optional(node) : std::nullopt;
}

// The first step that goes on from this node, or from a copy of it, and whose traced cache keeps older rows.
std::optional<int> follower_of(const Evidence& evidence, int node, const StageInfo& cache) {
  std::set<int> copies{node};
  for (int n = node + 1, last = evidence.last_use(node); n <= last; ++n) {
    const Node& next = evidence.history()[n];
    if (!copies.contains(next.parent)) continue;
    if (next.kind == Node::eval && evidence.rows(n, cache.id) > next.rows()) return n;
    if (next.kind != Node::copy) continue;
    copies.insert(n);
    last = std::max(last, evidence.last_use(n));
  }
  return std::nullopt;
}

// Rows that are out of use may hold NaN.
double squared_distance(const reference::Block& a, const reference::Block& b) {
  const double distance = (a - b).squaredNorm();
  return std::isnan(distance) ? HUGE_VAL : distance;
}

// At turn t, the oldest position is in row t, and the newest in the row before it. Keys and values share it.
class TurnSearch {
 public:
  TurnSearch(const Evidence& evidence, int node, const StageInfo& lead)
      : size_(evidence.rows(node, lead.id)), length_(evidence.history().length(node)) {
    const std::optional<int> follower = follower_of(evidence, node, lead);
    if (follower) added_ = evidence.history()[*follower].rows();
    for (const StageInfo& cache : evidence.schema.layer(lead.id.layer)) {
      if (cache.reach == 0 || evidence.rows(node, cache.id) != size_) continue;
      Seen& seen = caches_.emplace_back(Seen{read_rows(evidence, node, cache, 0, size_)});
      if (const std::optional<int> writer = writer_of(evidence, node, cache)) {
        const StageInfo& source = evidence.schema.at(*cache.source);
        seen.newest = read_rows(evidence, *writer, source, evidence.rows(*writer, source.id) - 1, 1);
      }
      if (follower && evidence.rows(*follower, cache.id) > added_)
        seen.later = read_rows(evidence, *follower, cache, 0, evidence.rows(*follower, cache.id));
    }
  }

  // The newest row decides, so that a next step which writes the wrong row is not taken for another turn.
  // Where it leaves a choice, the rows that the next step keeps do. The usual turns go first among equals.
  Index best() const {
    std::vector<Index> turns{length_ % size_, 0};
    for (Index turn = 1; turn < size_; ++turn) turns.push_back(turn);
    const auto of_newest = [&](Index turn) { return misfit_of_newest(turn); };
    const double least = of_newest(std::ranges::min(turns, {}, of_newest));
    std::erase_if(turns, [&](Index turn) { return of_newest(turn) > 2 * least; });
    std::pair<Index, Index> best{0, PTRDIFF_MAX};  // with its misfit
    for (const Index turn : turns) {
      if (const Index misfit = misfit_of_kept(turn, best.second); misfit < best.second) best = {turn, misfit};
    }
    return best.first;
  }

 private:
  struct Seen {
    Matrix stored;
    Matrix newest, later;  // each is empty if the trace lacks it
  };

  // The stored row that is so many positions before the newest.
  static auto row_of(const Matrix& stored, Index turn, Index age) {
    return stored.middleRows((turn + stored.rows() - 1 - age) % stored.rows(), 1);
  }

  double misfit_of_newest(Index turn) const {
    double total = 0;
    for (const Seen& seen : caches_) {
      if (seen.newest.cols() == seen.stored.cols())
        total += squared_distance(row_of(seen.stored, turn, 0), seen.newest);
    }
    return total;
  }

  // How many of the rows that the next step must keep are not there, with its cache in the order of positions
  // or as the same ring.
  Index misfit_of_kept(Index turn, Index enough) const {
    Index in_order = 0, as_ring = 0;
    for (const auto& [stored, newest, later] : caches_) {
      const Index kept = std::min(size_, later.rows() - added_);
      for (Index age = 0; age < kept && std::min(in_order, as_ring) < enough; ++age) {
        const auto row = row_of(stored, turn, age);
        in_order += row != row_of(later, 0, added_ + age) ? 1 : 0;
        as_ring += row != row_of(later, turn + added_, added_ + age) ? 1 : 0;
      }
    }
    return std::min(in_order, as_ring);
  }

  Index size_, length_;
  Index added_ = 0;  // rows, by the next step
  std::vector<Seen> caches_;
};

}  // namespace

bool shows_turn(const Evidence& evidence, int node, const StageInfo& cache) {
  return writer_of(evidence, node, cache) || follower_of(evidence, node, cache);
}

Matrix read_start(const Evidence& evidence, int node, const StageInfo& state) {
  Matrix placed = read_state(evidence, node, state);
  const Index size = evidence.rows(node, state.id);
  if (state.reach == 0 || size == 0 || size >= placed.rows()) return placed;
  const Index turn = TurnSearch(evidence, node, state).best();
  const Matrix stored = placed.bottomRows(size);
  placed.bottomRows(size).topRows(size - turn) = stored.bottomRows(size - turn);
  placed.bottomRows(turn) = stored.topRows(turn);
  return placed;
}

}  // namespace firstdiff
