#include "harness/jobs/check.h"

#include <fmt/format.h>

#include <algorithm>

#include "harness/diagnose/diagnose.h"
#include "harness/diagnose/suspects.h"
#include "harness/jobs/reach.h"
#include "harness/judge/impact.h"
#include "harness/scenario/op_json.h"

namespace firstdiff {
namespace {

Finding finding_of(const Failure& failure) {
  return {.step = failure.step, .seq = failure.seq, .cause = failure.cause, .message = failure.message};
}

std::string describe_event(const Event& event, const Node& node) {
  std::string what(name_of(event.op.kind));
  if (node.kind == Node::eval) {
    what = node.rows() == 1 ? fmt::format("decode, position {}", node.position)
                            : fmt::format("prefill, positions {} to {}", node.position, node.length() - 1);
    if (event.op.pieces.size() > 1) what = "batched " + what;
  }
  if (event.inner)
    what = event.op.name.empty() ? "generate: " + what
                                 : fmt::format("generate, pass '{}': {}", event.op.name, what);
  const bool idle = node.kind == Node::copy && (event.op.kind == OpKind::eval || event.op.seq != node.seq);
  if (idle) return fmt::format("{}, with sequence {} idle", what, node.seq);
  return node.seq == 0 && event.op.pieces.size() <= 1 ? what : fmt::format("{}, sequence {}", what, node.seq);
}

Finding first_divergence(const Evidence& evidence, const Judgement& judgement) {
  const Comparison& first = *judgement.first();
  const Node& node = evidence.history()[first.node];
  Diagnosis diagnosis = diagnose(*judgement.first_case, first);
  Finding finding = locate(evidence.model, evidence.trace.header(), node, first.id);
  finding.score = first.score;
  finding.cause = diagnosis.cause;
  finding.message = std::move(diagnosis.message);
  finding.candidates = std::move(diagnosis.candidates);
  finding.extent = std::move(diagnosis.extent);
  if (node.kind == Node::eval) finding.untapped = untapped_sources(evidence, first.node, first.id);
  finding.next_taps = next_taps(finding.untapped);
  for (const Comparison* before = judgement.comparisons.data(); before != &first; ++before) {
    if (evidence.history()[before->node].event == node.event && before->id != first.id && !before->waived)
      finding.last_sound = before->id;
  }
  return finding;
}

std::vector<std::string> conventions_in_force(const TraceHeader& header, const CheckOptions& options) {
  std::set<std::string> names(options.conventions.begin(), options.conventions.end());
  if (!options.no_conventions) names.insert(header.conventions.begin(), header.conventions.end());
  return {names.begin(), names.end()};
}

// Counts what each waiver lets pass. A waiver with a cause holds only where the diagnosis finds that cause.
Excuse excuse_by(const std::vector<Waiver>& waivers, std::vector<int>& counts) {
  counts.assign(waivers.size(), 0);
  return [&](const Comparison& comparison, const std::function<Case()>& make_case) {
    std::optional<Cause> cause;
    for (size_t i = 0; i < waivers.size(); ++i) {
      if (!waivers[i].covers(comparison.id)) continue;
      if (waivers[i].cause && !cause) cause = diagnose(make_case(), comparison).cause;
      if (waivers[i].cause && waivers[i].cause != cause) continue;
      ++counts[i];
      return true;
    }
    return false;
  };
}

}  // namespace

Finding locate(const Model& model, const TraceHeader& header, const Node& node, TensorId id) {
  Finding finding{.step = node.step,
                  .seq = node.seq,
                  .tensor = id,
                  .during = describe_event(header.events[node.event], node)};
  if (id.layer != kNoLayer) finding.mixer = mixer_name(model.layers[id.layer].mixer);
  return finding;
}

std::optional<Finding> control_failure(const TraceHeader& header, const History& history) {
  for (const Misstep& m : history.missteps()) {
    return finding_of({m.step, m.seq, m.no_tokens ? Cause::no_progress : Cause::wrong_tokens, m.message});
  }
  return header.failure ? std::optional(finding_of(*header.failure)) : std::nullopt;
}

ScenarioResult check_trace(const Model& model, const Trace& trace, const CheckOptions& options,
                           TraceSink* reference) {
  std::vector<Convention::Kind> conventions;
  for (const std::string& name : conventions_in_force(trace.header(), options))
    conventions.push_back(convention_named(name, "conventions").kind);
  const Evidence evidence(model, trace, conventions);
  ScenarioResult result{.name = trace.header().scenario, .steps = trace.header().steps};
  const Judgement judgement = judge(evidence, excuse_by(options.waivers, result.waived));
  summarise(evidence, judgement, result);
  if (options.impact) result.impact = measure_impact(evidence, reference);

  // Within a step, a wrong tensor comes before what it leads to.
  result.first = control_failure(trace.header(), evidence.history());
  const auto not_later = [&](int step) { return !result.first || step <= result.first->step; };
  if (judgement.wrong_token && not_later(judgement.wrong_token->step))
    result.first = finding_of(*judgement.wrong_token);
  if (judgement.first() && not_later(judgement.first()->step))
    result.first = first_divergence(evidence, judgement);

  if (options.max_kl && result.impact && !result.first && result.impact->max_kl > *options.max_kl) {
    result.first = {
        .step = result.impact->worst_step,
        .seq = result.impact->worst_seq,
        .tensor = TensorId{kNoLayer, Stage::logits},
        .message = fmt::format(
            "no tensor is beyond its rounding noise, but the logits' KL of {:.3g} is over --max-kl {:g}",
            result.impact->max_kl, *options.max_kl)};
  }
  if (!result.first) result.reason = doubt(evidence, judgement, result);
  if (!result.first && result.reason.empty() && options.max_kl && !result.impact)
    result.reason = "--max-kl needs logits, and the trace has none";
  result.verdict = result.first            ? Verdict::diverged
                   : result.reason.empty() ? Verdict::pass
                                           : Verdict::inconclusive;
  return result;
}

Report start_report(const std::string& name, const Model& model, const CheckOptions& options) {
  Report report{
      .model = name, .family = model.family, .fingerprint = model.fingerprint, .waivers = options.waivers};
  const StageTable table(model);
  for (const StageInfo& stage : table.all()) report.tensors.push_back(stage.id);
  return report;
}

EngineFacts engine_facts(const TraceHeader& header, const CheckOptions& options, const std::string& fault) {
  return {header.engine,
          header.device,
          header.kernels,
          header.precision.json_text(),
          std::string(info(header.precision.activations()).name),
          fault,
          conventions_in_force(header, options)};
}

}  // namespace firstdiff
