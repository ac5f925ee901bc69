// Rivals for what a step read from a state, and what it left there.
#include <fmt/format.h>

#include <algorithm>

#include "harness/diagnose/rival.h"

namespace firstdiff {
namespace {

using reference::elements;
using reference::StateRead;
using reference::StateWritten;

constexpr size_t kMaxOthers = 48;  // earlier states that are tried, latest first
constexpr double kRowMatch = 64;   // a row matches if its squared error is within this many variances

const StageInfo& stage_of(const Rivals& rivals, Site site) {
  return rivals.of.evidence->table.at({rivals.of.window.index, site.stage});
}

void overlay(Matrix& state, const Matrix& other, Index rows) {
  rows = std::min({rows, state.rows(), other.rows()});
  state.topRows(rows) = other.topRows(rows);
}

// Another point of the same story is stale. Anything else has leaked.
std::pair<Cause, std::string> relation(const History& history, int node, int other) {
  const Node &here = history[node], &there = history[other];
  const std::string when = fmt::format("after step {} ({} tokens)", there.step, there.length());
  if (history.descends_from(node, other)) return {Cause::state_stale, "its own earlier state, " + when};
  if (there.seq != here.seq)
    return {Cause::state_leaked, fmt::format("sequence {}'s state {}", there.seq, when)};
  const Tokens ours = history.tokens(node), theirs = history.tokens(other);
  if (here.kind == Node::replay || (here.position > 0 && !theirs.empty() && ours[0] == theirs[0])) {
    return {Cause::state_stale, "a state that was abandoned, " + when};
  }
  return {Cause::state_leaked, "the state that the slot's last user left " + when};
}

// use(node, state) for distinct traced states up to the target's own event.
template <class Use>
void for_each_other(const Rivals& rivals, const StageInfo& stage, Use use) {
  const Evidence& evidence = *rivals.of.evidence;
  const History& history = evidence.history();
  const int target = rivals.target.node;
  int last = target;
  while (last + 1 < history.size() && history[last + 1].event == history[target].event) ++last;
  std::vector<int> others;
  for (int n = last; n >= 0 && others.size() < kMaxOthers; --n) {
    if (n != target && history[n].kind != Node::copy && evidence.has(n, stage.id)) others.push_back(n);
  }
  for (auto n = others.rbegin(); n != others.rend(); ++n) use(*n, read_state(evidence, *n, stage));
}

template <class Access>
void propose_layouts(Rivals& rivals, Site site, const StageInfo& stage, const char* verb) {
  const auto add = [&](const char* what, auto change) {
    rivals.add<Access>(Cause::layout, site, fmt::format("{} is {} {}", describe(site), verb, what),
                       [change](Access& access) { change(access.value); });
  };
  for (const bool back : {false, true}) {
    const auto transpose = [back](std::span<double> values, Index a, Index b) {
      transpose_in_place(values, back ? b : a, back ? a : b);
    };
    if (stage.kind == StageKind::accumulated) {
      add("transposed, as [value, key]", [transpose, row = stage.row](Matrix& state) {
        for (auto head : state.rowwise()) transpose(elements(head), row[0], row[1]);
      });
    } else {
      add("with its rows and channels swapped",
          [transpose](Matrix& state) { transpose(elements(state), state.rows(), state.cols()); });
    }
  }
  if (stage.kind == StageKind::window)
    add("newest first", [](Matrix& state) { state.colwise().reverseInPlace(); });
  rivals.add_scale<Access>(site, fmt::format("{}, as it is {},", describe(site), verb),
                           [](Access& access) -> Matrix& { return access.value; });
  for (const DType type : {DType::bf16, DType::f16}) {
    rivals.add<Access>(
        Cause::precision, site,
        fmt::format("{} is {} as {}, which is not declared", describe(site), verb, info(type).name),
        [type](Access& access) { round_to(type, elements(access.value)); });
  }
}

std::string displaced(Site site, Index shift) {
  return fmt::format("{} is written {} row{} {}", describe(site), std::abs(shift),
                     std::abs(shift) == 1 ? "" : "s", shift < 0 ? "early" : "late");
}

// What a node's slot held before the step. No rows for an empty slot, and nothing if it is not known.
std::optional<Matrix> content_before(const Rivals& rivals, int node, const StageInfo& stage) {
  const Evidence& evidence = *rivals.of.evidence;
  const int old = evidence.history()[node].before;
  if (old == kEmpty) return Matrix(0, stage.width());
  if (evidence.has(old, stage.id)) return read_state(evidence, old, stage, true);
  const auto replayed = rivals.of.states.find({old, stage.id.stage});
  return replayed == rivals.of.states.end() ? std::nullopt : std::optional(replayed->second->in(0));
}

// Looks for the step's new rows elsewhere in the engine's cache, spare rows included.
bool propose_cache_offset(Rivals& rivals, Site site, const StageInfo& stage) {
  const NodeRows& target = rivals.target;
  const Node& node = rivals.of.evidence->history()[target.node];
  if (node.rows() == 0) return false;
  const Matrix whole = read_state(*rivals.of.evidence, target.node, stage, true);
  const Index position = node.position;
  const auto matches = [&](Index row, Index right) {
    return (whole.row(row) - target.exact().row(right)).squaredNorm() <=
           kRowMatch * target.variance().row(right).sum();
  };
  for (Index row = 0; row < whole.rows(); ++row) {
    const Index shown =
        std::min<Index>(node.rows(), whole.rows() - row);  // the rest fell off the trace's end
    Index found = 0;
    while (found < shown && matches(row + found, position + found)) ++found;
    if (found < shown || 2 * shown < node.rows() || (row < target.rows && matches(row, row))) continue;
    const std::string message =
        fmt::format("{}: position {} is in row {}", displaced(site, row - position), position, row);
    rivals.add<StateWritten>(
        Cause::cache_offset, site, message,
        [row, position, id = target.node, engine = Matrix(target.engine())](StateWritten& w) {
          if (w.segment.id != id) return;
          const Matrix fresh = w.value.bottomRows(w.segment.rows);
          w.value.bottomRows(fresh.rows()) =
              engine.bottomRows(fresh.rows());  // never written, so anything may be there
          const Index visible = std::clamp<Index>(position + fresh.rows() - row, 0, fresh.rows());
          if (visible > 0) w.value.middleRows(row, visible) = fresh.topRows(visible);
        });
    return true;
  }
  return false;
}

// The rows that a shifted write misses are zero, or as they were, or have wrapped round.
void propose_window_offsets(Rivals& rivals, Site site, const StageInfo& stage) {
  const Index rows = stage.rows;
  Matrix old = Matrix::Zero(rows, stage.width());
  if (const auto before = content_before(rivals, rivals.target.node, stage)) overlay(old, *before, rows);
  for (Index shift = 1 - rows; shift < rows; ++shift) {
    for (const int missed : {0, 1, 2}) {
      if (shift == 0) continue;
      rivals.add<StateWritten>(Cause::cache_offset, site, displaced(site, shift),
                               [=, id = rivals.target.node](StateWritten& w) {
                                 if (w.segment.id != id) return;
                                 const Matrix right = w.value;
                                 for (Index row = 0; row < rows; ++row) {
                                   const Index from = row - shift;
                                   if (missed == 2 || (from >= 0 && from < rows)) {
                                     w.value.row(row) = right.row((from + rows) % rows);
                                   } else {
                                     w.value.row(row) = missed * old.row(row);
                                   }
                                 }
                               });
    }
  }
}

// A window copies a few rows of its source, so it can be worked out for positions at which no step ended.
void propose_other_windows(Rivals& rivals, Site site, const StageInfo& stage) {
  const Evidence& evidence = *rivals.of.evidence;
  const History& history = evidence.history();
  const int node = rivals.target.node;
  // After any other operation, the slot's earlier tokens may be another sequence's.
  const bool rollback = history[node].kind == Node::replay &&
                        evidence.trace.header().events[history[node].event].op.kind == OpKind::rollback;
  if (history[node].kind != Node::eval && !rollback) return;
  int from = rollback ? history[node].before : node;
  while (from != kEmpty && history[from].kind != Node::eval) from = history[from].parent;
  if (!evidence.has(from, *stage.source)) return;
  const Matrix source =
      reference::to_matrix(evidence.trace.read(evidence.key(from, *stage.source)).view(), stage.width());
  const int parent = history[from].parent;
  const Matrix past = evidence.has(parent, stage.id)
                          ? read_state(evidence, parent, stage)
                          : Matrix::Zero(parent == kEmpty ? stage.rows : 0, stage.width());
  Matrix rows(past.rows() + source.rows(), stage.width());
  rows.topRows(past.rows()) = past;
  rows.bottomRows(source.rows()) = source;
  for (Index end = stage.rows; end <= rows.rows(); ++end) {
    const Index length = history[from].position + end - past.rows();
    if (length == 0 || length == history[node].length() || std::min(end, rows.rows() - end) > kLargestTile)
      continue;
    rivals.add<StateWritten>(
        Cause::state_stale, site,
        fmt::format("{} is as it was after {} tokens, not {}", describe(site), length,
                    history[node].length()),
        [node, window = Matrix(rows.middleRows(end - stage.rows, stage.rows))](StateWritten& w) {
          if (w.segment.id == node) w.value = window;
        });
  }
}

// Another sequence in the same event may have written its new rows here.
void propose_foreign_rows(Rivals& rivals, Site site, const StageInfo& stage) {
  const Evidence& evidence = *rivals.of.evidence;
  const History& history = evidence.history();
  const int node = rivals.target.node;
  for (int other = 0; other < history.size(); ++other) {
    if (other == node || history[other].event != history[node].event || !evidence.has(other, *stage.source))
      continue;
    Matrix rows =
        reference::to_matrix(evidence.trace.read(evidence.key(other, *stage.source)).view(), stage.width());
    rivals.add<StateWritten>(
        Cause::state_leaked, site,
        fmt::format("sequence {} wrote its new rows into this {}", history[other].seq, describe(site)),
        [node, rows = std::move(rows), first = history[other].position](StateWritten& w) {
          const Index count = std::min(rows.rows(), w.value.rows() - first);
          if (w.segment.id == node && count > 0) w.value.middleRows(first, count) = rows.topRows(count);
        });
  }
}

void propose_not_written(Rivals& rivals, Site site, const StageInfo& stage) {
  const Evidence& evidence = *rivals.of.evidence;
  const Node& target = evidence.history()[rivals.target.node];
  const OpKind op = evidence.trace.header().events[target.event].op.kind;
  if (op == OpKind::rollback && stage.kind == StageKind::cache) return;  // leaving its rows alone is right
  std::map<int, Matrix> before;                                          // by node
  for (const Span& span : rivals.of.window.spans) {
    if (auto content = content_before(rivals, span.node, stage)) before[span.node] = *std::move(content);
  }
  const bool reset = op == OpKind::reset && target.length() == 0;
  rivals.add<StateWritten>(
      reset ? Cause::state_leaked : Cause::state_not_written, site,
      describe(site) + (reset ? " was not cleared: it still has the state of the slot's last user"
                              : " was not written: it still has its content from before the step"),
      [before](StateWritten& w) {
        if (!before.contains(w.segment.id)) return;
        w.value.setZero();
        overlay(w.value, before.at(w.segment.id), w.value.rows());
      });
}

}  // namespace

void propose(Rivals& rivals, Site site, const reference::Decay& decay) {
  const auto segments = rivals.of.window.segments(rivals.of.evidence->history());
  for (Index chunk = 2; chunk < decay.value.rows(); chunk *= 2) {
    rivals.add<reference::Decay>(
        Cause::state_not_read, site,
        fmt::format("each chunk of {} tokens after the first starts from a zero state", chunk),
        [=](reference::Decay& d) {
          for (const auto& s : segments) {
            for (Index t = chunk; t < s.rows && s.first + t < d.value.rows(); t += chunk)
              d.value.row(s.first + t).setZero();
          }
        });
  }
}

void propose(Rivals& rivals, Site site, const StateRead& read) {
  const Evidence& evidence = *rivals.of.evidence;
  const StageInfo& stage = stage_of(rivals, site);
  const int node = rivals.target.node, parent = evidence.history()[node].parent;
  const Index past = stage.kind == StageKind::cache ? read.segment.position : stage.rows;

  const auto forget = [cache = stage.kind == StageKind::cache](StateRead& r) {
    r.value.topRows(cache ? r.segment.position : r.value.rows()).setZero();
  };
  const bool stored = evidence.has(parent, stage.id);
  const std::string from_zero = fmt::format("the step starts from a zero {}", describe(site));
  rivals.add<StateRead>(Cause::state_not_read, site,
                        from_zero + (stored ? ", though the stored one is right" : ""), forget);
  if (!stored)
    rivals.add<StateRead>(Cause::state_not_written, site, from_zero, forget);  // only a tap on it could tell

  const auto reads = [&](Cause cause, const std::string& message, Matrix other) {
    rivals.add<StateRead>(cause, site, message, [node, past, other = std::move(other)](StateRead& r) {
      if (r.segment.id == node) overlay(r.value, other, past);
    });
  };
  for_each_other(rivals, stage, [&](int other, Matrix state) {
    const auto [cause, what] = relation(evidence.history(), node, other);
    if (other != parent)
      reads(cause, fmt::format("in place of {}, the step reads {}", describe(site), what), std::move(state));
  });
  if (stage.kind != StageKind::cache && evidence.has(node, stage.id) && rivals.target.check.stage != &stage) {
    reads(Cause::update_order, describe(site) + " is overwritten before it is read",
          read_state(evidence, node, stage));
  }
  propose_layouts<StateRead>(rivals, site, stage, "read");
}

void propose(Rivals& rivals, Site site, const StateWritten&) {
  const StageInfo& stage = stage_of(rivals, site);
  if (rivals.target.check.stage != &stage) return;
  if (stage.kind == StageKind::window) {
    propose_window_offsets(rivals, site, stage);
    propose_other_windows(rivals, site, stage);
  }
  if (stage.kind == StageKind::cache) propose_foreign_rows(rivals, site, stage);
  if (stage.kind != StageKind::cache || !propose_cache_offset(rivals, site, stage))
    propose_not_written(rivals, site, stage);

  const int node = rivals.target.node;
  for_each_other(rivals, stage, [&](int other, Matrix state) {
    const auto [cause, what] = relation(rivals.of.evidence->history(), node, other);
    rivals.add<StateWritten>(cause, site, fmt::format("{} equals {}", describe(site), what),
                             [node, state = std::move(state)](StateWritten& w) {
                               if (w.segment.id == node) overlay(w.value, state, w.value.rows());
                             });
  });
  propose_layouts<StateWritten>(rivals, site, stage, "stored");
}

}  // namespace firstdiff
