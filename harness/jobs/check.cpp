#include "harness/jobs/check.h"

#include <fmt/format.h>

#include <algorithm>

#include "harness/diagnose/diagnose.h"
#include "harness/diagnose/suspects.h"
#include "harness/jobs/reach.h"
#include "harness/jobs/waiving.h"
#include "harness/judge/impact.h"
#include "harness/result/moment.h"
#include "harness/trace/conventions.h"

namespace firstdiff {
namespace {

// Beside the first divergence: a diagnosis takes seconds on a real model, and a list must end somewhere.
constexpr size_t kMostDiagnosed = 6, kMostListed = 100;

Finding finding_of(const Failure& failure) {
  return {.step = failure.step, .seq = failure.seq, .cause = failure.cause, .message = failure.message};
}

// The verdict stands without a cause, so a rival that does not fit an unusual model must not cost it.
Diagnosis diagnose_or_say_why_not(const Case& c, const Comparison& first, Effort effort) {
  try {
    return diagnose(c, first, effort);
  } catch (const std::logic_error& error) {
    return {Cause::undiagnosed,
            fmt::format("the search for a cause failed, by a fault of firstdiff's: {}", error.what())};
  }
}

Finding finding_of(const Evidence& evidence, const Judgement& judgement, const Comparison& first,
                   Effort effort) {
  const Node& node = evidence.history()[first.node];
  Finding finding = locate(evidence.model, evidence.trace.header(), node, first.id);
  finding.moment = first.node;
  finding.score = first.score;
  if (const auto scene = judgement.scenes.find(first.id); scene != judgement.scenes.end()) {
    const Case c(evidence, scene->second);
    Diagnosis diagnosis = diagnose_or_say_why_not(c, first, effort);
    if (&first == judgement.first() && diagnosis.cause == Cause::unexplained && diagnosis.candidates.empty())
      suspect_other_weights(c, judgement, diagnosis);
    finding.cause = diagnosis.cause;
    finding.message = std::move(diagnosis.message);
    finding.candidates = std::move(diagnosis.candidates);
    finding.layers = std::move(diagnosis.layers);
    finding.sites = std::move(diagnosis.sites);
    finding.extent = std::move(diagnosis.extent);
    finding.source = std::move(diagnosis.source);
  } else {
    finding.cause = Cause::undiagnosed;
    finding.message = fmt::format("no cause was sought, as that is done for {} divergences at most",
                                  judgement.scenes.size());
  }
  if (node.kind == Node::eval) finding.untapped = untapped_sources(evidence, first.node, first.id);
  finding.unseen = unseen_rows(evidence, first.node, first.id);
  finding.next_taps = next_taps(finding.untapped);
  for (const Comparison* before = judgement.comparisons.data(); before != &first; ++before) {
    if (evidence.history()[before->node].event == node.event && before->id != first.id && !before->waived &&
        !before->diverged())
      finding.last_sound = before->id;
  }
  return finding;
}

// The layers that show a tensor's stage in its step, if there are several and it diverges in all of them.
std::vector<int> layers_alike(const Judgement& judgement, const Comparison& first) {
  std::vector<int> layers;
  for (const Comparison& c : judgement.comparisons) {
    if (c.node != first.node || c.id.stage != first.id.stage || c.id.layer == kNoLayer) continue;
    if (!c.diverged()) return {};
    layers.push_back(c.id.layer);
  }
  return layers.size() > 1 ? layers : std::vector<int>();
}

bool is_named(Cause cause) { return cause != Cause::unexplained && cause != Cause::undiagnosed; }

// The earliest divergence of each tensor name. One that is in every layer is listed once, and so are several
// such stages that have one cause.
std::vector<Finding> divergences(const Evidence& evidence, const Judgement& judgement, const Waiving& waiving,
                                 size_t most) {
  std::vector<Finding> found;
  std::set<TensorId> seen;
  std::map<TensorId, size_t> listed_as;  // the place of the finding that stands for a tensor
  for (const Comparison& c : judgement.comparisons) {
    if (!c.diverged() || !seen.insert(c.id).second ||
        (found.size() >= most && !judgement.scenes.contains(c.id)))
      continue;
    const auto like = listed_as.find(c.id);
    const bool is_repeat = like != listed_as.end();
    Finding finding = finding_of(evidence, judgement, c,
                                 is_repeat       ? Effort::usual
                                 : found.empty() ? Effort::full
                                                 : Effort::brief);
    if (is_repeat && (!is_named(finding.cause) || finding.cause == found[like->second].cause)) continue;
    if (const std::string why = waiving.refusal(c); !why.empty()) finding.message += "; " + why;

    const std::vector<int> layers = is_repeat ? std::vector<int>() : layers_alike(judgement, c);
    const auto same = std::ranges::find_if(found, [&](const Finding& other) {
      return !layers.empty() && other.layers == layers && is_named(other.cause) &&
             other.cause == finding.cause;
    });
    for (const int layer : layers) listed_as[{layer, c.id.stage}] = same - found.begin();
    if (same != found.end()) {
      same->message += fmt::format("; {} too", name_of(c.id.stage));
      continue;
    }
    if (!layers.empty()) finding.layers = layers;
    found.push_back(std::move(finding));
  }
  return found;
}

std::vector<std::string> conventions_in_force(const ModelFacts& model, const TraceHeader& header,
                                              const std::string& origin, const CheckOptions& options) {
  return combine_conventions(model.conventions, options.conventions,
                             options.no_conventions ? std::vector<std::string>() : header.conventions,
                             origin);
}

}  // namespace

Finding locate(const ModelFacts& model, const TraceHeader& header, const Node& node, TensorId id) {
  Finding finding{.step = node.step, .seq = node.seq, .tensor = id, .during = moment_of(header, node).during};
  if (id.layer != kNoLayer && model.is_known()) finding.mixer = model.schema.layer_names().at(id.layer);
  return finding;
}

std::optional<Finding> control_failure(const TraceHeader& header, const History& history) {
  for (const Misstep& m : history.missteps()) {
    return finding_of({m.step, m.seq, m.no_tokens ? Cause::no_progress : Cause::wrong_tokens, m.message});
  }
  return header.failure ? std::optional(finding_of(*header.failure)) : std::nullopt;
}

ScenarioResult check_trace(const Reference& model, const Trace& trace, const CheckOptions& options,
                           TraceSink* reference) {
  const Evidence evidence(model, trace, conventions_in_force(model, trace.header(), trace.file(), options),
                          options.progress);
  ScenarioResult result{
      .name = trace.header().scenario, .steps = trace.header().steps, .remark = evidence.model.remark()};
  // Release 0.1.0 wrote a trace even then.
  if (const auto& failure = trace.header().failure;
      failure && failure->message.starts_with("while loading")) {
    result.reason = "the engine never ran: " + failure->message;
    return result;
  }
  std::optional<FreeRun> free_run;
  if (options.impact) free_run.emplace(evidence, reference);
  Waiving waiving(evidence, options.waivers);
  Judgement judgement = judge(evidence, {.excuse = std::bind_front(&Waiving::excuses, &waiving),
                                         .free_run = free_run ? &*free_run : nullptr,
                                         .scenes = options.impact ? kMostDiagnosed : 1,
                                         .details = options.impact,
                                         .progress = options.progress});
  summarise(evidence, judgement, result);
  result.waived = waiving.by_waiver();
  if (options.progress && judgement.first()) options.progress("looking for the cause");
  result.divergences = divergences(evidence, judgement, waiving, options.impact ? kMostListed : 1);
  if (free_run) {
    result.moments = moments_of(trace.header(), evidence.history());
    result.impact = measure_impact(evidence, *free_run, result.moments);
    for (const size_t convention : evidence.conventions)
      result.convention_effects[model.conventions[convention].name] = free_run->effect_of(convention);
    result.details = std::move(judgement.details);
    for (const Comparison& c : judgement.comparisons)
      result.tensors.emplace_back(c.measured()).accumulated = free_run->drift(c.node, c.id);
  }

  // Within a step, a wrong tensor comes before what it leads to.
  result.first = control_failure(trace.header(), evidence.history());
  const auto not_later = [&](int step) { return !result.first || step <= result.first->step; };
  if (judgement.wrong_token && not_later(judgement.wrong_token->step))
    result.first = finding_of(*judgement.wrong_token);
  if (judgement.first() && not_later(judgement.first()->step)) result.first = result.divergences.front();

  if (options.max_kl && result.impact && !result.first && result.impact->max_kl > *options.max_kl) {
    result.first = {
        .step = result.impact->worst_step,
        .seq = result.impact->worst_seq,
        .tensor = TensorId{kNoLayer, Stage::logits},
        .cause = Cause::undiagnosed,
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
  if (options.review) options.review(evidence, judgement, result);
  return result;
}

Report start_report(const std::string& name, const ModelFacts& model, const CheckOptions& options) {
  require_tensors(options.waivers, model.schema);
  combine_conventions(model.conventions, options.conventions, {}, {});  // throws for a misspelt one
  Report report{.model = name,
                .family = model.family,
                .fingerprint = model.fingerprint,
                .waivers = options.waivers,
                .mixers = model.schema.layer_names(),
                .known_conventions = model.conventions,
                .reference = model.reference};
  for (const StageInfo& stage : model.schema.all()) {
    report.tensors.push_back(stage.id);
    if (stage.is_state()) report.states[stage.id.stage] = stage.kind;
    if (stage.chosen > 0) report.has_choices = true;
  }
  return report;
}

EngineFacts engine_facts(const TraceHeader& header, const std::string& fault) {
  return {header.engine,
          header.device,
          header.kernels,
          header.precision.json_text(),
          header.precision.summary(),
          fault,
          header.conventions};
}

EngineFacts engine_facts(const ModelFacts& model, const TraceHeader& header, const std::string& origin,
                         const CheckOptions& options, const std::string& fault) {
  EngineFacts facts = engine_facts(header, fault);
  facts.conventions = conventions_in_force(model, header, origin, options);
  return facts;
}

}  // namespace firstdiff
