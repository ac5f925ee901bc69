#include "harness/jobs/reach.h"

#include <fmt/format.h>

#include <algorithm>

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

// Prefill and decode are different code, so each must be seen to the end of the model.
std::string unseen_end(const Evidence& evidence, const Judgement& judgement) {
  const int last_layer = static_cast<int>(evidence.model.layers.size()) - 1;
  std::map<Phase, int> deepest;
  for (const auto& [n, taps] : taps_by_eval(evidence, judgement)) {
    const Node& node = evidence.history()[n];
    if (taps.empty())
      return fmt::format("the trace is partial: step {} has no tensors for sequence {}", node.step, node.seq);
    const int depth = evidence.table.order(taps.back());
    if (depth < evidence.table.order({last_layer, Stage::input})) {
      return fmt::format("step {} has nothing after {}, so any later error would pass", node.step,
                         name_of(taps.back()));
    }
    deepest[evidence.phase(n)] = std::max(deepest[evidence.phase(n)], depth);
  }
  for (const auto& [phase, depth] : deepest) {
    if (depth >= evidence.table.order({last_layer, Stage::output})) continue;
    return fmt::format(
        "no {} step has layers.{}.output, final_norm or logits, so an error at the end would pass",
        phase == Phase::decode ? "decode" : "prefill", last_layer);
  }
  return {};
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

  result.tokens = static_cast<int>(evidence.history().choices().size());
  for (const auto& [id, count] : evals) result.tapped[id] = count == taps.size();
  for (const auto& [steps, values] : sensitivities) {
    double& worst = result.sensitivity[std::get<TensorId>(steps)];
    worst = std::max(worst, median(values));
  }
}

std::string doubt(const Evidence& evidence, const Judgement& judgement, const ScenarioResult& summary) {
  if (summary.compared + summary.tokens == 0) return "the trace has no tensors, so nothing was compared";
  if (!summary.worst && summary.tokens == 0) return "every tensor was waived";
  if (evidence.trace.header().is_partial()) return "the trace is partial: it ends before its last step";
  if (std::string unseen = unseen_end(evidence, judgement); !unseen.empty()) return unseen;
  if (summary.sensitivity.empty()) return "no step that evaluates tokens has a tensor to judge";
  for (const auto& [id, value] : summary.sensitivity) {
    if (value >= kBlind)
      return fmt::format("the taps are too coarse: an error of {:.0f} % in {} could pass", 100 * value,
                         name_of(id));
  }
  return {};
}

}  // namespace firstdiff
