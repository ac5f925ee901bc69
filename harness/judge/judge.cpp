#include "harness/judge/judge.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/interrupt.h"
#include "harness/judge/appends.h"
#include "harness/judge/bias.h"
#include "harness/judge/handover.h"
#include "harness/judge/heap.h"
#include "harness/judge/lane.h"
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

// A window's replay, and how each of its tensors compares.
struct Scored {
  Replay replayed;
  std::vector<NodeRows> parts;
  std::vector<Comparison> results;

  Scored(const Case& c, const ReplayOptions& options)
      : replayed(replay(c, options)), parts(split_by_node(c, replayed)), results(parts.size()) {
    parallel_for(std::ssize(parts), [&](Index i) { results[i] = compare_noise(c, parts[i]); });
  }
  void apply_other_tests(const Case& c) {
    for (size_t i = 0; i < parts.size(); ++i) {
      if (is_truncated_cache(*c.evidence, parts[i])) results[i].score = 0;
    }
    parallel_for(std::ssize(parts), [&](Index i) { apply_exact_rules(c, parts[i], results[i]); });
    apply_pooled_test(c, parts, results);
  }
};

// Where a divergence begins, among the rows of its step. It is negative in an older row of a cache.
std::optional<int> first_wrong_row(const Case& c, const NodeRows& part) {
  const StageInfo& stage = *part.check.stage;
  if (stage.is_state() && !is_whole_cache(*c.evidence, part.node, stage)) return {};
  const Index first = stage.is_state() ? part.position() - c.evidence->history()[part.node].position
                                       : c.window.span_of(part.node).first;
  for (Index t = 0; t < part.rows && c.window.part == Window::layer; ++t) {
    if (compare_noise(c, {part.check, part.node, part.first + t, 1}).diverged()) return first + t;
  }
  return {};
}

// The case from one of its nodes on, with whole caches.
Scene scene_from(const Case& c, const Replay& replayed, int node) {
  Scene scene{c.window};
  const auto skipped = std::ranges::find(c.window.spans, node, &Span::node) - c.window.spans.begin();
  scene.window.spans.erase(scene.window.spans.begin(), scene.window.spans.begin() + skipped);
  scene.inputs.assign(c.inputs.begin() + skipped, c.inputs.end());
  for (Span& span : scene.window.spans) {
    span.appends = false;
    const int parent = c.evidence->history()[span.node].parent;
    if (scene.window.has(parent)) continue;
    for (const States* known : {&c.states, &replayed.states})
      scene.states.insert(known->lower_bound({parent, {}}), known->lower_bound({parent + 1, {}}));
  }
  return scene;
}

