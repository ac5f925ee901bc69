// Rivals for a cache or window that has real rows, but in the wrong place, or another position's.
#include <fmt/format.h>

#include <algorithm>

#include "core/text.h"
#include "harness/diagnose/state_rivals.h"
#include "harness/judge/quantiser.h"

namespace firstdiff {
namespace {

using reference::StateWritten;

constexpr double kRowMatch = 64;  // a row matches if its squared error is within this many variances

bool is_row(const reference::Block& row, const Check& check, Index position) {
  const double quantised = check.reach.size() > 0 ? check.reach.row(position).squaredNorm() : 0;
  return (row - check.replayed().row(position)).squaredNorm() <=
         kRowMatch * check.variance.row(position).sum() + quantised;
}

std::string displaced(Site site, Index shift) {
  return fmt::format("{} is written {} row{} {}", describe(site), std::abs(shift),
                     std::abs(shift) == 1 ? "" : "s", shift < 0 ? "early" : "late");
}

// Looks for the step's new rows elsewhere in the engine's cache, spare rows included.
bool propose_cache_offset(Rivals& rivals, Site site, const StageInfo& stage) {
  const NodeRows& target = rivals.target;
  const Index rows = rivals.span().rows, position = rivals.span().length(rivals.history()) - rows;
  if (rows == 0) return false;
  const Check& check = target.check;
  const Matrix whole =
      target.first > 0 ? *check.engine : read_state(*rivals.of.evidence, target.node, stage, true);
  const auto matches = [&](Index row, Index right) { return is_row(whole.row(row), check, right); };
  for (Index row = target.first; row < whole.rows(); ++row) {
    const Index shown = std::min<Index>(rows, whole.rows() - row);  // the rest fell off the trace's end
    Index found = 0;
    while (found < shown && matches(row + found, position + found)) ++found;
    if (found < shown || 2 * shown < rows || (row < check.exact.rows() && matches(row, row))) continue;
    const std::string message =
        fmt::format("{}: position {} is in row {}", displaced(site, row - position), position, row);
    rivals.add<StateWritten>(
        Cause::cache_offset, site, message,
        [row, position, id = target.node, engine = *check.engine,
         is_quantised = check.reach.size() > 0](StateWritten& w) {
          if (w.segment.id != id) return;
          const Matrix fresh = w.value.bottomRows(w.segment.rows);
          w.value.bottomRows(fresh.rows()) =
              engine.bottomRows(fresh.rows());  // never written, so anything may be there
          const Index visible = std::clamp<Index>(position + fresh.rows() - row, 0, fresh.rows());
          if (visible > 0) w.value.middleRows(row, visible) = fresh.topRows(visible);
          // An old row's place has no allowance for the quantiser, and these rows have been matched already.
          if (visible > 0 && is_quantised) w.value.middleRows(row, visible) = engine.middleRows(row, visible);
        });
    return true;
  }
  return false;
}

// In a ring that has wrapped round, a place that a step misses still has the row of one turn before.
bool propose_ring_misses(Rivals& rivals, Site site, const StageInfo& stage) {
  const Evidence& evidence = *rivals.of.evidence;
  const int id = rivals.target.node;
  const Node& node = evidence.history()[id];
  const Index size = evidence.has(id, stage.id) ? evidence.rows(id, stage.id) : 0, newest = node.length() - 1;
  if (stage.reach == 0 || node.rows() != 1 || size == 0 || newest < size) return false;
  const Check& check = rivals.target.check;
  const auto is_newest = [&](const auto& row) { return is_row(row, check, newest); };
  if (is_newest(check.engine->row(newest))) return false;
  const Matrix ring = read_state(evidence, id, stage, true).bottomRows(size);
  Index found = 0;
  while (found < size && !is_newest(ring.row(found))) ++found;
  Index overwritten = rivals.target.first;
  while (overwritten < newest && !is_newest(check.engine->row(overwritten))) ++overwritten;
  const Matrix matched =
      check.engine->middleRows(overwritten, check.reach.size() > 0 && overwritten < newest ? 1 : 0);
  rivals.add<StateWritten>(
      found < size ? Cause::cache_offset : Cause::state_not_written, site,
      found < size
          ? fmt::format("position {} is in row {} of {}'s ring, and its own place still has position {}",
                        newest, found, describe(site), newest - size)
          : fmt::format("{} is not written once its ring of {} rows is full", describe(site), size),
      [=](StateWritten& w) {
        if (w.segment.id != id) return;
        w.value.row(overwritten) = w.value.row(newest).eval();
        w.value.middleRows(overwritten, matched.rows()) = matched;
        w.value.row(newest) = w.value.row(newest - size);
      });
  return found < size;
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
  const bool rollback = evidence.is_rollback(node);
  if (history[node].kind != Node::eval && !rollback) return;
  int from = rollback ? history[node].before : node;
  while (from != kEmpty && history[from].kind != Node::eval) from = history[from].parent;
  if (!stage.source || !evidence.has(from, *stage.source) ||
      evidence.rows(from, *stage.source) < history[from].rows())
    return;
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
        fmt::format("{} is as it was after {}, not {}", describe(site), counted(length, "token"),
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
  for (int other = 0; other < history.size() && stage.source; ++other) {
    if (other == node || history[other].event != history[node].event || !evidence.has(other, *stage.source) ||
        evidence.rows(other, *stage.source) < history[other].rows())
      continue;
    Matrix rows =
        reference::to_matrix(evidence.trace.read(evidence.key(other, *stage.source)).view(), stage.width());
    if (const auto& quantiser = rivals.of.arithmetics.of(site.stage).cache)
      rows = quantised(*quantiser, rows);
    rivals.add<StateWritten>(
        Cause::state_leaked, site,
        fmt::format("sequence {} wrote its new rows into this {}", history[other].seq, describe(site)),
        [node, rows = std::move(rows), first = history[other].position](StateWritten& w) {
          const Index count = std::min(rows.rows(), w.value.rows() - first);
          if (w.segment.id == node && count > 0) w.value.middleRows(first, count) = rows.topRows(count);
        });
  }
}

}  // namespace

bool propose_misplaced_rows(Rivals& rivals, Site site, const StageInfo& stage) {
  if (stage.kind == StageKind::window) {
    propose_window_offsets(rivals, site, stage);
    propose_other_windows(rivals, site, stage);
  }
  if (stage.kind != StageKind::cache) return false;
  propose_foreign_rows(rivals, site, stage);
  return propose_cache_offset(rivals, site, stage) || propose_ring_misses(rivals, site, stage);
}

}  // namespace firstdiff
