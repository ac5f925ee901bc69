// Rivals in which an operation has the right formula and takes the wrong value: another tensor, another
// token's row, or another head's or channel's.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "harness/diagnose/rival.h"

namespace firstdiff {
namespace {

using reference::Product;
using reference::Result;
using reference::StateWritten;
using reference::Terms;

// Calls use(stage) for the activations of this width that the block has made before the site.
template <class Use>
void for_each_earlier(const Rivals& rivals, Site site, Index width, Use use) {
  const Schema& schema = rivals.of.evidence->schema;
  const StageInfo& own = rivals.stage(site);
  for (const StageInfo& other : schema.all()) {
    if (&other == &own) return;
    if (other.id.layer == own.id.layer && other.in_head == own.in_head && !other.is_state() &&
        other.width() == width)
      use(other);
  }
}

// `put` gives a T the other stage's value.
template <class T, class Put>
void propose_other(Rivals& rivals, Site site, Index width, const std::string& how, Put put) {
  const StageInfo& own = rivals.stage(site);
  for_each_earlier(rivals, site, width, [&](const StageInfo& other) {
    const Site from = other.id.stage;
    // A value on the way to the right one is that of another moment. Any other was taken from the wrong
    // place.
    Cause cause = rivals.of.evidence->schema.leads_to(other.id, own.id) ? Cause::update_order : Cause::layout;
    if (std::is_same_v<T, Result> && how.empty() && site.part.empty() &&
        std::ranges::count(own.inputs, other.id) > 0)
      cause = Cause::term_dropped;
    rivals
        .add<T>(cause, site,
                fmt::format("{} {} {}", describe(site), how.empty() ? "equals" : how, describe(from)),
                [=](T& subject, const LaneView& lane) {
                  if (const auto value = lane.notes.find(from); value != lane.notes.end())
                    put(subject, value->second, lane);
                })
        .watches = {from};
  });
}

void take(Matrix& place, const Matrix& value) {
  if (place.rows() == value.rows() && place.cols() == value.cols()) place = value;
}

void propose_other_tensors(Rivals& rivals, const Call& op) {
  const Index width = op.value.cols();
  // Only the chosen experts count, so their weights have rivals of their own.
  if (op.is_stage() && rivals.stage(op.site).chosen == 0) {
    propose_other<Result>(rivals, op.site, width, "",
                          [](Result& r, const Matrix& x, const LaneView&) { take(r.value, x); });
  }
  if (op.linear) {
    propose_other<Product>(rivals, op.site, op.linear->inputs(), "is computed from",
                           [](Product& p, const Matrix& x, const LaneView&) { take(p.input, x); });
  }
  if (op.norm) {
    propose_other<Result>(rivals, op.site, width, "is computed from",
                          [norm = *op.norm](Result& r, const Matrix& x, const LaneView& lane) {
                            take(r.value, normalised(lane, norm, x));
                          });
  }
  if (op.is_sum) {
    propose_other<Terms>(rivals, op.site, width, "has, as its first term,",
                         [](Terms& t, const Matrix& x, const LaneView&) { take(t.a, x); });
    propose_other<Terms>(rivals, op.site, width, "has, as its second term,",
                         [](Terms& t, const Matrix& x, const LaneView&) { take(t.b, x); });
  }
}

// A product or attention sums into its result, and a scratch buffer still holds an earlier tensor. The
// residual stream is no such tensor: a sum into that is a term that is added twice.
void propose_uncleared(Rivals& rivals, const Call& op) {
  const StageInfo& own = rivals.stage(op.site);
  const auto is_cache = [&](TensorId id) {
    return rivals.of.evidence->schema.at(id).kind == StageKind::cache;
  };
  if (!op.linear && std::ranges::none_of(own.inputs, is_cache)) return;
  for_each_earlier(rivals, op.site, op.value.cols(), [&](const StageInfo& other) {
    if (other.role == Role::residual || other.source) return;
    const Site from = other.id.stage;
    rivals
        .add<Result>(Cause::state_leaked, op.site,
                     fmt::format("{} has {} added to it; is its buffer cleared before the sum?",
                                 describe(op.site), describe(from)),
                     [from](Result& r, const LaneView& lane) {
                       const auto old = lane.notes.find(from);
                       if (old != lane.notes.end() && old->second.rows() == r.value.rows() &&
                           old->second.cols() == r.value.cols())
                         r.value += old->second;
                     })
        .watches = {from};
  });
}

// A cache or a window copies the step's rows of another tensor.
void propose_other_sources(Rivals& rivals, Site site) {
  if (!rivals.stage(site).source) return;
  const auto put = [](StateWritten& w, const Matrix& x, const LaneView&) {
    const Index rows = std::min(w.segment.rows, w.value.rows());
    w.value.bottomRows(rows) = x.middleRows(w.segment.first + w.segment.rows - rows, rows);
  };
  propose_other<StateWritten>(rivals, site, rivals.stage(site).width(), "is filled from", put);
  // A window is written before the operation that reads it has its result, so only a tap has that.
  for (const auto& [stage, value] : rivals.of.tapped) {
    const StageInfo& later = rivals.stage(stage);
    if (!rivals.of.has_every_row(stage) || later.width() != rivals.stage(site).width() ||
        std::ranges::count(later.inputs, rivals.stage(site).id) == 0)
      continue;
    rivals.add<StateWritten>(Cause::update_order, site,
                             fmt::format("{} is filled from {}", describe(site), name_of(stage)),
                             [put, &x = value](StateWritten& w, const LaneView& lane) {
                               if (w.segment.first + w.segment.rows <= x.rows()) put(w, x, lane);
                             });
  }
}

void propose_other_rows(Rivals& rivals, const Call& op) {
  const auto segments = rivals.of.window.segments(rivals.history());
  // `from` gives the row that row t of a step of n tokens is read from.
  const auto add = [&](const std::string& what, auto from) {
    rivals.add<Result>(Cause::wrong_row, op.site, fmt::format("in {} {}", describe(op.site), what),
                       [=](Result& r) {
                         const Matrix right = r.value;
                         for (const auto& s : segments) {
                           for (Index t = 0; t < s.rows && s.first + s.rows <= right.rows(); ++t)
                             r.value.row(s.first + t) = right.row(s.first + from(t, s.rows));
                         }
                       });
  };
  const Index rows = segments[0].rows;
  if (rows < 2 || op.value.rows() < rows) return;
  add("every token has the row of the step's first", [](Index, Index) { return 0; });
  add("every token has the row of the step's last", [](Index, Index n) { return n - 1; });
  add("each token has the row of the one before", [](Index t, Index) { return std::max<Index>(t - 1, 0); });
  add("each token has the row of the one before", [](Index t, Index n) { return (t + n - 1) % n; });
  add("each token has the row of the next", [](Index t, Index n) { return std::min(t + 1, n - 1); });
  add("each token has the row of the next", [](Index t, Index n) { return (t + 1) % n; });
  add("the step's rows are in reverse order", [](Index t, Index n) { return n - 1 - t; });
  for (Index tile = 2; tile < rows && tile <= kLargestTile; tile *= 2)
    add(fmt::format("every tile of {} tokens has the rows of the first", tile),
        [tile](Index t, Index) { return t % tile; });
}

// The engine's rows of a tensor in the other evals, nearest first.
std::vector<std::pair<int, Matrix>> rows_elsewhere(const Rivals& rivals, const StageInfo& stage) {
  constexpr int kMostNodes = 8;  // on either side
  constexpr Index kLastRows = 512;
  const Evidence& evidence = *rivals.of.evidence;
  const int node = rivals.target.node;
  std::vector<std::pair<int, Matrix>> found;
  for (int step = 1; step <= kMostNodes; ++step) {
    for (const int other : {node - step, node + step}) {
      if (other < 0 || other >= rivals.history().size() || !evidence.has(other, stage.id) ||
          rivals.history()[other].event > rivals.history()[node].event)
        continue;
      const Index rows = evidence.rows(other, stage.id), count = std::min(rows, kLastRows);
      found.emplace_back(other, read_rows(evidence, other, stage, rows - count, count));
    }
  }
  return found;
}

std::string name_of_token(const History& history, int node, Index rows_from_end) {
  return fmt::format("position {} of sequence {}", history.length(node) - rows_from_end, history[node].seq);
}

// A buffer that was not refilled, or the row of a neighbour in the batch.
void propose_stale_rows(Rivals& rivals, const Call& op) {
  if (op.site.part != kAsRead || op.value.rows() != 1) return;
  for (const auto& [other, rows] : rows_elsewhere(rivals, rivals.stage(op.site))) {
    rivals.add<Result>(
        Cause::wrong_row, op.site,
        fmt::format("{} has the row of {}", describe(op.site), name_of_token(rivals.history(), other, 1)),
        [row = Matrix(rows.bottomRows(1))](Result& r) { r.value.row(0) = row; });
  }
}

// The head often takes one row of a step, and may take the wrong one.
void propose_other_last_row(Rivals& rivals, const Call& op) {
  const Case& c = rivals.of;
  if (c.window.part < Window::final_norm || !op.norm || op.value.rows() != 1) return;
  const Carried& h = *c.inputs[0].h;
  const Index rows = rivals.history()[rivals.target.node].rows();
  for (const Index row : {Index{0}, rows - 2}) {
    if (row < h.first || row >= h.first + h.in(0).rows() || row == rivals.span().first) continue;
    rivals.add<Result>(
        Cause::wrong_row, op.site,
        "the head takes the row of " + name_of_token(rivals.history(), rivals.target.node, rows - row),
        [x = Matrix(h.in(0).row(row - h.first)), norm = *op.norm](Result& r, const LaneView& lane) {
          r.value.row(0) = normalised(lane, norm, x);
        });
  }
}

// Looks for each wrong row of the diverging tensor among its right ones, and among those of other steps.
void propose_found_rows(Rivals& rivals, Site site) {
  constexpr Index kMostCompared = Index{1} << 30;
  constexpr double kNearer = 0.05;  // a row that is found is this much nearer than its own, in squared error
  const NodeRows& target = rivals.target;
  const StageInfo& stage = *target.check.stage;
  // A window has too few rows for a match to prove anything.
  if (stage.kind == StageKind::accumulated || stage.kind == StageKind::window ||
      target.rows * target.exact().size() > kMostCompared)
    return;
  auto pools = stage.is_state() ? std::vector<std::pair<int, Matrix>>() : rows_elsewhere(rivals, stage);
  pools.emplace(pools.begin(), target.node, target.exact());
  const Index after = rivals.history()[target.node].rows() - rivals.span().end();
  std::map<Index, Index> own;  // by the row of the whole tensor: the one that it has
  std::map<Index, Matrix> foreign;
  std::string first;
  for (Index t = 0; t < target.rows; ++t) {
    const auto engine = target.engine().row(t);
    double least = kNearer * (engine - target.exact().row(t)).squaredNorm();
    if (!(least > kNearer * kAlarm * target.variance().row(t).sum())) continue;
    for (const auto& [node, pool] : pools) {
      Index row = 0;
      const double distance = (pool.rowwise() - engine).rowwise().squaredNorm().minCoeff(&row);
      if (!(distance < least)) continue;
      least = distance;
      if (node == target.node) {
        own[target.first + t] = target.first + row;
      } else {
        foreign[target.first + t] = pool.row(row);
      }
      if (first.empty()) {
        first = stage.is_state()
                    ? fmt::format("row {} holds what belongs in row {}", target.first + t, target.first + row)
                    : fmt::format("{} holds the result of {}",
                                  name_of_token(rivals.history(), target.node, after + target.rows - t),
                                  name_of_token(rivals.history(), node,
                                                (node == target.node ? after : 0) + pool.rows() - row));
      }
      break;
    }
    // A row that was written elsewhere leaves its own place empty.
    if (stage.is_state() && engine.isZero(0)) foreign[target.first + t] = engine;
  }
  if (first.empty()) return;
  const auto move = [own, foreign](Matrix& value) {
    const Matrix right = value;
    for (const auto& [row, from] : own) value.row(row) = right.row(from);
    for (const auto& [row, values] : foreign) value.row(row) = values;
  };
  const std::string message = fmt::format("in {}, {} (rows that are misplaced: {})", describe(site), first,
                                          own.size() + foreign.size());
  Rival& rival = stage.is_state() ? rivals.add<StateWritten>(Cause::cache_offset, site, message,
                                                             [move, id = target.node](StateWritten& w) {
                                                               if (w.segment.id == id) move(w.value);
                                                             })
                                  : rivals.add<Result>(Cause::wrong_row, site, message,
                                                       [move](Result& r) { move(r.value); });
  rival.loose = true;
}

// Each run of `size` channels takes the place of another: from(n, of how many).
template <class From>
void move_runs(Matrix& value, Index size, From from) {
  const Matrix right = value;
  const Index runs = value.cols() / size;
  for (Index n = 0; n < runs; ++n)
    value.middleCols(n * size, size) = right.middleCols(from(n, runs) * size, size);
}

template <class T>
void propose_other_runs(Rivals& rivals, Site site, Cause cause, const char* noun, Index size) {
  const auto add = [&](const char* what, auto from) {
    rivals.add<T>(cause, site, fmt::format("in {} each {} has {}", describe(site), noun, what),
                  [=](T& subject) { move_runs(subject.value, size, from); });
  };
  add("the next one's values", [](Index n, Index runs) { return (n + 1) % runs; });
  add("the previous one's values", [](Index n, Index runs) { return (n + runs - 1) % runs; });
  add("its neighbour's values", [](Index n, Index runs) { return std::min(n ^ 1, runs - 1); });
  add("the first one's values", [](Index, Index) { return 0; });
  add("the values of the one half a row away", [](Index n, Index runs) { return (n + runs / 2) % runs; });
}

void propose_other_heads(Rivals& rivals, const Call& op) {
  const StageInfo &stage = rivals.stage(op.site), &target = *rivals.target.check.stage;
  if (op.is_read && stage.kind == StageKind::cache && stage.head_width() < stage.width()) {
    propose_other_runs<reference::StateRead>(rivals, op.site, Cause::head_mapping, "head",
                                             stage.head_width());
    const size_t first = rivals.all.size();
    propose_other_runs<reference::StateRead>(rivals, op.site, Cause::head_mapping, "head",
                                             stage.head_width());
    for (Rival& rival : std::span(rivals.all).subspan(first)) {
      rival.site.reset();
      rival.message += ", and so in the other cache";
    }
  }
  if (op.value.cols() < 2 || !op.is_stage()) return;
  if (stage.head_width() < stage.width())
    propose_other_runs<Result>(rivals, op.site, Cause::head_mapping, "head", stage.head_width());
  const Index heads =
      target.kind == StageKind::accumulated ? target.rows : target.width() / target.head_width();
  const bool by_head = op.value.cols() == heads || stage.chosen > 0;
  propose_other_runs<Result>(rivals, op.site, by_head ? Cause::head_mapping : Cause::layout,
                             by_head ? "head" : "channel", 1);
}

// Reads a table's rows for other tokens than those asked for.
class OtherTokens : public Codec {
 public:
  OtherTokens(TensorView table, std::function<int64_t(int64_t)> token)
      : table_(std::move(table)), token_(std::move(token)) {}

