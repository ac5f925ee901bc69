#include "harness/judge/judge.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "harness/judge/bias.h"
#include "harness/judge/score.h"

namespace firstdiff {
namespace {

// Sixteen lanes misjudge σ by a factor of two about once in a thousand, so a score near the alarm, on
// either side, is taken again with more.
constexpr int kConfirmLanes = 96;
constexpr double kConfirmFrom = 0.6 * kAlarm, kConfirmTo = 4 * kAlarm;

class Sweep {
 public:
  Sweep(const Evidence& evidence, const Excuse& excuse)
      : evidence_(evidence),
        excuse_(excuse),
        last_use_(last_uses(evidence.history())),
        residuals_(evidence.history().size()) {}

  Judgement run() && {
    for (const Window& window : embed_windows(evidence_)) judge_window(window);
    for (int layer = 0; layer < std::ssize(evidence_.model.layers); ++layer) {
      bias_ = {};
      for (const Window& window : layer_windows(evidence_, layer)) judge_window(window);
    }
    for (const Window& window : head_windows(evidence_, false)) judge_window(window);
    for (auto& [order, comparison] : comparisons_) judgement_.comparisons.push_back(std::move(comparison));
    return std::move(judgement_);
  }

 private:
  using Order = std::tuple<int, int, int>;

  Order order_of(const Comparison& c) const {
    return {evidence_.history()[c.node].event, evidence_.table.order(c.id), c.seq};
  }

  static bool in_doubt(const Case& c, const Replay& replayed) {
    return std::ranges::any_of(split_by_node(c, replayed), [&](const NodeRows& part) {
      const double score = compare_noise(c, part).score;
      return score > kConfirmFrom && score < kConfirmTo;
    });
  }

  Case case_from(Window window, int node) const {
    std::erase_if(window.spans, [&](const Span& span) { return span.node < node; });
    return {evidence_, std::move(window), residuals_, states_};
  }

  void judge_window(const Window& window) {
    const Case c(evidence_, window, residuals_, states_);
    Replay replayed = replay(c);
    if (in_doubt(c, replayed)) replayed = replay(c, {.lanes = kConfirmLanes});
    states_.merge(replayed.states);

    std::optional<int> first_node;
    for (const NodeRows& part : split_by_node(c, replayed)) {
      Comparison result = compare(c, part);
      bias_.add(evidence_, part, result);
      if (result.diverged() && excuse_)
        result.waived = excuse_(result, [&] { return case_from(window, result.node); });
      const Order order = order_of(result);
      if (result.diverged() && (!first_ || order < *first_)) {
        first_ = order;
        first_node = result.node;
      }
      // The head may see one node in several windows.
      const auto [kept, fresh] = comparisons_.try_emplace(order, result);
      if (!fresh && !kept->second.diverged() && (result.diverged() || result.score > kept->second.score))
        kept->second = result;
    }
    if (first_node) judgement_.first_case = case_from(window, *first_node);
    if (window.part == Window::logits) check_choices(c, replayed.checks.back());

    for (size_t i = 0; i < replayed.outputs.size(); ++i)
      residuals_[window.spans[i].node] = replayed.outputs[i];
    std::erase_if(
        states_, [&](const auto& state) { return last_use_[state.first.first] <= window.spans.back().node; });
  }

  // Traced logits have been judged, so the token must be their best. Otherwise it must be within noise of
  // the replay's best, since a near-tie may go either way.
  void check_choices(const Case& c, const Check& logits) {
    const Matrix& values = logits.engine ? *logits.engine : logits.exact;
    for (const Choice& choice : evidence_.history().choices()) {
      Index row = 0;
      for (const Span& span : c.window.spans) {
        if (span.node == choice.node && choice.row >= span.first && choice.row < span.first + span.rows) {
          const Index at = row + choice.row - span.first;
          Index best = 0;
          const double gap = values.row(at).maxCoeff(&best) - values(at, choice.token);
          const double noise =
              logits.engine ? 0 : std::sqrt(logits.variance(at, best) + logits.variance(at, choice.token));
          if (!logits.engine) {
            const double share =
                kAlarm * std::sqrt(logits.variance.row(at).sum() / values.row(at).squaredNorm());
            judgement_.token_sensitivities.push_back(std::isnan(share) ? INFINITY : share);
          }
          if (gap > kAlarm * noise &&
              (!judgement_.wrong_token || choice.step < judgement_.wrong_token->step)) {
            judgement_.wrong_token = {
                choice.step, choice.seq, Cause::wrong_tokens,
                fmt::format(
                    "generate chose token {} after position {}, but token {} has a logit {:.3g} higher",
                    choice.token, evidence_.history()[choice.node].position + choice.row, best, gap)};
          }
        }
        row += span.rows;
      }
    }
  }

  const Evidence& evidence_;
  const Excuse& excuse_;
  std::vector<int> last_use_;
  std::vector<Residual> residuals_;  // by node
  States states_;                    // of the current layer
  BiasTest bias_;
  std::map<Order, Comparison> comparisons_;
  std::optional<Order> first_;
  Judgement judgement_;
};

}  // namespace

const Comparison* Judgement::first() const {
  const auto found = std::ranges::find_if(comparisons, &Comparison::diverged);
  return found == comparisons.end() ? nullptr : &*found;
}

Judgement judge(const Evidence& evidence, const Excuse& excuse) { return Sweep(evidence, excuse).run(); }

}  // namespace firstdiff
