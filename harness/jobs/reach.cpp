#include "harness/jobs/reach.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "harness/diagnose/suspects.h"

namespace firstdiff {
namespace {

using TapsByEval = std::map<int, std::vector<TensorId>>;  // in dataflow order

bool is_selected_eval(const Evidence& evidence, const Selection& selection, int node) {
  return selection.rows[node] && evidence.history()[node].kind == Node::eval;
}

// Whether the trace has any of a tensor's selected rows.
bool shows_rows(const Evidence& evidence, const Selection& selection, int node, const StageInfo& stage) {
  const int unselected = evidence.history()[node].rows() - selection.rows[node]->end;
  if (unselected == 0 || stage.kind == StageKind::cache) return true;
  return !stage.is_state() && evidence.rows(node, stage.id) > unselected;
}

TapsByEval compared_taps(const Evidence& evidence, const Selection& selection, const Judgement& judgement) {
  TapsByEval taps;
  for (int n = 0; n < evidence.history().size(); ++n) {
    if (is_selected_eval(evidence, selection, n)) taps[n];
  }
  for (const Comparison& c : judgement.comparisons) {
    if (taps.contains(c.node) && shows_rows(evidence, selection, c.node, evidence.schema.at(c.id)))
      taps[c.node].push_back(c.id);
  }
  return taps;
}

// The same for steps that are not all judged, in every block.
TapsByEval traced_taps(const Evidence& evidence, const Selection& selection) {
  TapsByEval taps = compared_taps(evidence, selection, {});
  for (auto& [n, ids] : taps) {
    for (const StageInfo& stage : evidence.schema.all()) {
      if (evidence.has(n, stage.id)) ids.push_back(stage.id);
    }
  }
  return taps;
}

// The pieces of a prompt that more of it follows. Nothing needs their last layer's result, only its states,
// so an engine may stop there.
std::set<int> early_pieces(const Evidence& evidence) {
  std::set<int> early;
  const History& history = evidence.history();
  for (int n = 0; n < history.size(); ++n) {
    const int parent = history[n].parent;
    if (history[n].kind == Node::eval && parent != kEmpty && evidence.phase(n) == Phase::prefill &&
        evidence.phase(parent) == Phase::prefill)
      early.insert(parent);
  }
  for (const Choice& choice : history.choices()) early.erase(choice.node);
  return early;
}

// A run of selected layers must be seen to its end, if what follows it is not selected.
std::string unseen_end_of_part(const Evidence& evidence, const Selection& selection, int node,
                               const std::vector<TensorId>& taps, bool is_early) {
  const int layers = evidence.schema.layers();
  for (int layer = 0; layer < layers; ++layer) {
    if (!selection.blocks[layer + 1] || selection.blocks[layer + 2]) continue;
    const bool is_seen = std::ranges::any_of(taps, [&](TensorId id) {
      return id.layer == layer &&
             (id == evidence.schema.layer(layer).back().id || (is_early && layer + 1 == layers));
    });
    if (!is_seen) {
      return fmt::format(
          "step {0} lacks the chosen rows of layers.{1}.output, so an error late in that layer would pass; "
          "tap "
          "it, or judge the layers after it too",
          evidence.history()[node].step, layer);
    }
  }
  return {};
}

// A bug may show in one step only, so each must be seen to the end of the model. None vouches for another.
std::string unseen_end(const Evidence& evidence, const Selection& selection, const TapsByEval& taps_by_eval) {
  if (evidence.trace.header().is_partial()) return "the trace is partial: it ends before its last step";
  const int last_layer = evidence.schema.layers() - 1;
  const std::set<int> early = early_pieces(evidence);
  for (const auto& [n, taps] : taps_by_eval) {
    const Node& node = evidence.history()[n];
    if (std::string unseen = unseen_end_of_part(evidence, selection, n, taps, early.contains(n));
        !unseen.empty())
      return unseen;
    if (!selection.blocks[last_layer + 1] || !selection.blocks.back()) continue;
    if (taps.empty()) {
      return fmt::format("the trace is partial: step {} has no tensors for {}sequence {}", node.step,
                         selection.rows[n]->end < node.rows() ? "the chosen rows of " : "", node.seq);
    }
    const auto stages = evidence.schema.layer(last_layer);
    const TensorId needed = early.contains(n) ? stages.front().id : stages.back().id;
    if (evidence.schema.order(taps.back()) < evidence.schema.order(needed)) {
      return fmt::format(
          "step {} has nothing after {}, so any later error would pass; tap layers.{}.output, final_norm or "
          "logits in every step",
          node.step, name_of(taps.back()), last_layer);
    }
  }
  return {};
}

// A trace may stop at the last layer, or at the final norm. What follows is then not judged, and a pass says
// so.
std::string unchecked_head(const Evidence& evidence, const Selection& selection) {
  if (!selection.blocks.back()) return {};
  std::set<int> exempt = early_pieces(evidence);
  for (const Choice& choice : evidence.history().choices())
    exempt.insert(choice.node);  // its token was judged
  int evals = 0, without_logits = 0, without_norm = 0;
  for (int n = 0; n < evidence.history().size(); ++n) {
    if (!is_selected_eval(evidence, selection, n)) continue;
    const bool has_logits = evidence.has(n, {kNoLayer, Stage::logits});
    if (!has_logits && exempt.contains(n)) continue;
    ++evals;
    without_logits += has_logits ? 0 : 1;
    without_norm += has_logits || evidence.has(n, {kNoLayer, Stage::final_norm}) ? 0 : 1;
  }
  if (without_logits == 0) return {};
  return fmt::format(
      "{} not checked{} no logits", without_norm > 0 ? "the final norm and the head were" : "the head was",
      without_logits == evals ? ", as the trace has"
                              : fmt::format(" in {} of {} passes, which have", without_logits, evals));
}

std::string unchecked_last_layer(const Evidence& evidence, const Selection& selection) {
  const int last_layer = evidence.schema.layers() - 1;
  for (const int n : early_pieces(evidence)) {
    if (!selection.rows[n] || !selection.blocks[last_layer + 1]) continue;
    if (!evidence.has(n, {last_layer, Stage::output}) && !evidence.has(n, {kNoLayer, Stage::final_norm}) &&
        !evidence.has(n, {kNoLayer, Stage::logits}))
      return fmt::format(
          "the last layer's output was not checked in step {}, which more of the prompt follows",
          evidence.history()[n].step);
  }
  return {};
}

// The head's tensors do not count: no later row is computed from their earlier ones.
bool lacks_earlier_rows(const Evidence& evidence, int node, const StageInfo& stage) {
  const Ranges& kept = evidence.trace.header().kept_steps;
  return !stage.is_state() && !stage.in_head && evidence.has(node, stage.id) &&
         (kept.empty() || kept.contains(evidence.history()[node].step)) &&
         evidence.rows(node, stage.id) < evidence.history()[node].rows();
}

// "only the last row of layers.0.output and of 3 more tensors was tapped in step 0", among the nodes and the
// tensors that `counts`.
std::string last_rows_only(const Evidence& evidence, const std::function<bool(int, TensorId)>& counts) {
  std::vector<TensorId> tensors;
  std::set<int> steps;
  for (const StageInfo& stage : evidence.schema.all()) {
    for (int n = 0; n < evidence.history().size(); ++n) {
      if (!lacks_earlier_rows(evidence, n, stage) || !counts(n, stage.id)) continue;
      if (tensors.empty() || tensors.back() != stage.id) tensors.push_back(stage.id);
      steps.insert(evidence.history()[n].step);
    }
  }
  if (tensors.empty()) return {};
  const size_t more = tensors.size() - 1;
  return fmt::format("only the last row of {}{} was tapped in step {}{}", name_of(tensors[0]),
                     more > 0 ? fmt::format(" and of {} more tensor{}", more, more > 1 ? "s" : "") : "",
                     *steps.begin(), steps.size() > 1 ? fmt::format(" and {} more", steps.size() - 1) : "");
}

std::string unchecked_rows(const Evidence& evidence, const Selection& selection) {
  const std::string rows = last_rows_only(evidence, [&](int n, TensorId id) {
    return selection.rows[n] && selection.blocks[block_of(evidence.schema, id)];
  });
  return rows.empty() ? rows : rows + ", so an error in an earlier row shows only if it reaches a tapped one";
}

std::string unchecked_in(const Evidence& evidence, const Selection& selection) {
  std::vector<std::string> gaps{unchecked_rows(evidence, selection),
                                unchecked_last_layer(evidence, selection),
                                unchecked_head(evidence, selection)};
  std::erase(gaps, "");
  return fmt::format("{}", fmt::join(gaps, "; "));
}

// Noise comes from the stages since the last tap. If there are none, it is the tensor's own.
std::string too_much_noise(const Evidence& evidence, TensorId id, double sensitivity) {
  const std::string hidden =
      fmt::format("an error of {:.0f} % in {} could pass", 100 * sensitivity, name_of(id));
  const auto is_quantised_cache = [&](TensorId each) {
    return evidence.arithmetics(Phase::unknown, each.layer).of(each.stage).cache.has_value();
  };
  if (is_quantised_cache(id))
    return fmt::format(
        "the cache's quantiser loses or clips too much: {}; check its kv_scale, or use more bits", hidden);
  bool tapped = false, gaps = false;
  for (int n = 0; n < evidence.history().size(); ++n) {
    if (evidence.history()[n].kind != Node::eval || !evidence.has(n, id)) continue;
    tapped = true;
    if (std::ranges::any_of(untapped_sources(evidence, n, id), is_quantised_cache))
      return fmt::format("the taps are too coarse: {}; tap the quantised caches before it", hidden);
    gaps = gaps || !inputs_are_tapped(evidence, n, id);
  }
  if (gaps || !tapped)
    return fmt::format("the taps are too coarse: {}; tap the stages before it, or check in f32", hidden);
  return fmt::format(
      "the declared precision hides too much: {}, though its inputs are tapped; check in f32, with exact "
      "functions and sums",
      hidden);
}

}  // namespace

Doubts summarise(const Evidence& evidence, const Selection& selection, const Judgement& judgement,
                 ScenarioResult& result) {
  const TapsByEval taps = compared_taps(evidence, selection, judgement);
  std::map<TensorId, size_t> evals;  // that have it
  // Steps are alike if they share a phase and a number of taps. Fine ones must not vouch for coarse ones.
  std::map<std::tuple<TensorId, Phase, size_t>, std::vector<double>> sensitivities;
  for (const Comparison& c : judgement.comparisons) {
    const auto eval = taps.find(c.node);
    ++result.compared;
    result.diverged += c.diverged() ? 1 : 0;
    evals[c.id] += eval != taps.end() ? 1 : 0;
    if (c.diverged() || c.waived) continue;
    if (!result.worst || c.score > result.worst->value) result.worst = {c.id, c.score};
    if (eval != taps.end() && c.sensitivity > 0)
      sensitivities[{c.id, evidence.phase(c.node), eval->second.size()}].push_back(c.sensitivity);
  }
  if (!judgement.token_sensitivities.empty())
    sensitivities[{{kNoLayer, Stage::logits}, Phase::unknown, 0}] = judgement.token_sensitivities;

  result.unchecked = unchecked_in(evidence, selection);
  result.tokens = static_cast<int>(evidence.history().choices().size());
  for (const auto& [id, count] : evals) result.tapped[id] = count == taps.size();
  for (const auto& [steps, values] : sensitivities) {
    double& worst = result.sensitivity[std::get<TensorId>(steps)];
    worst = std::max(worst, median(values));
  }
  Doubts doubts{unseen_end(evidence, selection, taps)};
  for (const auto& [id, value] : result.sensitivity) {
    if (value >= kBlind && doubts.other.empty()) doubts.other = too_much_noise(evidence, id, value);
  }
  return doubts;
}

void summarise_part(const Evidence& evidence, const ChosenPart& chosen, ScenarioResult& result) {
  JudgedPart& part = result.part.emplace(chosen.part);
  MergeFacts& facts = part.for_merge;
  const CellsByBlock kept = cells_of(part, chosen.kept);
  facts.kept = kept.front();
  facts.wanted = part.share.empty() ? kept : cells_of(part, chosen.asked);
  for (const Choice& choice : evidence.history().choices())
    facts.choices.push_back(part.pieces[choice.node].cell + choice.row);
  facts.whole_gap = unseen_end(evidence, chosen.kept, traced_taps(evidence, chosen.kept));
  facts.whole_unchecked = unchecked_in(evidence, chosen.kept);
  result.tokens = part.tokens_checked();

  // A layer that is not judged may be tapped all the same.
  const TapsByEval taps = traced_taps(evidence, chosen.asked);
  std::map<TensorId, size_t> evals;
  for (const auto& [n, ids] : taps) {
    for (const TensorId id : ids) ++evals[id];
  }
  for (const auto& [id, count] : evals) result.tapped[id] = count == taps.size();
}

std::string unseen_rows(const Evidence& evidence, int node, TensorId id) {
  const std::string rows = last_rows_only(evidence, [&](int n, TensorId earlier) {
    return evidence.schema.order(earlier) < evidence.schema.order(id) &&
           (n == node || evidence.history().descends_from(node, n));
  });
  return rows.empty() ? rows : rows + ", so the bug may also be in an earlier row, in any layer up to here";
}

void settle_verdict(const Doubts& doubts, ScenarioResult& result) {
  const auto reason = [&]() -> std::string {
    if (result.compared + result.tokens == 0)
      return fmt::format("{} has no tensors, so nothing was compared",
                         result.is_of_a_part() ? "this part" : "the trace");
    if (!result.worst && result.tokens == 0) return "every tensor was waived";
    if (!doubts.gap.empty()) return doubts.gap;
    if (result.sensitivity.empty()) return "no step that evaluates tokens has a tensor to judge";
    return doubts.other;
  };
  result.reason = result.first ? "" : reason();
  result.verdict = result.first            ? Verdict::diverged
                   : result.reason.empty() ? Verdict::pass
                                           : Verdict::inconclusive;
}

}  // namespace firstdiff
