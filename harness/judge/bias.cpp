#include "harness/judge/bias.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace firstdiff {
namespace {

constexpr size_t kMinSteps = 4;  // with fewer, the lanes' estimate of the noise is too rough

// A value that hardly changes is rounded the same way at every step. That is never more than the real
// rounding error, whose variance is about half of the modelled one, so half is not allowed to average out.
constexpr double kCoherentShare = 0.5;

constexpr double kLaneDoubt = 2;  // sixteen lanes overstate a variance by more than this once in a hundred

}  // namespace

Lean lean_of(const NodeRows& part) {
  if (part.check.stage->kind != StageKind::accumulated) return {};
  Lean lean;
  double size = 0;
  Eigen::VectorXd by_lane = Eigen::VectorXd::Zero(part.check.projections.rows());
  for (Index head = 0; head < part.rows; ++head) {
    const auto exact = part.check.exact.row(head);
    const double projection = (part.check.engine->row(head) - exact).dot(exact);
    const double variance = part.check.projected_variance[head];
    if (variance > 0) lean.in_noise += projection / std::sqrt(variance);
    if (variance > 0 && by_lane.size() > 0) by_lane += part.check.projections.col(head) / std::sqrt(variance);
    lean.relative += projection;
    size += exact.squaredNorm();
  }
  // The sum's variance is the number of heads if their errors are independent. But they share some, such as
  // the bias of exp, and the same sum in each lane shows how much.
  const double in_lanes = by_lane.size() > 0 ? by_lane.cwiseAbs2().mean() : 0;
  lean.in_noise /= std::sqrt(std::max(static_cast<double>(part.rows), in_lanes / kLaneDoubt));
  lean.relative /= size;
  return lean;
}

void BiasTest::add(const Evidence& evidence, const NodeRows& part, Comparison& result) {
  const Node& node = evidence.history()[part.node];
  if (part.check.stage->kind != StageKind::accumulated || evidence.phase(part.node) != Phase::decode ||
      !evidence.has(node.parent, result.id) || result.diverged()) {
    return;
  }
  if (!tokens_.insert(node.tokens[0]).second) return;  // a repeated token repeats its rounding errors

  const Lean lean = lean_of(part);
  sum_ += lean.in_noise;
  relative_ += lean.relative;

  const auto steps = static_cast<double>(tokens_.size());
  const double score = std::abs(sum_ / steps) / std::sqrt(kCoherentShare + (1 - kCoherentShare) / steps);
  if (tokens_.size() < kMinSteps || score <= result.score) return;
  result.score = score;
  result.test = Comparison::bias;
  result.note = fmt::format("over {} decode steps, each step has left the state {:.2g} % too {}",
                            tokens_.size(), 100 * std::abs(relative_ / steps), sum_ > 0 ? "large" : "small");
}

}  // namespace firstdiff
