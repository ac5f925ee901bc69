#include "harness/judge/score.h"

#include <fmt/format.h>

#include <cmath>

namespace firstdiff {
namespace {

constexpr double kLoneElementFactor = 4;

Matrix rounded(DType type, Matrix values) {
  round_to(type, reference::elements(values));
  return values;
}

// The rows, as [first, end), that do nothing but copy traced values.
std::pair<Index, Index> copied_rows(const Case& c, const NodeRows& part) {
  const Evidence& evidence = *c.evidence;
  const StageInfo& stage = *part.check.stage;
  const Node& node = evidence.history()[part.node];
  if (node.kind == Node::replay) return {0, 0};
  // A wider copy may have been made from more bits than its source showed.
  const bool from_source =
      stage.source && evidence.has(part.node, *stage.source) &&
      holds(c.arithmetics.of(stage.source->stage).type, c.arithmetics.of(stage.id.stage).type);
  const bool from_parent = node.parent == kEmpty || evidence.has(node.parent, stage.id);
  Index kept = 0;  // rows from before this step
  if (stage.is_state() && node.kind == Node::copy) {
    kept = part.rows;
  } else if (stage.is_state() && stage.source) {
    kept = std::max<Index>(0, part.rows - node.rows());
  }
  return {from_parent ? 0 : kept, from_source ? part.rows : kept};
}

// A rollback may simply keep the first rows of a cache, and those have been judged.
bool is_truncated_cache(const Evidence& evidence, const NodeRows& part) {
  const StageInfo& stage = *part.check.stage;
  const Node& node = evidence.history()[part.node];
  return stage.kind == StageKind::cache && node.kind == Node::replay &&
         evidence.trace.header().events[node.event].op.kind == OpKind::rollback &&
         evidence.has(node.before, stage.id) &&
         read_state(evidence, node.before, stage).topRows(part.rows) == part.engine();
}

// These tests allow no noise, so any failure scores above the alarm.
void fail(Comparison& result, Comparison::Test test, std::string note) {
  result.test = test;
  result.score += kAlarm + 0.1;
  result.note = std::move(note);
}

}  // namespace

bool fits(DType type, const Matrix& values) { return rounded(type, values) == values; }

Matrix NodeRows::z() const {
  return variance().array().isFinite().select((engine() - exact()).array() / variance().array().sqrt(),
                                              std::nan(""));
}

std::vector<NodeRows> split_by_node(const Case& c, const Replay& replayed) {
  const auto segments = c.window.segments(c.evidence->history());
  std::vector<NodeRows> parts;
  for (const Check& check : replayed.checks) {
    if (!check.engine) continue;
    if (check.node != kEmpty) {
      if (check.exact.rows() > 0) parts.push_back({check, check.node, 0, check.exact.rows()});
      continue;
    }
    for (const auto& segment : segments) {
      if (segment.rows > 0) parts.push_back({check, segment.id, segment.first, segment.rows});
    }
  }
  return parts;
}

Comparison compare_noise(const Case& c, const NodeRows& part) {
  const Node& node = c.evidence->history()[part.node];
  Comparison result{part.node, node.step, node.seq, part.check.stage->id};
  const Matrix squares = part.z().cwiseAbs2();
  const Index head = part.check.stage->head_width();
  result.mean_square = squares.mean();
  if (std::isnan(result.mean_square)) {
    result.score = result.mean_square;
    return result;
  }
  const double worst_head =
      Matrix::Map(squares.data(), squares.size() / head, head).rowwise().mean().maxCoeff();
  result.score = std::max(std::sqrt(worst_head), std::sqrt(squares.maxCoeff()) / kLoneElementFactor);
  const double size = part.exact().squaredNorm();
  if (size > 0) result.sensitivity = kAlarm * std::sqrt(part.variance().sum() / size);
  return result;
}

Comparison compare(const Case& c, const NodeRows& part) {
  Comparison result = compare_noise(c, part);
  if (is_truncated_cache(*c.evidence, part)) result.score = 0;
  if (result.diverged()) return result;
  const StageInfo& stage = *part.check.stage;
  const DType type = c.arithmetics.of(stage.id.stage).type;

  const auto [first, end] = copied_rows(c, part);
  if (end > first) {
    const Index wrong = (rounded(type, part.engine().middleRows(first, end - first)).array() !=
                         rounded(type, part.exact().middleRows(first, end - first)).array())
                            .count();
    if (wrong > 0)
      fail(result, Comparison::copy, fmt::format("{} values that must be exact copies are not", wrong));
  }
  if (stage.kind == StageKind::accumulated && c.evidence->history()[part.node].rows() > 0) {
    for (const DType narrow : {DType::bf16, DType::f16}) {
      if (type != narrow && holds(type, narrow) && fits(narrow, part.engine()) &&
          !fits(narrow, part.exact())) {
        fail(result, Comparison::narrow,
             fmt::format("the state is declared {}, but every value of it fits {}", info(type).name,
                         info(narrow).name));
        break;
      }
    }
  }
  return result;
}

}  // namespace firstdiff
