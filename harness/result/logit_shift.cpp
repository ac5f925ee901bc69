#include "harness/result/logit_shift.h"

#include <algorithm>
#include <cmath>

namespace firstdiff {

// With p = softmax(a): KL = Σ p (a - b) - log Σ e^a + log Σ e^b
LogitShift LogitShift::of(std::span<const double> actual, std::span<const double> expected) {
  if (std::ranges::equal(actual, expected)) return {};
  const auto best = std::ranges::max_element(expected) - expected.begin();
  const double a_top = expected[best], b_top = std::ranges::max(actual);
  double a_sum = 0, b_sum = 0, gap = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double x = expected[i] - a_top, y = actual[i] - b_top, weight = std::exp(x);
    a_sum += weight;
    // Where the two are close, four terms of e^(y - x) are exact to rounding, and save a call.
    const double d = y - x;
    b_sum += std::abs(d) < 1e-4 ? weight * (1 + d * (1 + d * (0.5 + d / 6))) : std::exp(y);
    if (weight != 0 || std::isfinite(expected[i])) gap -= weight * d;  // both may mask a token with -∞
  }
  const double kl = gap / a_sum + std::log(b_sum / a_sum);
  if (!std::isfinite(kl)) return {INFINITY, false};
  return {std::max(kl, 0.0), actual[best] == b_top};
}

double ImpactTally::Count::add(bool agrees) {
  agreeing += agrees ? 1 : 0;
  return static_cast<double>(agreeing) / ++rows;
}

void ImpactTally::add(int moment, LogitShift shift) {
  Moment& own = moments_[moment];
  Impact& impact = impact_ ? *impact_ : impact_.emplace();
  own.kl = std::max(own.kl.value_or(0), shift.kl);
  own.top1 = by_moment_[moment].add(shift.same_top);
  if (shift.kl > impact.max_kl)
    std::tie(impact.max_kl, impact.worst_step, impact.worst_seq) = std::tuple(shift.kl, own.step, own.seq);
  impact.top1_agreement = all_.add(shift.same_top);
  if (!shift.same_top && !impact.first_changed_step) impact.first_changed_step = own.step;
}

}  // namespace firstdiff
