#include "harness/judge/score.h"

#include <fmt/format.h>

#include <cmath>

#include "core/simd.h"
#include "core/text.h"
#include "harness/judge/sliding.h"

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
      evidence.rows(part.node, *stage.source) >=
          (stage.is_state() ? node.rows() : evidence.rows(part.node, stage.id)) &&
      !evidence.trace.is_sum(*stage.source) && !evidence.trace.is_sum(stage.id) &&
      holds(c.arithmetics.of(stage.source->stage).type, c.arithmetics.of(stage.id.stage).type);
  const bool from_parent = node.parent == kEmpty || evidence.has(node.parent, stage.id);
  Index kept = 0;  // rows from before this step
  if (stage.is_state() && node.kind == Node::copy) {
    kept = part.rows;
  } else if (stage.is_state() && stage.source) {
    kept = std::max<Index>(0, part.rows - c.window.span_of(part.node).end());
  }
  return {from_parent ? 0 : kept, from_source ? part.rows : kept};
}

// Sums over a tensor, whose z is (engine - exact) / σ.
struct ZSums {
  double z2 = 0, worst_z2 = 0, worst_head_z2 = 0, variance = 0, exact2 = 0;
};

FIRSTDIFF_ALSO_AVX512 ZSums sum_heads(std::span<const double> engine, const double* exact,
                                      const double* variance, size_t head) {
  ZSums all;
  for (size_t first = 0; first < engine.size(); first += head) {
    double z2 = 0, worst = 0, variances = 0, exact2 = 0;
#pragma omp simd reduction(+ : z2, variances, exact2) reduction(max : worst)
    for (size_t i = first; i < first + head; ++i) {
      const double error = engine[i] - exact[i], each = error * error / variance[i];
      z2 += each;
      worst = each > worst ? each : worst;
      variances += variance[i];
      exact2 += exact[i] * exact[i];
    }
    all = {all.z2 + z2, std::max(all.worst_z2, worst), std::max(all.worst_head_z2, z2),
           all.variance + variances, all.exact2 + exact2};
  }
  return all;
}

// An error of a quarter of its reach takes an eighth of a quantiser's values out of bounds. Nothing can be
// seen in what it clips.
double hidden_by_quantiser(const NodeRows& part) {
  const Eigen::ArrayXXd reach = part.check.reach.middleRows(part.first, part.rows);
  const Eigen::ArrayXXd source = part.check.unquantised.middleRows(part.first, part.rows);
  const Eigen::ArrayXXd clipped = ((part.exact().array() - source).abs() - reach).max(0);
  const double squares = (reach > 0).select(source.square(), 0).sum();
  return squares > 0 ? std::sqrt((reach / 4 + clipped).square().sum() / squares) : 0;
}

// Quantised weights and inputs widen a product's noise, but most of that averages out of a factor that all of
// a token's outputs share.
double common_factor_score(const NodeRows& part) {
  double worst = 0;
  for (Index t = 0; t < part.rows; ++t) {
    const Eigen::RowVectorXd weighted = part.exact().row(t).cwiseQuotient(part.variance().row(t));
    const double weight = weighted.dot(part.exact().row(t));
    const double factor = weighted.dot(part.engine().row(t) - part.exact().row(t)) / weight;
    worst = std::fmax(worst,
                      std::abs(factor) / std::sqrt(part.check.factor_variance[part.first + t] + 1 / weight));
  }
  return worst;
}

// These tests allow no noise, so any failure scores above the alarm.
void fail(Comparison& result, Comparison::Test test, std::string note) {
  result.test = test;
  result.score += kAlarm + 0.1;
  result.note = std::move(note);
}

}  // namespace

bool fits(DType type, const reference::Block& values) {
  for (Index row = 0; row < values.rows(); ++row) {
    if (rounded(type, values.row(row)) != values.row(row)) return false;
  }
  return true;
}

bool is_truncated_cache(const Evidence& evidence, const NodeRows& part) {
  const StageInfo& stage = *part.check.stage;
  const Node& node = evidence.history()[part.node];
  return stage.kind == StageKind::cache && evidence.is_rollback(part.node) &&
         evidence.has(node.before, stage.id) &&
         // Older rows may have been anything.
         part.position() >= first_judged_row(evidence, node.before, stage) &&
         (is_whole_cache(evidence, node.before, stage)
              ? read_rows(evidence, node.before, stage, part.position(), part.rows)
              : Matrix(read_state(evidence, node.before, stage).middleRows(part.position(), part.rows))) ==
             part.engine();
}

