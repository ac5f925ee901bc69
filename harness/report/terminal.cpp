#include "harness/report/terminal.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "harness/trace/conventions.h"

namespace firstdiff {
namespace {

class Lines {
 public:
  template <class... Args>
  void add(fmt::format_string<Args...> format, Args&&... args) {
    text += one_line(fmt::format(format, std::forward<Args>(args)...)) + "\n";
  }
  std::string text;
};

std::string times_noise(double score) {
  return score >= 100 && score < 1e6 ? fmt::format("{:.0f}", score) : fmt::format("{:.3g}", score);
}

void add_coverage(Lines& out, const Coverage& coverage) {
  std::string gaps;
  if (coverage.nowhere.size() > coverage.everywhere.size() + coverage.partly.size()) {
    std::vector<std::string> tapped = coverage.everywhere;
    tapped.insert(tapped.end(), coverage.partly.begin(), coverage.partly.end());
    if (!tapped.empty()) gaps = fmt::format("; only {}", fmt::join(tapped, ", "));
  } else if (!coverage.nowhere.empty()) {
    gaps = fmt::format("; not {}", fmt::join(coverage.nowhere, ", "));
  }
  out.add("tapped    {} of the model's {} tensors in every step{}", coverage.tapped, coverage.tensors, gaps);
}

void add_scenario_table(Lines& out, const Report& report) {
  size_t width = 0;
  for (const ScenarioResult& s : report.scenarios) width = std::max(width, s.name.size());
  for (const ScenarioResult& s : report.scenarios) {
    std::string detail = s.reason;
    if (s.first) detail = fmt::format("{}: {}", place_of(*s.first), name_of(s.first->cause));
    if (s.verdict == Verdict::pass && s.worst)
      detail = fmt::format("{} tensors, worst score {:.2f}", s.compared, s.worst->value);
    out.add("  {:<{}}  {:<12}  {}", s.name, width, name_of(s.verdict), detail);
  }
}

void add_impact(Lines& out, const std::optional<Impact>& impact) {
  if (!impact) return;
  std::string top = fmt::format("the top token agrees in {:.3g} % of rows", 100 * impact->top1_agreement);
  if (impact->top1_agreement == 1) top = "the top token never changes";
  if (impact->first_changed_step)
    top += fmt::format(", and first changes in step {}", *impact->first_changed_step);
  out.add("  impact  KL {:.2g}; {}", impact->max_kl, top);
}

// "layers.2.input, mixer_norm, q_proj", or "layers.0.output to layers.30.output"
std::string tap_list(const std::vector<TensorId>& taps) {
  if (taps.size() > 2 && taps.front().stage == taps.back().stage)
    return name_of(taps.front()) + " to " + name_of(taps.back());
  std::vector<std::string> names;
  for (size_t i = 0; i < taps.size(); ++i) {
    names.push_back(i > 0 && taps[i].layer == taps[i - 1].layer ? std::string(name_of(taps[i].stage))
                                                                : name_of(taps[i]));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

void add_divergence(Lines& out, const Report& report, const ScenarioResult& result) {
  const Finding& first = *result.first;
  out.add("DIVERGED  {}{}", report.scenarios.size() > 1 ? result.name + ", " : "", place_of(first));
  out.add("  cause   {}: {}", name_of(first.cause), first.message);
  if (first.score && std::isfinite(*first.score)) {
    out.add("  error   {} × rounding noise{}{}", times_noise(*first.score),
            first.extent.empty() ? "" : ", in ", first.extent);
  } else if (!first.extent.empty()) {
    out.add("  error   in {}", first.extent);
  }
  if (!first.untapped.empty()) {
    out.add("  span    the bug is between {} and here, where {} tensors are not tapped",
            name_of(first.untapped.front()), first.untapped.size());
    out.add("  next    tap {}", tap_list(first.next_taps));
  }
  if (first.last_sound) {
    out.add("  before  every tapped tensor up to {} is within noise", name_of(*first.last_sound));
  } else if (first.step > 0 && result.compared > 0) {
    out.add("  before  every tensor of the earlier steps is within noise");
  }
}

void add_pass(Lines& out, const Report& report) {
  const auto skipped = std::ranges::count(report.scenarios, Verdict::skipped, &ScenarioResult::verdict);
  const int tokens = report.total(&ScenarioResult::tokens);
  int waived = 0;
  for (size_t i = 0; i < report.waivers.size(); ++i) waived += report.waived(i);
  out.add("PASS  {} tensors{} are within rounding noise{}{}", report.compared() - waived,
          tokens > 0 ? fmt::format(" and {} generated token{}", tokens, tokens > 1 ? "s" : "") : "",
          waived > 0 ? fmt::format("; {} more were waived", waived) : "",
          skipped > 0 ? fmt::format("; {} scenarios were skipped", skipped) : "");
  if (const auto worst = report.worst())
    out.add("  worst   {:.2f} × rounding noise, in {}", worst->value, name_of(worst->tensor));
  if (const auto s = report.sensitivity()) {
    out.add("  sees    an error of {:.2g} % in a typical tensor, and of {:.2g} % in {}", 100 * s->typical,
            100 * s->worst.value, name_of(s->worst.tensor));
  }
}

}  // namespace

std::string one_line(std::string_view text) { return printable(text, 2000); }

std::string describe(const EngineFacts& engine) {
  std::string where = "the trace does not say whether its kernels ran on a GPU or were emulated";
  if (engine.kernels == "gpu") where = "kernels ran on a GPU";
  if (engine.kernels == "emulated") where = "kernels were emulated, not run on a GPU";
  if (engine.kernels == "cpu") where = "ran on the CPU";
  if (!engine.device.empty() && engine.device != "CPU") where += fmt::format(" ({})", engine.device);
  return fmt::format("{}, {}{}; {}", engine.name, engine.activations,
                     engine.fault.empty() ? "" : ", with the fault " + engine.fault, where);
}

std::string place_of(const Finding& finding) {
  std::string place = fmt::format("step {}", finding.step);
  if (!finding.during.empty()) place += fmt::format(" ({})", finding.during);
  if (!finding.tensor) return place;
  if (finding.tensor->layer != kNoLayer)
    place += fmt::format(", layer {} ({})", finding.tensor->layer, finding.mixer);
  return fmt::format("{}, {}", place, name_of(finding.tensor->stage));
}

std::string to_terminal_text(const Report& report) {
  Lines out;
  out.add("model     {} ({})", report.model, report.family);
  out.add("engine    {}", describe(report.engine));
  for (const std::string& name : report.engine.conventions)
    out.add("declared  {}: {}", name, convention_named(name, "the report").summary);
  for (size_t i = 0; i < report.waivers.size(); ++i) {
    out.add("waived    {} divergences of {}: {}", report.waived(i), report.waivers[i].describe(),
            report.waivers[i].reason);
  }
  add_coverage(out, report.coverage());
  if (report.scenarios.size() == 1) {
    out.add("scenario  {}, {} steps", report.scenarios[0].name, report.scenarios[0].steps);
  } else {
    add_scenario_table(out, report);
  }
  out.add("");
  if (const ScenarioResult* diverged = report.first_diverged()) {
    add_divergence(out, report, *diverged);
  } else if (report.verdict() == Verdict::pass) {
    add_pass(out, report);
  } else {
    out.add("INCONCLUSIVE  {}", report.reason());
  }
  add_impact(out, report.impact());
  if (!report.file.empty()) out.add("  report  {}", report.file);
  return out.text;
}

}  // namespace firstdiff
