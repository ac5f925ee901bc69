#include "harness/cli/jobs.h"

#include <fmt/format.h>

#include "core/error.h"
#include "harness/cli/command_text.h"
#include "harness/cli/options.h"
#include "harness/cli/prompt.h"
#include "harness/compare/diff.h"
#include "harness/jobs/model_source.h"
#include "harness/jobs/shrink.h"
#include "harness/report/terminal.h"

namespace firstdiff::cli {
namespace {

constexpr int kDefaultGenerated = 16;

Recorded with_failure(Recording recording, const Model& model) {
  History history(model.vocab);
  for (const Event& event : recording.header.events) history.add(event);
  std::optional<Finding> failure = control_failure(recording.header, history);
  return {std::move(recording), std::move(failure)};
}

std::string reproduction(const Arguments& a) { return a.host->call.empty() ? command_text(a) : a.host->call; }

}  // namespace

Report run_report(const Arguments& a, const Progress& progress, const Progress& note) {
  Launcher launcher(engine_options(a));
  const Model model = open_model(a.model);
  const RunOptions options{check_options(a),      a.out, a.require_all, progress, reproduction(a),
                           a.prompt.value_or(""), note};
  return run_scenarios(launcher, a.model, model, scenarios_of(a, model), options);
}

Report check_report(const Arguments& a) {
  const Model model = open_model(a.model);
  const auto trace = open_trace(a.subject, StageTable(model));
  const CheckOptions options = check_options(a);
  Report report = start_report(a.model, model, options);
  report.engine = engine_facts(trace->header(), options);
  report.command = reproduction(a);
  report.scenarios.push_back(check_trace(model, *trace, options));
  if (!a.out.empty()) save_report(report, a.out);
  return report;
}

Report diff_report(const Arguments& a) {
  const std::optional<Model> model = a.model.empty() ? std::nullopt : std::optional(open_model(a.model));
  const std::optional<StageTable> table = model ? std::optional(StageTable(*model)) : std::nullopt;
  const auto [first, second] = open_both(a.subject, a.other, table ? &*table : nullptr);
  Report report =
      diff_traces(*first, *second,
                  {{a.atol, a.rtol}, !a.out.empty(), model ? static_cast<int>(model->layers.size()) : 0});
  report.engine = engine_facts(second->header(), {});
  report.baseline = {a.subject, a.other, engine_facts(first->header(), {}), a.atol, a.rtol};
  report.command = reproduction(a);
  if (model) {
    const Report known = start_report(a.model, *model, {});
    std::tie(report.model, report.family, report.fingerprint, report.mixers) =
        std::tie(known.model, known.family, known.fingerprint, known.mixers);
  }
  if (!a.out.empty()) save_report(report, a.out);
  return report;
}

WeightsReport weights_report(const Arguments& a, const Progress& progress) {
  return compare_weights(a.subject, a.other, open_model, progress);
}

std::string Recorded::describe_failure() const {
  if (!failure) return {};
  return fmt::format("{}: {}: {}", place_of(*failure), name_of(failure->cause), failure->message);
}

Recorded record_trace(const Arguments& a, const Progress& note) {
  if (a.scenario == "all")
    throw InputError("record writes one trace, so it takes one scenario; `run --out DIR` keeps them all");
  Launcher launcher(engine_options(a));
  const Model model = open_model(a.model);
  return with_failure(record_to_file(launcher, model, scenarios_of(a, model).at(0), a.out, note), model);
}

Recorded record_generation(const Arguments& a, const Model& model) {
  Launcher launcher(engine_options(a));
  const Op op{OpKind::generate,
              0,
              0,
              a.decode.value_or(kDefaultGenerated),
              {{0, prompt_of(a, model)}},
              a.stop ? parse_tokens("--stop", *a.stop, model) : Tokens()};
  struct : TraceSink {
    void add(const TensorKey&, const TensorView&) override {}
    void finish(const TraceHeader&) override {}
  } nowhere;
  return with_failure(record(launcher, model, {"generate", {op}}, nowhere, false), model);
}

Shrunk shrink_first_failure(const Arguments& a, const std::string& name, const Progress& progress) {
  Launcher launcher(engine_options(a));
  const Model model = open_model(a.model);
  const std::vector<Scenario> scenarios = scenarios_of(a, model);
  const CheckOptions options = check_options(a);
  const auto attempt = [&](const Scenario& scenario) {
    if (progress)
      progress(fmt::format("trying {} steps, {} tokens", scenario.steps.size(), token_count(scenario)));
    return try_scenario(launcher, model, scenario, options).scenarios[0].first;
  };
  Report all = start_report(a.model, model, options);
  for (const Scenario& scenario : scenarios) {
    const Report report = try_scenario(launcher, model, scenario, options);
    all.engine = report.engine;
    all.scenarios.push_back(report.scenarios[0]);
    if (!report.first_diverged()) continue;

    Scenario small = shrink(scenario, *report.scenarios[0].first, model.vocab, attempt);
    small.name = name;
    return {run_scenarios(launcher, a.model, model, {small}, {options}), small, scenario, launcher.name()};
  }
  return {all};
}

}  // namespace firstdiff::cli
