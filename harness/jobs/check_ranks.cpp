#include "harness/jobs/check_ranks.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <climits>
#include <utility>

#include "harness/diagnose/suspects.h"
#include "harness/jobs/layouts.h"
#include "harness/jobs/rank_blame.h"
#include "harness/report/wording.h"

namespace firstdiff {
namespace {

constexpr FlowPlace kNowhere{INT_MAX, INT_MAX};
constexpr size_t kMostLayouts = 8;  // each takes a judgement, and mends at least one stage

// One judgement.
struct Round {
  ScenarioResult result;
  FlowPlace place = kNowhere;       // of the first tensor that diverges
  std::set<Stage> involved;         // its stage, and those that it is computed from since the last taps
  std::optional<OwnLayout> layout;  // that may mend it
  // The stages that diverge in a step whose states a later one reads, and whether any token has a position
  // but 0.
  std::set<Stage> read_later;
  bool has_positions = false;
  std::vector<int> events;  // of each moment
};

void note_first(const Evidence& evidence, const Judgement& judgement, Round& round) {
  const Comparison& first = *judgement.first();
  const History& history = evidence.history();
  round.place = {history[first.node].event, evidence.schema.order(first.id)};
  std::vector<TensorId> computed = untapped_sources(evidence, first.node, first.id);
  computed.push_back(first.id);
  round.involved = {first.id.stage};
  for (const TensorId id : computed) {
    for (const TensorId input : evidence.schema.at(id).inputs) round.involved.insert(input.stage);
  }
  std::set<int> parents;
  for (const Node& node : history.nodes()) {
    if (node.kind == Node::eval) parents.insert(node.parent);
    round.has_positions = round.has_positions || node.length() > 1;
  }
  for (const Comparison& each : judgement.comparisons) {
    if (each.diverged() && parents.contains(each.node)) round.read_later.insert(each.id.stage);
  }
}

// Judges the ranks as they are declared.
class Views {
 public:
  Views(const Reference& model, const Ranks& ranks) : model_(model), ranks_(ranks) {}

  // Each rank that has values of its own is judged by those, and the earliest divergence of any counts.
  Round judge(const CheckOptions& options, TraceSink* reference) {
    Round earliest = judge_view(0, options, reference);
    if (!replicas_) return earliest;
    CheckOptions quick = options;
    quick.impact = false;
    quick.note = {};
    quick.max_kl.reset();
    int view = 0;
    for (const int rank : replicas_->distinct) {
      Round round = judge_view(rank, options.max_kl ? options : quick, nullptr);
      if (standing(round) >= standing(earliest)) continue;
      earliest = std::move(round);
      view = rank;
    }
    if (view > 0 && options.impact && !options.max_kl) earliest = judge_view(view, options, nullptr);
    if (ranks_.mapping().exact_replicas && replicas_->first && replicas_->place < earliest.place)
      put_difference_first(earliest);
    return earliest;
  }

 private:
  static std::tuple<FlowPlace, bool, bool> standing(const Round& round) {
    return {round.place, round.result.verdict != Verdict::diverged, round.result.verdict == Verdict::pass};
  }

  void put_difference_first(Round& round) const {
    ScenarioResult& result = round.result;
    const Finding& finding = *replicas_->first;
    round.place = replicas_->place;
    round.involved = {finding.tensor->stage};
    round.layout.reset();
    result.divergences.insert(result.divergences.begin(), finding);
    if (!result.first || finding.step <= result.first->step) result.first = finding;
    result.verdict = Verdict::diverged;
    result.reason.clear();
    ++result.diverged;
    for (Measured& tensor : result.tensors) {
      if (tensor.moment == finding.moment && tensor.id == finding.tensor) tensor.status = Measured::diverged;
    }
  }

  Round judge_view(int rank, CheckOptions options, TraceSink* reference) {
    Round round;
    options.review = [&](const Evidence& evidence, const Judgement& judgement, ScenarioResult& result) {
      if (ranks_.size() > 1) blame(evidence, judgement, result);
      for (const Node& node : evidence.history().nodes()) round.events.push_back(node.event);
      if (!judgement.first()) return;
      note_first(evidence, judgement, round);
      round.layout = likelier_layout(ranks_, evidence, judgement);
    };
    round.result = check_trace(model_, *ranks_.view(rank), options, reference);
    return round;
  }

