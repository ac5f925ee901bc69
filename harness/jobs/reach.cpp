#include "harness/jobs/reach.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "harness/diagnose/suspects.h"

namespace firstdiff {
namespace {

constexpr double kBlind = 0.5;  // an error of this share of a tensor must not be able to pass

// The tensors that each eval has, in dataflow order.
std::map<int, std::vector<TensorId>> taps_by_eval(const Evidence& evidence, const Judgement& judgement) {
  std::map<int, std::vector<TensorId>> taps;
  for (int n = 0; n < evidence.history().size(); ++n) {
    if (evidence.history()[n].kind == Node::eval) taps[n];
  }
  for (const Comparison& c : judgement.comparisons) {
    if (taps.contains(c.node)) taps[c.node].push_back(c.id);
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

// A bug may show in one step only, so each must be seen to the end of the model. None vouches for another.
std::string unseen_end(const Evidence& evidence, const Judgement& judgement) {
  const int last_layer = evidence.schema.layers() - 1;
  const std::set<int> early = early_pieces(evidence);
  for (const auto& [n, taps] : taps_by_eval(evidence, judgement)) {
    const Node& node = evidence.history()[n];
    if (taps.empty())
      return fmt::format("the trace is partial: step {} has no tensors for sequence {}", node.step, node.seq);
    const auto stages = evidence.schema.layer(last_layer);
    const TensorId needed = early.contains(n) ? stages.front().id : stages.back().id;
    if (evidence.schema.order(taps.back()) < evidence.schema.order(needed)) {
      return fmt::format(
          "step {} has nothing after {}, so any later error would pass; tap layers.{}.output, final_norm or "
          "logits in "
          "every step",
          node.step, name_of(taps.back()), last_layer);
    }
  }
  return {};
}

// A trace may stop at the last layer, or at the final norm. What follows is then not judged, and a pass says
// so.
std::string unchecked_head(const Evidence& evidence) {
  std::set<int> exempt = early_pieces(evidence);
  for (const Choice& choice : evidence.history().choices())
    exempt.insert(choice.node);  // its token was judged
  int evals = 0, without_logits = 0, without_norm = 0;
  for (int n = 0; n < evidence.history().size(); ++n) {
    if (evidence.history()[n].kind != Node::eval) continue;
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

std::string unchecked_last_layer(const Evidence& evidence) {
  const int last_layer = evidence.schema.layers() - 1;
  for (const int n : early_pieces(evidence)) {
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
  return !stage.is_state() && !stage.in_head && evidence.has(node, stage.id) &&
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

std::string unchecked_rows(const Evidence& evidence) {
  const std::string rows = last_rows_only(evidence, [](int, TensorId) { return true; });
  return rows.empty() ? rows : rows + ", so an error in an earlier row shows only if it reaches a tapped one";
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

void summarise(const Evidence& evidence, const Judgement& judgement, ScenarioResult& result) {
  const auto taps = taps_by_eval(evidence, judgement);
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

  std::vector<std::string> gaps{unchecked_rows(evidence), unchecked_last_layer(evidence),
                                unchecked_head(evidence)};
  std::erase(gaps, "");
  result.unchecked = fmt::format("{}", fmt::join(gaps, "; "));
  result.tokens = static_cast<int>(evidence.history().choices().size());
  for (const auto& [id, count] : evals) result.tapped[id] = count == taps.size();
  for (const auto& [steps, values] : sensitivities) {
    double& worst = result.sensitivity[std::get<TensorId>(steps)];
    worst = std::max(worst, median(values));
  }
}

std::string unseen_rows(const Evidence& evidence, int node, TensorId id) {
  const std::string rows = last_rows_only(evidence, [&](int n, TensorId earlier) {
    return evidence.schema.order(earlier) < evidence.schema.order(id) &&
           (n == node || evidence.history().descends_from(node, n));
  });
  return rows.empty() ? rows : rows + ", so the bug may also be in an earlier row, in any layer up to here";
}

std::string doubt(const Evidence& evidence, const Judgement& judgement, const ScenarioResult& summary) {
  if (summary.compared + summary.tokens == 0) return "the trace has no tensors, so nothing was compared";
  if (!summary.worst && summary.tokens == 0) return "every tensor was waived";
  if (evidence.trace.header().is_partial()) return "the trace is partial: it ends before its last step";
  if (std::string unseen = unseen_end(evidence, judgement); !unseen.empty()) return unseen;
  if (summary.sensitivity.empty()) return "no step that evaluates tokens has a tensor to judge";
  for (const auto& [id, value] : summary.sensitivity) {
    if (value >= kBlind) return too_much_noise(evidence, id, value);
  }
  return {};
}

}  // namespace firstdiff
