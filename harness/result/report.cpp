#include "harness/result/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace firstdiff {

std::string_view name_of(Verdict verdict) {
  constexpr std::array kNames{"pass", "diverged", "inconclusive", "skipped"};
  return kNames.at(static_cast<size_t>(verdict));
}

int exit_status(Verdict verdict) {
  if (verdict == Verdict::pass) return 0;
  return verdict == Verdict::diverged ? 1 : 3;
}

double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

void TokenVerdict::apply_to(ScenarioResult& result) const {
  if (!finding) return;
  if (result.first && !result.first->moment) result.divergences.push_back(*result.first);
  result.first = finding;
  result.verdict = Verdict::diverged;
  result.reason.clear();
}

const ScenarioResult* Report::first_diverged() const {
  const auto found = std::ranges::find(scenarios, Verdict::diverged, &ScenarioResult::verdict);
  return found == scenarios.end() ? nullptr : &*found;
}

Verdict Report::verdict() const {
  if (first_diverged()) return Verdict::diverged;
  return reason().empty() ? Verdict::pass : Verdict::inconclusive;
}

std::string Report::reason() const {
  if (first_diverged()) return {};
  for (const ScenarioResult& s : scenarios) {
    if (s.verdict == Verdict::inconclusive) return scenarios.size() > 1 ? s.name + ": " + s.reason : s.reason;
  }
  const auto skipped = std::ranges::count(scenarios, Verdict::skipped, &ScenarioResult::verdict);
  if (skipped == std::ssize(scenarios))
    return skipped == 1 ? "skipped: " + scenarios[0].reason : "every scenario was skipped";
  const auto missed = std::ranges::count_if(
      scenarios, [](const ScenarioResult& s) { return s.verdict == Verdict::skipped && s.required; });
  if (missed > 0 && require_all)
    return fmt::format("{} of {} scenarios {} skipped, and all are required", missed, scenarios.size(),
                       missed == 1 ? "was" : "were");
  return {};
}

int Report::total(int ScenarioResult::*count) const {
  int sum = 0;
  for (const ScenarioResult& s : scenarios) sum += s.*count;
  return sum;
}

Waived Report::waived(size_t waiver) const {
  Waived sum;
  for (const ScenarioResult& s : scenarios) sum += waiver < s.waived.size() ? s.waived[waiver] : Waived();
  return sum;
}

std::string Report::unchecked() const {
  const bool of_a_part = std::ranges::any_of(scenarios, &ScenarioResult::is_of_a_part);
  std::string part = of_a_part ? "only a part of the trace was judged" : "";
  const auto partly =
      std::ranges::find_if(scenarios, [](const ScenarioResult& s) { return !s.unchecked.empty(); });
  if (partly == scenarios.end()) return part;
  const bool everywhere = std::ranges::all_of(scenarios, [&](const ScenarioResult& s) {
    return s.verdict == Verdict::skipped || s.unchecked == partly->unchecked;
  });
  return part + (of_a_part ? "; " : "") +
         (everywhere ? partly->unchecked : fmt::format("in {}, {}", partly->name, partly->unchecked));
}

std::map<std::string, std::optional<double>> Report::conventions() const {
  std::map<std::string, std::optional<double>> all;
  if (baseline) return all;  // diff replays nothing
  for (const std::string& name : engine.conventions) all[name];
  for (const ScenarioResult& s : scenarios) {
    for (const auto& [name, effect] : s.convention_effects)
      all[name] = std::max(all[name].value_or(0), effect);
  }
  return all;
}

std::optional<Impact> Report::impact() const {
  if (const ScenarioResult* diverged = first_diverged()) return diverged->impact;
  std::optional<Impact> all;
  for (const ScenarioResult& s : scenarios) {
    if (!s.impact) continue;
    all = all ? Impact{std::max(all->max_kl, s.impact->max_kl),
                       std::min(all->top1_agreement, s.impact->top1_agreement)}
              : s.impact;
  }
  return all;
}

std::optional<TensorFigure> Report::worst() const {
  std::optional<TensorFigure> all;
  for (const ScenarioResult& s : scenarios) {
    if (s.worst && (!all || s.worst->value > all->value)) all = s.worst;
  }
  return all;
}

Coverage Report::coverage() const {
  Coverage coverage{0, static_cast<int>(tensors.size())};
  std::vector<Stage> order;
  std::map<Stage, std::pair<bool, bool>> seen;  // somewhere, and everywhere
  for (const TensorId id : tensors) {
    bool somewhere = false, always = true;
    for (const ScenarioResult& s : scenarios) {
      const auto found = s.tapped.find(id);
      somewhere = somewhere || found != s.tapped.end();
      always = always && (s.tapped.empty() || (found != s.tapped.end() && found->second));
    }
    if (!somewhere && std::ranges::binary_search(aliases, id)) {
      --coverage.tensors;
      continue;
    }
    const auto [stage, fresh] = seen.try_emplace(id.stage, false, true);
    if (fresh) order.push_back(id.stage);
    stage->second = {stage->second.first || somewhere, stage->second.second && somewhere && always};
    coverage.tapped += somewhere && always ? 1 : 0;
  }
  for (const Stage stage : order) {
    const auto [somewhere, always] = seen[stage];
    (always      ? coverage.everywhere
     : somewhere ? coverage.partly
                 : coverage.nowhere)
        .emplace_back(name_of(stage));
  }
  return coverage;
}

std::optional<Sensitivity> Report::sensitivity() const {
  Sensitivity all;
  std::vector<double> values;
  for (const ScenarioResult& s : scenarios) {
    for (const auto& [tensor, value] : s.sensitivity) {
      values.push_back(value);
      if (value >= all.worst.value) all.worst = {tensor, value};
    }
  }
  if (values.empty()) return std::nullopt;
  all.typical = median(std::move(values));
  return all;
}

}  // namespace firstdiff