  void blame(const Evidence& evidence, const Judgement& judgement, ScenarioResult& result) {
    if (!replicas_) replicas_ = compare_replicas(ranks_, evidence);
    const auto is_first = [&](const Finding& finding) {
      return result.first && result.first->tensor == finding.tensor && result.first->moment == finding.moment;
    };
    // Once replicas differ, one rank's later tensors are replayed from another's, and say nothing of either.
    const auto is_sound = [&](const Finding& finding) {
      const FlowPlace place(evidence.history()[*finding.moment].event,
                            evidence.schema.order(*finding.tensor));
      return !replicas_->first || place <= replicas_->place || !ranks_.mapping().exact_replicas;
    };
    std::erase_if(result.divergences,
                  [&](const Finding& each) { return !is_first(each) && !is_sound(each); });
    for (Finding& finding : result.divergences) {
      const auto scene = judgement.scenes.find(*finding.tensor);
      if (scene == judgement.scenes.end() || !is_sound(finding)) continue;
      blame_ranks(ranks_, evidence, scene->second, finding);
      if (is_first(finding)) result.first = finding;
    }
    if (result.first && !result.first->tensor && ranks_.failed()) result.first->ranks = {*ranks_.failed()};
  }

  const Reference& model_;
  const Ranks& ranks_;
  std::optional<Replicas> replicas_;
};

// How one layout differs from another.
struct Differences {
  std::set<Stage> stages;
  std::vector<std::string> texts;
  std::vector<Stage> states;  // with other axes
  bool pairs = false;
};

Differences differences_of(const OwnLayout& found, const Ranks& ranks) {
  const OwnLayout& declared = ranks.mapping().layout;
  const MappedModel& model = ranks.mapping().model();
  Differences all;
  std::set<Stage> told;
  for (const StageInfo& stage : model.table->all()) {
    const Stage name = stage.id.stage;
    const bool pairs = found.pairs_of(name) != declared.pairs_of(name) && model.rotary().contains(stage.id);
    const bool axes = found.axes_of(stage) != declared.axes_of(stage);
    const bool join = found.join_of(stage.id) != declared.join_of(stage.id);
    if (!(pairs || axes || join) || !all.stages.insert(name).second) continue;
    if (pairs && !std::exchange(all.pairs, true)) {
      const bool interleaved =
          found.pairs_of(name).value_or(model.rotary().at(stage.id).order) == Pairs::interleaved;
      all.texts.emplace_back(interleaved ? "the rotary pairs of q and k are permuted to lie side by side"
                                         : "the rotary pairs of q and k are permuted to lie in two halves");
    }
    if (axes) {
      std::vector<std::string> names;
      for (const int axis : found.axes_of(stage)) names.push_back(stage.axes[axis]);
      all.texts.push_back(fmt::format("{} is in the order [{}]", name_of(name),
                                      fmt::join(names.empty() ? stage.axes : names, ", ")));
      if (stage.is_state()) all.states.push_back(name);
    }
    if (join) {
      all.texts.push_back(
          fmt::format("each rank's {} is {}", name_of(name),
                      found.join_of(stage.id) == Join::sum ? "a partial sum" : "the whole sum"));
    }
  }
  return all;
}

// What a pass under the layout has not shown: an engine may write a tensor in one order and read it in
// another.
std::string unproven(const Differences& differences, const Round& as_declared) {
  for (const Stage state : differences.states) {
    if (!as_declared.read_later.contains(state)) {
      return fmt::format("no later step reads that {}, so the engine may still misread it; add a decode step",
                         name_of(state));
    }
  }
  if (differences.pairs && !as_declared.has_positions)
    return "nothing is turned at position 0, so the engine may still turn the wrong pairs; add a token";
  return {};
}

void explain(const Ranks& ranks, const OwnLayout& layout, const Round& under, Round& as_declared) {
  ScenarioResult& result = as_declared.result;
  Finding& first = result.divergences.front();
  const Differences differences = differences_of(layout, ranks);
  const std::string what = fmt::format("{}", fmt::join(differences.texts, ", and "));
  std::string outcome;
  if (const auto& next = under.result.first) {
    outcome = fmt::format("That is not all: under the mapping, {} still diverges ({}: {})", place_of(*next),
                          name_of(next->cause), next->message);
    // Where the engine itself does not keep to the layout, the cause that was found is the nearer one.
    const bool is_broken =
        std::ranges::any_of(under.involved, [&](Stage stage) { return differences.stages.contains(stage); });
    if (is_broken && first.cause != Cause::unexplained && first.cause != Cause::layout) return;
  } else if (under.result.verdict != Verdict::pass) {
    outcome = "Under the mapping nothing diverges, but the result is inconclusive: " + under.result.reason;
  } else if (under.result.is_of_a_part()) {
    outcome = "Under the mapping every tensor of this part passes; judge the whole trace under it to be sure";
  } else if (const std::string gap = unproven(differences, as_declared); !gap.empty()) {
    outcome = "Under the mapping every tensor passes, but " + gap;
  } else {
    outcome = fmt::format(
        "That is only a layout: the engine is right under the mapping, where all {} tensors pass{}. Put it "
        "in "
        "mapping.json, or in a file for --mapping",
        under.result.compared, under.result.unchecked.empty() ? "" : " (" + under.result.unchecked + ")");
  }
  first.cause = Cause::layout;
  first.message = fmt::format("{}. {}", what, outcome);
  first.mapping = to_json_text(layout, ranks.mapping().layout, *ranks.mapping().model().table);
  first.candidates.clear();
  first.sites.clear();
  if (!under.result.first) first.ranks.clear();
  result.first = first;
  // The other divergences came of reading the trace wrongly, or else they come again under the mapping.
  result.divergences.resize(1);
  if (under.result.first) result.divergences.push_back(*under.result.first);
}

// Judges the trace under the layout that seems to mend its first divergence, then under one that mends the
// next.
void try_layouts(const Reference& model, const Ranks& ranks, CheckOptions options, Round& as_declared) {
  options.impact = options.max_kl.has_value();
  options.note = {};
  std::vector<OwnLayout> tried{ranks.mapping().layout};
  std::optional<std::pair<OwnLayout, Round>> best;
  for (std::optional<OwnLayout> layout = as_declared.layout; layout && tried.size() <= kMostLayouts;) {
    // Each way fits some tensors of one stage, so neither is the engine's layout.
    if (std::ranges::count(tried, *layout) > 0) return;
    tried.push_back(*layout);
    if (options.progress) options.progress("judging again, under another layout");
    try {
      const Ranks other = ranks.under(*layout);
      Round round = Views(model, other).judge(options, nullptr);
      layout = round.layout;
      if (round.place > (best ? best->second.place : as_declared.place))
        best.emplace(tried.back(), std::move(round));
    } catch (const InputError&) {
      break;  // Another tensor's shape rules it out.
    }
  }
  if (best) explain(ranks, best->first, best->second, as_declared);
}

// By the ranks at fault, or else by any that has the tensor.
void add_tap_places(const Ranks& ranks, const std::vector<int>& events, Finding& finding) {
  if (!finding.moment || !finding.tensor) return;
  std::vector<int> order = finding.ranks;
  for (int rank = 0; rank < ranks.size(); ++rank) order.push_back(rank);
  for (const int rank : order) {
    const auto place = [&](TensorId id) { return ranks.taps(rank).at(id, events.at(*finding.moment)); };
    if (finding.tapped_at.empty()) finding.tapped_at = place(*finding.tensor);
    if (finding.last_sound && finding.last_sound_at.empty())
      finding.last_sound_at = place(*finding.last_sound);
  }
}

}  // namespace

ScenarioResult check_ranks(const Reference& model, const Ranks& ranks, const CheckOptions& options,
                           TraceSink* reference) {
  Round round = Views(model, ranks).judge(options, reference);
  ScenarioResult& result = round.result;
  if (round.layout && result.first->moment && result.first->tensor == result.divergences.front().tensor)
    try_layouts(model, ranks, options, round);
  if (result.first) add_tap_places(ranks, round.events, *result.first);
  for (Finding& finding : result.divergences) add_tap_places(ranks, round.events, finding);
  return std::move(result);
}

}  // namespace firstdiff
