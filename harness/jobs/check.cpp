#include "harness/jobs/check.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "harness/diagnose/diagnose.h"
#include "harness/diagnose/suspects.h"
#include "harness/jobs/model_source.h"
#include "harness/jobs/reach.h"
#include "harness/jobs/waiving.h"
#include "harness/judge/impact.h"
#include "harness/result/moment.h"
#include "harness/trace/conventions.h"

namespace firstdiff {
namespace {

// A diagnosis takes seconds on a real model.
constexpr size_t kMostDiagnosed = 6;

Finding finding_of(const Failure& failure) {
  return {.step = failure.step, .seq = failure.seq, .cause = failure.cause, .message = failure.message};
}

// Where every layer diverges, the engine may have other weights. Only some of the layers cannot show that, so
// such a part just notes what would follow.
void weigh_other_weights(const Case& c, const Comparison& first, ScenarioResult& result,
                         Diagnosis& diagnosis) {
  const std::optional<int> layers = layers_all_diverging(result.tensors, first.node);
  if (!layers || diagnosis.cause != Cause::unexplained || !diagnosis.candidates.empty()) return;
  if (!result.part || result.part->has_every_block()) {
    if (*layers > 1) suspect_other_weights(c, first, diagnosis);
    return;
  }
  Diagnosis everywhere = diagnosis;
  suspect_other_weights(c, first, everywhere);
  MergeFacts& facts = result.part->for_merge;
  facts.cause_if_everywhere = everywhere.cause;
  facts.message_if_everywhere = std::move(everywhere.message);
  facts.candidates_if_everywhere = std::move(everywhere.candidates);
}

Finding finding_of(const Evidence& evidence, const Judgement& judgement, const Comparison& first,
                   Effort effort, ScenarioResult& result) {
  const Node& node = evidence.history()[first.node];
  Finding finding = locate(evidence.model, evidence.trace.header(), node, first.id);
  finding.moment = first.node;
  finding.score = first.score;
  if (const auto scene = judgement.scenes.find(first.id); scene != judgement.scenes.end()) {
    const Case c(evidence, scene->second);
    Diagnosis diagnosis = diagnose(c, first, effort);
    if (&first == judgement.first()) weigh_other_weights(c, first, result, diagnosis);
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

// The earliest divergence of each tensor name. One that is in every layer is listed once, and so are several
// such stages that have one cause.
std::vector<Finding> divergences(const Evidence& evidence, const Judgement& judgement, const Waiving& waiving,
                                 size_t most, ScenarioResult& result) {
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
                                                 : Effort::brief,
                                 result);
    if (is_repeat && (!is_named(finding.cause) || finding.cause == found[like->second].cause)) continue;
    if (const std::string why = waiving.refusal(c); !why.empty()) finding.message += "; " + why;

    const std::vector<int> layers =
        is_repeat ? std::vector<int>() : layers_alike(result.tensors, c.node, c.id.stage);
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
  const std::optional<ChosenPart> chosen = choose_part(evidence, options.part);
  if (chosen && options.max_kl) throw InputError(trace.file(), kNoKlOfPart);
  if (chosen && options.note && !chosen->part.replayed.empty()) options.note(chosen->part.replayed);
  std::optional<FreeRun> free_run;
  if (options.impact && !chosen) free_run.emplace(evidence, reference);
  Waiving waiving(evidence, options.waivers);
  JudgeOptions how{.excuse = std::bind_front(&Waiving::excuses, &waiving),
                   .free_run = free_run ? &*free_run : nullptr,
                   .scenes = options.impact ? kMostDiagnosed : 1,
                   .details = options.impact,
                   .progress = options.progress};
  if (chosen) how.selection = &chosen->judged;
  Judgement judgement = chosen && is_empty(chosen->part.judged) ? Judgement() : judge(evidence, how);
  Doubts doubts = summarise(evidence, chosen ? chosen->judged : Selection::all(evidence), judgement, result);
  result.waived = tally_waived(waiving.waived(), options.waivers.size());
  if (chosen) {
    summarise_part(evidence, *chosen, result);
    result.part->for_merge.doubts = {doubts.gap,
                                     doubts.other.empty() ? trace.header().second_run.doubt : doubts.other};
    result.part->for_merge.waived = waiving.waived();
  }
  for (const Comparison& c : judgement.comparisons) result.tensors.push_back(c.measured());
  if (options.progress && judgement.first()) options.progress("looking for the cause");
  result.divergences = divergences(evidence, judgement, waiving, options.impact ? kMostListed : 1, result);
  if (options.impact) {
    result.moments = moments_of(trace.header(), evidence.history());
    result.details = std::move(judgement.details);
  } else {
    result.tensors = {};
  }
  if (free_run) {
    result.impact = measure_impact(evidence, *free_run, result.moments);
    for (Measured& tensor : result.tensors) tensor.accumulated = free_run->drift(tensor.moment, tensor.id);
    for (const size_t convention : evidence.conventions)
      result.convention_effects[model.conventions[convention].name] = free_run->effect_of(convention);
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
  if (doubts.other.empty() && options.max_kl && !result.impact)
    doubts.other = "--max-kl needs logits, and the trace has none";
  settle_verdict(doubts, result);
  if (options.review) options.review(evidence, judgement, result);
  return result;
}

Report start_report(const std::string& name, const Reference& model, const CheckOptions& options) {
  Report report = start_report(name, static_cast<const ModelFacts&>(model), options);
  report.formulas = model.equations();
  return report;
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
                .reference = model.reference,
                .revision = hub_revision(model.path)};

  for (const StageInfo& stage : model.schema.all()) {
    report.tensors.push_back(stage.id);
    if (stage.is_state()) report.states[stage.id.stage] = stage.kind;
    if (stage.chosen > 0) report.has_choices = true;
    if (stage.is_copy() && !is_common(stage.id.stage)) report.aliases.push_back(stage.id);
  }
  std::ranges::sort(report.aliases);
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