Matrix NodeRows::z() const {
  return variance().array().isFinite().select((engine() - exact()).array() / variance().array().sqrt(),
                                              std::nan(""));
}

std::vector<NodeRows> split_by_node(const Case& c, const Check& check) {
  std::vector<NodeRows> parts;
  if (!check.engine) return parts;
  if (check.node != kEmpty) {
    if (check.offset > 0) return {{check, check.node, 0, check.exact.rows()}};
    const Index first = first_judged_row(*c.evidence, check.node, *check.stage);
    if (check.exact.rows() > first) parts.push_back({check, check.node, first, check.exact.rows() - first});
    return parts;
  }
  for (const auto& segment : c.window.segments(c.evidence->history())) {
    if (segment.rows > 0) parts.push_back({check, segment.id, segment.first, segment.rows});
  }
  return parts;
}

std::vector<NodeRows> split_by_node(const Case& c, const Replay& replayed) {
  std::vector<NodeRows> parts;
  for (const Check& check : replayed.checks) {
    for (const NodeRows& part : split_by_node(c, check)) parts.push_back(part);
  }
  return parts;
}

Comparison compare_noise(const Case& c, const NodeRows& part) {
  const Node& node = c.evidence->history()[part.node];
  Comparison result{part.node, node.step, node.seq, part.check.stage->id};
  if (part.rows == 0) return result;  // a cache that is known to be as it was
  const auto engine = reference::elements(part.engine());
  const Index head = part.check.stage->head_width();
  const ZSums sums = sum_heads(engine, part.exact().data(), part.variance().data(), head);
  if (std::isnan(sums.z2) || !std::isfinite(sums.variance)) {
    result.score = result.mean_square = NAN;
    return result;
  }
  const Index seen = c.window.has_last_only(result.id.stage) ? part.check.stage->width() : std::ssize(engine);
  result.mean_square = sums.z2 / static_cast<double>(seen);
  result.score = std::max(std::sqrt(sums.worst_head_z2 / static_cast<double>(head)),
                          std::sqrt(sums.worst_z2) / kLoneElementFactor);
  if (part.check.factor_variance.size() > 0) result.score = std::max(result.score, common_factor_score(part));
  if (sums.exact2 > 0) result.sensitivity = kAlarm * std::sqrt(sums.variance / sums.exact2);
  if (part.check.reach.size() > 0) result.sensitivity += hidden_by_quantiser(part);
  return result;
}

void apply_exact_rules(const Case& c, const NodeRows& part, Comparison& result) {
  result.errors = ErrorSums::of(reference::elements(part.engine()), reference::elements(part.exact()));
  if (result.diverged()) return;
  const StageInfo& stage = *part.check.stage;
  const DType type = c.arithmetics.of(stage.id.stage).type;

  const auto misrouted = part.check.wrong_choices.lower_bound(part.first);
  if (misrouted != part.check.wrong_choices.end() && misrouted->first < part.first + part.rows) {
    const Index position =
        c.window.span_of(part.node).length(c.evidence->history()) - part.rows + misrouted->first - part.first;
    fail(result, Comparison::choice, fmt::format("at position {}, {}", position, misrouted->second));
  }
  if (const int lacking = lacking_rows(*c.evidence, part.node, stage); lacking > 0) {
    const int rows = c.evidence->rows(part.node, stage.id);
    fail(result, Comparison::dropped,
         fmt::format("{} keeps {} positions, but the next token sees {} before its own",
                     name_of(stage.id.stage), rows, rows + lacking));
  }
  const auto [first, end] = copied_rows(c, part);
  if (end > first && result.errors.max_abs != 0) {
    const Index wrong = (rounded(type, part.engine().middleRows(first, end - first)).array() !=
                         rounded(type, part.exact().middleRows(first, end - first)).array())
                            .count();
    if (wrong > 0)
      fail(result, Comparison::copy,
           counted(wrong, "value", "that must be an exact copy is not", "that must be exact copies are not"));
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
}

}  // namespace firstdiff
