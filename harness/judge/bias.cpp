#include "harness/judge/bias.h"

#include <fmt/format.h>

#include <cmath>

namespace firstdiff {
namespace {

constexpr size_t kMinSteps = 4;  // with fewer, the lanes' estimate of the noise is too rough

// A value that hardly changes is rounded the same way at every step. That is never more than the real
// rounding error, whose variance is about half of the modelled one, so half is not allowed to average out.
constexpr double kCoherentShare = 0.5;

}  // namespace

void BiasTest::add(const Evidence& evidence, const NodeRows& part, Comparison& result) {
  const Node& node = evidence.history()[part.node];
  if (part.check.stage->kind != StageKind::accumulated || evidence.phase(part.node) != Phase::decode ||
      !evidence.has(node.parent, result.id) || result.diverged()) {
    return;
  }
  if (!tokens_.insert(node.tokens[0]).second) return;  // a repeated token repeats its rounding errors

  const Eigen::ArrayXd projection = (part.engine() - part.exact()).cwiseProduct(part.exact()).rowwise().sum();
  const Eigen::ArrayXd noise = part.check.projected_variance.cwiseSqrt();
  sum_ += (noise > 0).select(projection / noise, 0).sum() / std::sqrt(static_cast<double>(noise.size()));
  relative_ += projection.sum() / part.exact().squaredNorm();

  const auto steps = static_cast<double>(tokens_.size());
  const double score = std::abs(sum_ / steps) / std::sqrt(kCoherentShare + (1 - kCoherentShare) / steps);
  if (tokens_.size() < kMinSteps || score <= result.score) return;
  result.score = score;
  result.test = Comparison::bias;
  result.note = fmt::format("over {} decode steps, each step has left the state {:.2g} % too {}",
                            tokens_.size(), 100 * std::abs(relative_ / steps), sum_ > 0 ? "large" : "small");
}

}  // namespace firstdiff