Detail detail_of(const Case& c, const NodeRows& part, bool is_wrong) {
  constexpr int kLongestDrawnCache = 4096;  // that is right: finding its changed rows reads all of it twice
  const Evidence& evidence = *c.evidence;
  const StageInfo& stage = *part.check.stage;
  const Node& node = evidence.history()[part.node];
  const auto span = std::ranges::find(c.window.spans, part.node, &Span::node);
  Detail detail =
      Detail::of({elements(part.engine()), elements(part.exact()), elements(part.variance()), stage.width(),
                  stage.head_width(), stage.is_state() ? part.position() : node.position + span->first});
  if (stage.kind == StageKind::cache && node.kind == Node::eval &&
      (is_wrong || node.length() <= kLongestDrawnCache) &&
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
        selection_(options.selection ? *options.selection : Selection::all(evidence)),
        handover_(evidence) {}

  Judgement run() && {
    const std::vector<RowsByNode> replayed = rows_to_replay(evidence_, selection_);
    const int layers = evidence_.schema.layers();
    for (int block = 0; block <= layers; ++block) sweep_block(block, replayed[block]);
    heap_.trim();  // the logits are too large for those pages
    for (const Window& window : head_windows(evidence_, false, &replayed[layers + 1])) {
      tell_progress("the head", window);
      judge_window(window, nullptr);
    }
    for (auto& [order, comparison] : comparisons_) judgement_.comparisons.push_back(std::move(comparison));
    judgement_.details = std::move(details_).take();
    return std::move(judgement_);
  }

 private:
  using Order = std::tuple<int, int, int>;

  Order order_of(int node, TensorId id) const {
    return {evidence_.history()[node].event, evidence_.schema.order(id), evidence_.history()[node].seq};
  }

  // An earlier piece of a long step may have decided a tensor's verdict already.
  bool has_diverged(int node, TensorId id) const {
    const auto kept = comparisons_.find(order_of(node, id));
    return kept != comparisons_.end() && kept->second.diverged();
  }

  void tell_progress(const std::string& block, const Window& window) const {
    if (!options_.progress) return;
    const Span& span = window.spans[0];
    const int position = span.length(evidence_.history()) - span.rows;
    options_.progress(
        fmt::format("{} {}{}", window.lead_in ? "replaying" : "judging", block,
                    position > reference::kLongCache ? fmt::format(", at position {}", position) : ""));
  }

  void sweep_block(int block, const RowsByNode& replayed) {
    const int layer = block - 1;
    bias_ = {};
    handover_.states = sound_states_ = {};
    since_sound_.clear();
    appends_.reset();
    if (block > 0 && !options_.no_shortcuts) appends_.emplace(evidence_, layer, replayed);
    const RowsByNode none(replayed.size());
    for (const Window& window :
         block_windows(evidence_, block, replayed, selection_.blocks[block] ? selection_.rows : none,
                       [&](const Span& span) { return appends_ && appends_->allows(span); })) {
      if (block > 0) tell_progress(fmt::format("layer {} of {}", block, evidence_.schema.layers()), window);
      if (window.lead_in) {
        const Case c = case_of(window);
        hand_on(window, replay(c, {.unchecked = true, .enough = [](const Check&) { return true; }}));
      } else if (!judge_window(window, options_.free_run)) {
        for (const Window& part : windows_like(evidence_, window, window.spans)) judge_window(part, nullptr);
      }
      if (block > 0) heap_.after_window();
    }
  }

  Case case_of(const Window& window) {
    poll_interrupt();
    Scene scene = handover_.scene(window);
    if (appends_) appends_->provide(scene);
    return {evidence_, std::move(scene)};
  }

  void hand_on(const Window& window, const Replay& replayed) {
    handover_.take(window, replayed);
    since_sound_.push_back(window);
    if (handover_.states.are_thin()) return;
    sound_states_ = handover_.states;
    since_sound_.clear();
    handover_.forget_inputs(window);
  }

  // Thin states are enough for a pass. Anything else needs the noise that all the lanes would have carried.
  void thicken_states() {
    handover_.states = sound_states_;
    for (const Window& window : std::exchange(since_sound_, {})) {
      const Case c = case_of(window);
      hand_on(window, replay(c, {.unchecked = true}));
    }
  }

  // Whether a check passes beyond doubt, even if its variance should grow no further. Its noise also decides
  // whether the run is inconclusive, and where a near-tie makes that noise, two lanes can be far off. So it
  // must be well short of that limit too. Here the noise is a bound from below, up to √8 under their
  // estimate.
  bool is_settled(const Case& c, const Check& check) const {
    return check.engine && std::ranges::all_of(split_by_node(c, check), [&](const NodeRows& part) {
             if (has_diverged(part.node, check.stage->id)) return true;
             const Comparison so_far = compare_noise(c, part);
             return so_far.score <= kConfirmFrom && so_far.sensitivity < kBlind / 4 &&
                    !(c.evidence->phase(part.node) == Phase::decode &&
                      std::abs(lean_of(part).in_noise) > kConfirmFrom);
           });
  }

  // Null if the case's states are too thin for what it shows.
  std::unique_ptr<Scored> score(const Case& c) const {
    const bool is_thin =
        std::ranges::any_of(c.states, [](const auto& state) { return state.second->is_thin(); });
    std::unique_ptr<Scored> scored;
    const auto any_open = [&](auto test) {
      return std::ranges::any_of(scored->results, [&](const Comparison& each) {
        return !(each.score <= kConfirmFrom) && !has_diverged(each.node, each.id) && test(each);
      });
    };
    const auto is_attention = [](const Comparison& each) { return each.id.stage == Stage::attn; };
    ReplayOptions options;
    options.closed_attention = !options_.no_shortcuts && has_closed_attention(c);
    if (!options_.no_shortcuts) options.enough = [&](const Check& check) { return is_settled(c, check); };
    for (;;) {
      scored.reset();
      scored = std::make_unique<Scored>(c, options);
      if (is_thin && any_open([](const Comparison&) { return true; })) return nullptr;
      if (options.closed_attention && any_open(is_attention)) {
        options.closed_attention = false;
      } else if (options.lanes < kConfirmLanes &&
                 any_open([](const Comparison& each) { return each.score < kConfirmTo; })) {
        options.lanes = kConfirmLanes;
        options.enough = nullptr;
      } else {
        scored->apply_other_tests(c);
        if (is_thin && any_open(std::mem_fn(&Comparison::diverged))) return nullptr;
        if (!options.closed_attention || !any_open(is_attention)) return scored;
        options.closed_attention = false;
      }
    }
  }

  // A diagnosis needs the whole caches that each step started from. So where steps that append diverge, this
  // keeps nothing and returns false.
  bool judge_window(const Window& window, FreeRun* free_run) {
    Case c = case_of(window);
    std::unique_ptr<Scored> scored;
    parallel_for(free_run ? 2 : 1, [&](Index job) {
      if (job == 0) {
        scored = score(c);
      } else {
        free_run->run(c);
      }
    });
    if (free_run) free_run->flush();
    if (!scored) {
      thicken_states();
      c = case_of(window);
      scored = score(c);
    }
    auto& [replayed, parts, results] = *scored;
    if (std::ranges::any_of(window.spans, &Span::appends) && !window.spans[0].is_piece(evidence_.history()) &&
        std::ranges::any_of(results, &Comparison::diverged))
      return false;

    std::vector<size_t> open;  // the tensors whose verdict is not yet decided
    for (size_t i = 0; i < parts.size(); ++i) {
      const Order order = order_of(results[i].node, results[i].id);
      if (has_diverged(results[i].node, results[i].id)) {
        comparisons_.at(order).errors += results[i].errors;
      } else {
        conclude(c, replayed, parts[i], results[i]);
        if (parts[i].rows > 0) open.push_back(i);
      }
    }
    if (options_.details) offer_details(c, *scored, std::move(open));
    for (const Check& check : replayed.checks) {
      if (check.stage->id.stage == Stage::logits) check_choices(c, check);
    }
    if (window.part <= Window::layer) hand_on(window, replayed);
    return true;
  }

  void conclude(const Case& c, const Replay& replayed, const NodeRows& part, Comparison& result) {
    bias_.add(evidence_, part, result);
    if (result.diverged()) result.row = first_wrong_row(c, part);
    if (result.diverged() && options_.excuse)
      result.waived =
          options_.excuse(result, [&] { return Case(evidence_, scene_from(c, replayed, part.node)); });

    const Order order = order_of(result.node, result.id);
    if (result.diverged()) keep_scene(c, replayed, result, order);

    // A long step is seen in several windows, and so are many rows of logits.
    const auto [kept, fresh] = comparisons_.try_emplace(order, result);
    if (fresh) return;
    ErrorSums errors = result.errors;
    errors += kept->second.errors;
    if (result.diverged() || result.score > kept->second.score) kept->second = result;
    kept->second.errors = errors;
  }

  // The worst come first, so that few are made only to be replaced.
  void offer_details(const Case& c, const Scored& scored, std::vector<size_t> which) {
    std::ranges::stable_sort(which, is_worse, [&](size_t i) { return scored.results[i].score; });
    for (const size_t i : which) {
      const Comparison& result = scored.results[i];
      details_.offer(result.measured(), [&] { return detail_of(c, scored.parts[i], result.diverged()); });
    }
  }

  void keep_scene(const Case& c, const Replay& replayed, const Comparison& result, const Order& order) {
    const auto [earliest, fresh] = earliest_.try_emplace(result.id, order);
    if (!fresh && earliest->second <= order) return;
    earliest->second = order;
    auto& scenes = judgement_.scenes;
    scenes[result.id] = scene_from(c, replayed, result.node);
    scenes[result.id].whole_step = handover_.whole_step(scenes[result.id].window);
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
  const Selection selection_;
  Handover handover_;
  Handover::LayerStates sound_states_;  // the latest that were not thin
  std::vector<Window> since_sound_;
  std::optional<Appends> appends_;  // of the current layer
  HeapTrimmer heap_;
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