  void decode(int64_t line, int64_t first, std::span<double> out) const override {
    table_.decode((token_(line) + table_.rows()) % table_.rows(), first, out);
  }

 private:
  TensorView table_;
  std::function<int64_t(int64_t)> token_;
};

void propose_other_tokens(Rivals& rivals, Site site) {
  const auto add = [&](const char* what, int64_t (*token)(int64_t)) {
    rivals.add<reference::Lookup>(
        Cause::wrong_row, site, fmt::format("{} looks up {}", describe(site), what),
        [token](reference::Lookup& l) {
          l.table = {l.table.dtype, l.table.shape, {}, std::make_shared<OtherTokens>(l.table, token)};
        });
  };
  add("each token's number plus 1", [](int64_t id) { return id + 1; });
  add("each token's number less 1", [](int64_t id) { return id - 1; });
  add("only the low 16 bits of each token's number", [](int64_t id) { return id & 0xffff; });
}

}  // namespace

void propose_operands(Rivals& rivals, const Call& op) {
  if (op.table) propose_other_tokens(rivals, op.site);
  if (op.is_written) propose_other_sources(rivals, op.site);
  if (rivals.is_in_target(op.site) && op.site.part.empty()) propose_found_rows(rivals, op.site);
  propose_other_heads(rivals, op);
  if (op.value.size() == 0) return;
  propose_other_tensors(rivals, op);
  propose_other_last_row(rivals, op);
  if (!op.is_stage()) return;
  propose_uncleared(rivals, op);
  propose_other_rows(rivals, op);
  propose_stale_rows(rivals, op);
}

}  // namespace firstdiff
