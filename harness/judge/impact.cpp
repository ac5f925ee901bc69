#include "harness/judge/impact.h"

#include <algorithm>
#include <cmath>

#include "core/interrupt.h"

namespace firstdiff {
namespace {

Eigen::ArrayXd log_softmax(const Eigen::ArrayXd& logits) {
  const Eigen::ArrayXd shifted = logits - logits.maxCoeff();
  return shifted - std::log(shifted.exp().sum());
}

struct Tally {
  Impact impact;
  int rows = 0, agreeing = 0;

  std::map<int, int> rows_of;  // by node

  void add(int node, Moment& moment, const Eigen::ArrayXd& reference, const Eigen::ArrayXd& engine) {
    const Eigen::ArrayXd p = log_softmax(reference);
    const bool finite = engine.allFinite();
    const double kl = finite ? (p.exp() * (p - log_softmax(engine))).sum() : INFINITY;
    if (kl > impact.max_kl)
      std::tie(impact.max_kl, impact.worst_step, impact.worst_seq) = std::tuple(kl, moment.step, moment.seq);
    Index best = 0;
    reference.maxCoeff(&best);
    const bool agrees = finite && engine[best] == engine.maxCoeff();
    if (!agrees && !impact.first_changed_step) impact.first_changed_step = moment.step;
    agreeing += agrees ? 1 : 0;
    impact.top1_agreement = static_cast<double>(agreeing) / ++rows;
    const int before = rows_of[node]++;
    moment.kl = std::max(moment.kl.value_or(0), kl);
    moment.top1 = (moment.top1.value_or(0) * before + (agrees ? 1 : 0)) / (before + 1);
  }
};

}  // namespace

std::optional<Impact> measure_impact(const Evidence& evidence, FreeRun& free_run,
                                     std::vector<Moment>& moments) {
  Tally tally;
  for (const Window& window : head_windows(evidence, free_run.writes())) {
    poll_interrupt();
    const Case c(evidence, {window});
    const Matrix expected = free_run.run(c);
    free_run.flush();
    if (!c.tapped.contains(Stage::logits)) continue;
    for (const reference::Segment& s : window.segments(evidence.history())) {
      for (Index t = s.first; t < s.first + s.rows; ++t)
        tally.add(s.id, moments[s.id], expected.row(t), c.tapped.at(Stage::logits).row(t));
    }
  }
  free_run.finish();
  return tally.rows > 0 ? std::optional(tally.impact) : std::nullopt;
}

}  // namespace firstdiff
