#include "harness/report/wording.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "harness/report/part_text.h"
#include "harness/trace/conventions.h"

namespace firstdiff {
namespace {

bool is_exact(const Baseline& baseline) { return baseline.atol == 0 && baseline.rtol == 0; }

// What a passing tensor is.
std::string passing(const Report& report) {
  if (!report.baseline) return "within rounding noise";
  return is_exact(*report.baseline) ? "equal" : "within the bound";
}

std::string score_in_units(const Report& report, double score) {
  return three_digits(score) + (report.baseline ? " × the bound" : " × rounding noise");
}

std::string coverage_text(const Report& report) {
  const Coverage coverage = report.coverage();
  std::string gaps;
  if (coverage.nowhere.size() > coverage.everywhere.size() + coverage.partly.size()) {
    std::vector<std::string> tapped = coverage.everywhere;
    tapped.insert(tapped.end(), coverage.partly.begin(), coverage.partly.end());
    if (!tapped.empty()) gaps = fmt::format("; only {}", fmt::join(tapped, ", "));
  } else if (!coverage.nowhere.empty()) {
    gaps = fmt::format("; not {}", fmt::join(coverage.nowhere, ", "));
  }
  if (report.baseline)
    return fmt::format("{} of {} in both traces{}", coverage.tapped, counted(coverage.tensors, "tensor name"),
                       gaps);
  const bool of_a_part = std::ranges::any_of(report.scenarios, &ScenarioResult::is_of_a_part);
  return fmt::format("{} of the model's {} tensors in every {}step{}", coverage.tapped, coverage.tensors,
                     of_a_part ? "chosen " : "", gaps);
}

std::string impact_text(const Impact& impact) {
  std::string top = fmt::format("the top token agrees in {:.3g} % of rows", 100 * impact.top1_agreement);
  if (impact.top1_agreement == 1) top = "the top token never changes";
  if (impact.first_changed_step)
    top += fmt::format(", and first changes in step {}", *impact.first_changed_step);
  return fmt::format("KL {:.2g}; {}", impact.max_kl, top);
}

// "layers.2.input, mixer_norm, q_proj", or "layers.0.output to layers.30.output"
std::string tap_list(const std::vector<TensorId>& taps) {
  if (taps.size() > 2 && taps.front().stage == taps.back().stage)
    return name_of(taps.front()) + " to " + name_of(taps.back());
  std::vector<std::string> names;
  names.reserve(taps.size());
  for (size_t i = 0; i < taps.size(); ++i) {
    names.push_back(i > 0 && taps[i].layer == taps[i - 1].layer ? std::string(name_of(taps[i].stage))
                                                                : name_of(taps[i]));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

Conclusion first_conclusion(const Report& report, const ScenarioResult& result) {
  const Finding& first = *result.first;
  Conclusion c = conclusion_of(report, result, first);
  const std::string sound = report.baseline ? passing(report) : "within noise";
  const bool has_gap = may_follow_unjudged(result, first);
  if (first.last_sound) {
    c.facts.push_back(
        {"before", fmt::format("every {} tensor up to {}{} is {}", has_gap ? "judged" : "tapped",
                               name_of(*first.last_sound),
                               first.last_sound_at.empty() ? "" : " (" + first.last_sound_at + ")", sound)});
  } else if (first.step > 0 && result.compared > 0 && !has_gap && first.cause != Cause::tokenizer) {
    c.facts.push_back({"before", "every tensor of the earlier steps is " + sound});
  }
  const auto all = divergences_of(result);
  if (first.cause == Cause::tokenizer && report.token_check && !report.token_check->pieces.empty())
    c.facts.push_back({"tokens", report.token_check->pieces});
  if (all.size() > 1) {
    const Finding& next = *all[1];
    c.facts.push_back(
        {"also", fmt::format("{} at step {} ({}){}", next.tensor ? name_of(*next.tensor) : "a failure",
                             next.step, name_of(next.cause),
                             all.size() > 2 ? fmt::format(", and {} more", all.size() - 2) : "")});
  }
  return c;
}

// What a pass does not mean: that the engine computes the model's own formulas, or that all of it was seen.
std::string reservations(const Report& report) {
  std::vector<std::string> departures;
  for (const auto& [name, effect] : report.conventions()) {
    departures.push_back(!effect        ? name
                         : *effect == 0 ? name + ", which changes nothing here"
                                        : fmt::format("{}, which moves the last layer's output by up to {} %",
                                                      name, three_digits(100 * *effect)));
  }
  std::string text;
  if (!departures.empty())
    text = fmt::format("; the engine departs from the model by {}", fmt::join(departures, ", and by "));
  if (const std::string unchecked = report.unchecked(); !unchecked.empty()) text += "; " + unchecked;
  return text;
}

std::string describe_reference(const Report& report) {
  if (report.reference == "builtin") return "the built-in reference";
  const auto remarked =
      std::ranges::find_if(report.scenarios, [](const ScenarioResult& s) { return !s.remark.empty(); });
  return fmt::format("the model's PyTorch source, from {}{}",
                     report.reference.substr(report.reference.starts_with(':') ? 1 : 0),
                     remarked == report.scenarios.end() ? "" : "; " + remarked->remark);
}

Conclusion pass_conclusion(const Report& report) {
  const auto skipped = std::ranges::count(report.scenarios, Verdict::skipped, &ScenarioResult::verdict);
  const int tokens = report.total(&ScenarioResult::tokens);
  int waived = 0;
  for (size_t i = 0; i < report.waivers.size(); ++i) waived += report.waived(i).count;
  const int passed = report.compared() - waived;
  Conclusion c{fmt::format(
      "{} {}",
      tokens > 0 ? counted(passed, "tensor") + " and " + counted(tokens, "generated token") + " are"
                 : counted(passed, "tensor", "is", "are"),
      passing(report))};
  if (waived > 0) c.headline += fmt::format("; {} more {} waived", waived, waived == 1 ? "was" : "were");
  if (skipped > 0) c.headline += "; " + counted(skipped, "scenario", "was", "were") + " skipped";
  c.headline += reservations(report);
  if (const auto worst = report.worst())
    c.facts.push_back({"worst", score_in_units(report, worst->value) + ", in " + name_of(worst->tensor)});
  if (const auto s = report.sensitivity()) {
    c.facts.push_back(
        {"sees", fmt::format("an error of {} in a typical tensor, and of {} in {}", percent(s->typical),
                             percent(s->worst.value), name_of(s->worst.tensor))});
  }
  return c;
}

std::string result_in_brief(const Report& report, const ScenarioResult& result) {
  if (const auto& first = result.first) {
    return fmt::format("{}: {}{}", place_of(*first), name_of(first->cause),
                       first->layers.size() > 1 ? ", in " + numbered("layer", first->layers) : "");
  }
  if (result.verdict != Verdict::pass) return result.reason;
  if (!result.worst) return counted(result.compared, "tensor", "is", "are") + " " + passing(report);
  return fmt::format("{}, worst score {:.2f}", counted(result.compared, "tensor"), result.worst->value);
}

}  // namespace

Facts setting_of(const Report& report) {
  Facts facts;
  if (!report.model.empty()) {
    facts.push_back(
        {"model", fmt::format("{} ({}){}", report.model, report.family,
                              report.revision.empty() ? "" : ", at revision " + report.revision)});
  }
  if (const auto& baseline = report.baseline) {
    facts.push_back({"A", baseline->path + ": " + describe(baseline->engine)});
    facts.push_back({"B", baseline->other_path + ": " + describe(report.engine)});
    facts.push_back({"bound", is_exact(*baseline)
                                  ? "none: values must be equal"
                                  : fmt::format("|B - A| ≤ {:g} + {:g} × |A|, in each element",
                                                baseline->atol, baseline->rtol)});
  } else {
    if (!report.reference.empty()) facts.push_back({"against", describe_reference(report)});
    facts.push_back({"engine", describe(report.engine)});
    for (const std::string& name : report.engine.conventions)
      facts.push_back(
          {"declared",
           name + ": " +
               report.known_conventions[find_convention(report.known_conventions, name, "the report")]
                   .summary});
  }
  for (size_t i = 0; i < report.waivers.size(); ++i) {
    const auto [count, largest] = report.waived(i);
    const std::string size =
        largest > 0 ? fmt::format(", with errors up to {} %", three_digits(100 * largest)) : "";
    facts.push_back({"waived", fmt::format("{} of {}{}: {}", counted(count, "divergence"),
                                           report.waivers[i].describe(), size, report.waivers[i].reason)});
  }
  if (!report.prompt.empty()) facts.push_back({"prompt", report.prompt});
  if (const auto& check = report.token_check; check && !check->differs_at)
    facts.push_back({"tokens", "the engine's first " +
                                   (check->tokens == 1 ? "is" : fmt::format("{} are", check->tokens)) +
                                   " the tokenizer's for the prompt"});
  facts.push_back({"tapped", coverage_text(report)});
  if (report.scenarios.size() == 1)
    facts.push_back(
        {"scenario", report.scenarios[0].name + ", " + counted(report.scenarios[0].steps, "step")});
  std::vector<std::string> versions;
  versions.reserve(report.versions.size());
  for (const auto& [name, version] : report.versions) versions.push_back(fmt::format("{} {}", name, version));
  if (!versions.empty()) facts.push_back({"version", fmt::format("{}", fmt::join(versions, ", "))});
  return facts;
}

Conclusion conclusion_of(const Report& report) {
  Conclusion c{report.reason()};
  if (const ScenarioResult* diverged = report.first_diverged()) {
    c = first_conclusion(report, *diverged);
  } else if (report.verdict() == Verdict::pass) {
    c = pass_conclusion(report);
  }
  if (const ScenarioResult* result =
          report.scenarios.size() == 1 ? report.scenarios.data() : report.first_diverged()) {
    for (Fact& fact : part_facts(*result)) c.facts.push_back(std::move(fact));
  }
  if (const auto impact = report.impact()) {
    c.facts.push_back(
        {"impact",
         impact_text(*impact) + (report.has_choices ? "; this includes near-ties between experts" : "")});
  }
  return c;
}

Conclusion conclusion_of(const Report& report, const ScenarioResult& result, const Finding& finding) {
  Conclusion c{(report.scenarios.size() > 1 ? result.name + ", " : "") + place_of(finding)};
  // Without a model, `diff` has no hypotheses to try.
  const bool has_cause = finding.cause != Cause::unexplained && finding.cause != Cause::undiagnosed;
  c.facts.push_back(report.baseline && !has_cause
                        ? Fact{"differs", finding.message}
                        : Fact{"cause", fmt::format("{}: {}", name_of(finding.cause), finding.message)});
  if (!finding.mapping.empty()) c.facts.push_back({"mapping", finding.mapping});
  if (finding.layers.size() > 1) {
    const char* claim = has_cause ? "the same mistake is in " : "the same stage diverges in ";
    c.facts.push_back({"layers", claim + numbered("layer", finding.layers)});
  }
  if (const std::string formula = formula_of(report, finding.tensor); !formula.empty())
    c.facts.push_back({"formula", formula});
  if (!finding.tapped_at.empty()) c.facts.push_back({"tap", finding.tapped_at});
  if (!finding.source.empty()) c.facts.push_back({"source", finding.source});
  const std::string where = finding.extent.empty() ? "" : "in " + finding.extent;
  if (finding.score && std::isfinite(*finding.score)) {
    c.facts.push_back(
        {"error", score_in_units(report, *finding.score) + (where.empty() ? "" : ", " + where)});
  } else if (!where.empty()) {
    c.facts.push_back({"error", where});
  }
  if (!finding.untapped.empty()) {
    c.facts.push_back({"span", fmt::format("the bug is between {} and here, where {} not tapped",
                                           name_of(finding.untapped.front()),
                                           counted(std::ssize(finding.untapped), "tensor", "is", "are"))});
    c.facts.push_back({"next", "tap " + tap_list(finding.next_taps)});
  }
  if (!finding.unseen.empty()) c.facts.push_back({"unseen", finding.unseen});
  if (may_follow_unjudged(result, finding))
    c.facts.push_back({"caution", "only a part was judged, so an earlier divergence may lie outside it"});
  return c;
}

std::string formula_of(const Report& report, std::optional<TensorId> tensor) {
  const auto found = tensor ? report.formulas.find(*tensor) : report.formulas.end();
  return found == report.formulas.end() ? "" : fmt::format("{} = {}", name_of(tensor->stage), found->second);
}

std::string outline_of(const Report& report, const ScenarioResult& result) {
  std::string outline = result_in_brief(report, result);
  if (result.is_of_a_part()) outline += "; judged only " + describe(*result.part, result.part->judged);
  return outline;
}

std::string describe(const EngineFacts& engine) {
  // A dump may name its device, and says no more.
  std::string where;
  if (engine.kernels == "gpu") where = "; kernels ran on a GPU";
  if (engine.kernels == "emulated") where = "; kernels were emulated, not run on a GPU";
  if (engine.kernels == "cpu") where = "; ran on the CPU";
  if (!engine.device.empty() && (where.empty() || engine.device != "CPU"))
    where += where.empty() ? "; on " + engine.device : " (" + engine.device + ")";
  std::string ranks;
  if (engine.tensor_ranks > 1) ranks += fmt::format(", {} tensor-parallel ranks", engine.tensor_ranks);
  if (engine.pipeline_stages > 1)
    ranks +=
        fmt::format("{} {} pipeline stages", ranks.empty() ? "," : " in each of", engine.pipeline_stages);
  return fmt::format("{}, {}{}{}{}", engine.name, engine.activations, ranks,
                     engine.fault.empty() ? "" : ", with the fault " + engine.fault, where);
}

std::string place_of(const Finding& finding) {
  std::string place = fmt::format("step {}", finding.step);
  if (!finding.during.empty()) place += fmt::format(" ({})", finding.during);
  if (!finding.tensor)
    return finding.ranks.empty() ? place : place + ", on " + numbered("rank", finding.ranks);
  if (finding.tensor->layer != kNoLayer) place += fmt::format(", layer {}", finding.tensor->layer);
  if (!finding.mixer.empty()) place += fmt::format(" ({})", finding.mixer);
  place += fmt::format(", {}", name_of(finding.tensor->stage));
  return finding.ranks.empty() ? place : place + ", on " + numbered("rank", finding.ranks);
}

std::string numbered(std::string_view noun, const std::vector<int>& numbers) {
  std::vector<std::string> runs;
  for (size_t first = 0, end = 0; first < numbers.size(); first = end) {
    for (end = first + 1; end < numbers.size() && numbers[end] == numbers[end - 1] + 1;) ++end;
    if (end - first < 3) end = first + 1;
    runs.push_back(end - first == 1 ? std::to_string(numbers[first])
                                    : fmt::format("{} to {}", numbers[first], numbers[end - 1]));
  }
  if (runs.size() < 2)
    return fmt::format("{}{} {}", noun, numbers.size() > 1 ? "s" : "", fmt::join(runs, ""));
  return fmt::format("{}s {} and {}", noun, fmt::join(runs.begin(), runs.end() - 1, ", "), runs.back());
}

std::string three_digits(double value) {
  if (std::isnan(value)) return "NaN";
  return value >= 100 && value < 1e6 ? fmt::format("{:.0f}", value) : fmt::format("{:.3g}", value);
}

std::vector<const Finding*> divergences_of(const ScenarioResult& result) {
  std::vector<const Finding*> all;
  const auto& first = result.first;
  if (first) all.push_back(&*first);
  for (const Finding& f : result.divergences) {
    if (!first || f.tensor != first->tensor || f.step != first->step || f.seq != first->seq ||
        (!f.tensor && f.cause != first->cause))
      all.push_back(&f);
  }
  return all;
}

}  // namespace firstdiff
