#include "harness/judge/judge.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/interrupt.h"
#include "harness/judge/bias.h"
#include "harness/judge/heap.h"
#include "harness/judge/pooled.h"
#include "reference/linalg/parallel.h"

namespace firstdiff {
namespace {

using reference::elements;
using reference::parallel_for;

// Sixteen lanes misjudge σ by a factor of two about once in a thousand, so a score near the alarm, on
// either side, is taken again with more.
constexpr int kConfirmLanes = 96;
constexpr double kConfirmFrom = 0.6 * kAlarm, kConfirmTo = 4 * kAlarm;

// Whether a check passes beyond doubt, even if its variance should grow no further.
bool is_settled(const Case& c, const Check& check) {
  return check.engine && std::ranges::all_of(split_by_node(c, check), [&](const NodeRows& part) {
           return compare_noise(c, part).score <= kConfirmFrom &&
                  !(c.evidence->phase(part.node) == Phase::decode &&
                    std::abs(lean_of(part).in_noise) > kConfirmFrom);
         });
}

// A window's replay, and how each of its tensors compares.
struct Scored {
  Replay replayed;
  std::vector<NodeRows> parts;
  std::vector<Comparison> results;

  Scored(const Case& c, const ReplayOptions& options)
      : replayed(replay(c, options)), parts(split_by_node(c, replayed)), results(parts.size()) {
    parallel_for(std::ssize(parts), [&](Index i) { results[i] = compare_noise(c, parts[i]); });
  }
  bool in_doubt() const {
    return std::ranges::any_of(
        results, [](const Comparison& c) { return c.score > kConfirmFrom && c.score < kConfirmTo; });
  }
};

Detail detail_of(const Evidence& evidence, const Case& c, const NodeRows& part) {
  const StageInfo& stage = *part.check.stage;
  const Node& node = evidence.history()[part.node];
  const auto span = std::ranges::find(c.window.spans, part.node, &Span::node);
  Detail detail =
      Detail::of({elements(part.engine()), elements(part.exact()), elements(part.variance()), stage.width(),
                  stage.head_width(), stage.is_state() ? part.first : node.position + span->first});
  if (stage.kind == StageKind::cache && node.kind == Node::eval &&
      (stage.reach == 0 || evidence.rows(part.node, stage.id) >= node.length()) &&
      (node.before == kEmpty || evidence.has(node.before, stage.id))) {
    const Matrix before = node.before == kEmpty ? Matrix() : read_state(evidence, node.before, stage, true);
    const Matrix after = read_state(evidence, part.node, stage, true);
    detail.cache =
        cache_rows(elements(before), elements(after), stage.width(), {node.position, node.length()});
  }
  return detail;
}

class Sweep {
 public:
  Sweep(const Evidence& evidence, const JudgeOptions& options)
      : evidence_(evidence),
        options_(options),
        last_use_(last_uses(evidence.history())),
        residuals_(evidence.history().size()) {}

  Judgement run() && {
    HeapTrimmer heap;
    for (const Window& window : embed_windows(evidence_)) judge_window(window, options_.free_run);
    for (int layer = 0; layer < evidence_.schema.layers(); ++layer) {
      if (options_.progress)
        options_.progress(fmt::format("judging layer {} of {}", layer + 1, evidence_.schema.layers()));
      bias_ = {};
      for (const Window& window : layer_windows(evidence_, layer, !options_.no_shortcuts)) {
        if (!judge_window(window, options_.free_run)) {
          for (const Window& part : without_joins(evidence_, window)) judge_window(part, nullptr);
        }
        heap.after_window();
      }
    }
    heap.trim();  // the logits are too large for those pages
    for (const Window& window : head_windows(evidence_, false)) judge_window(window, nullptr);
    for (auto& [order, comparison] : comparisons_) judgement_.comparisons.push_back(std::move(comparison));
    judgement_.details = std::move(details_).take();
    return std::move(judgement_);
  }

 private:
  using Order = std::tuple<int, int, int>;

  Order order_of(const Comparison& c) const {
    return {evidence_.history()[c.node].event, evidence_.schema.order(c.id), c.seq};
  }

  Scene scene_from(Window window, int node) const {
    std::erase_if(window.spans, [&](const Span& span) { return span.node < node; });
    return Scene::of(evidence_, std::move(window), residuals_, states_);
  }

  std::unique_ptr<Scored> score(const Case& c) const {
    ReplayOptions quick;
    if (!options_.no_shortcuts) quick.enough = [&](const Check& check) { return is_settled(c, check); };
    auto scored = std::make_unique<Scored>(c, quick);
    if (scored->in_doubt()) {
      scored.reset();
      scored = std::make_unique<Scored>(c, ReplayOptions{.lanes = kConfirmLanes});
    }
    return scored;
  }

  // A diagnosis needs each node's own caches. So where joined nodes diverge, this keeps nothing and returns
  // false.
  bool judge_window(const Window& window, FreeRun* free_run) {
    poll_interrupt();
    const Case c(evidence_, Scene::of(evidence_, window, residuals_, states_));
    std::unique_ptr<Scored> scored;
    parallel_for(free_run ? 2 : 1, [&](Index job) {
      if (job == 0) {
        scored = score(c);
      } else {
        free_run->run(c);
      }
    });
    if (free_run) free_run->flush();
    auto& [replayed, parts, results] = *scored;

    for (size_t i = 0; i < parts.size(); ++i) {
      if (is_truncated_cache(evidence_, parts[i])) results[i].score = 0;
    }
    parallel_for(std::ssize(parts),
                 [&](Index i) { apply_exact_rules(c, scored->parts[i], scored->results[i]); });
    apply_pooled_test(c, parts, results);
    if (std::ranges::any_of(window.spans, &Span::joined) &&
        std::ranges::any_of(results, &Comparison::diverged))
      return false;

    states_.merge(replayed.states);
    for (size_t i = 0; i < parts.size(); ++i) conclude(c, parts[i], results[i]);
    if (options_.details) offer_details(c, *scored);
    for (const Check& check : replayed.checks) {
      if (check.stage->id.stage == Stage::logits) check_choices(c, check);
    }

    for (size_t i = 0; i < replayed.outputs.size(); ++i)
      residuals_[window.spans[i].node] = replayed.outputs[i];
    std::erase_if(
        states_, [&](const auto& state) { return last_use_[state.first.first] <= window.spans.back().node; });
    return true;
  }

  void conclude(const Case& c, const NodeRows& part, Comparison& result) {
    bias_.add(evidence_, part, result);
    if (result.diverged() && options_.excuse)
      result.waived =
          options_.excuse(result, [&] { return Case(evidence_, scene_from(c.window, part.node)); });

    const Order order = order_of(result);
    if (result.diverged()) keep_scene(c.window, result, order);

    // The head may see one node in several windows.
    const auto [kept, fresh] = comparisons_.try_emplace(order, result);
    if (fresh) return;
    ErrorSums errors = result.errors;
    errors += kept->second.errors;
    if (!kept->second.diverged() && (result.diverged() || result.score > kept->second.score))
      kept->second = result;
    kept->second.errors = errors;
  }

  // The worst come first, so that few are made only to be replaced.
  void offer_details(const Case& c, const Scored& scored) {
    std::vector<size_t> order(scored.parts.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, is_worse, [&](size_t i) { return scored.results[i].score; });
    for (const size_t i : order)
      details_.offer(scored.results[i].measured(), [&] { return detail_of(evidence_, c, scored.parts[i]); });
  }

  void keep_scene(const Window& window, const Comparison& result, const Order& order) {
    const auto [earliest, fresh] = earliest_.try_emplace(result.id, order);
    if (!fresh && earliest->second <= order) return;
    earliest->second = order;
    auto& scenes = judgement_.scenes;
    scenes[result.id] = scene_from(window, result.node);
    if (scenes.size() <= options_.scenes) return;
    // One faulty kernel shows at the same stage of every layer, so those repeats give way first.
    const auto rank = [&](const auto& scene) {
      const Order& own = earliest_.at(scene.first);
      const bool repeat = std::ranges::any_of(earliest_, [&](const auto& other) {
        return other.first.stage == scene.first.stage && other.second < own;
      });
      return std::pair(repeat, own);
    };
    scenes.erase(std::ranges::max_element(scenes, {}, rank));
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
  const JudgeOptions& options_;
  std::vector<int> last_use_;
  std::vector<Residual> residuals_;  // by node
  States states_;                    // of the current layer
  BiasTest bias_;
  std::map<Order, Comparison> comparisons_;
  std::map<TensorId, Order> earliest_;  // divergence
  DetailKeeper details_;
  Judgement judgement_;
};

}  // namespace

const Comparison* Judgement::first() const {
  const auto found = std::ranges::find_if(comparisons, &Comparison::diverged);
  return found == comparisons.end() ? nullptr : &*found;
}

Judgement judge(const Evidence& evidence, const JudgeOptions& options) {
  Judgement judgement;
  reference::with_threads([&] { judgement = Sweep(evidence, options).run(); });
  return judgement;
}

}  // namespace firstdiff
