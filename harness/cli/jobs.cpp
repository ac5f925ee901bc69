#include "harness/cli/jobs.h"

#include <fmt/format.h>

#include <cstdlib>
#include <mutex>
#include <utility>

#include "core/error.h"
#include "core/fingerprint.h"
#include "harness/cli/command_text.h"
#include "harness/cli/options.h"
#include "harness/cli/process_setup.h"
#include "harness/cli/prompt.h"
#include "harness/compare/diff.h"
#include "harness/jobs/model_source.h"
#include "harness/jobs/model_watch.h"
#include "harness/jobs/repeat.h"
#include "harness/jobs/shrink.h"

namespace firstdiff::cli {
namespace {

constexpr int kDefaultGenerated = 16;

std::string reproduction(const Arguments& a) { return a.host->call.empty() ? command_text(a) : a.host->call; }

// A model that changes under a job explains whatever else came of the job, so that error replaces it.
template <class Job>
auto watching(const std::vector<std::string>& models, Job job) {
  const ModelWatch watch(models);
  try {
    auto result = job([&] { watch.confirm(); });
    watch.confirm();
    return result;
  } catch (const std::exception&) {
    watch.confirm();
    throw;
  }
}

std::string out_awaiting_verdict;  // the --out of the job that is running

// A job that is stopped by a signal leaves the folder as a kill would.
void withdraw_awaited() {
  if (!out_awaiting_verdict.empty() && !StopDeadline::is_running()) withdraw_reports(out_awaiting_verdict);
}

// For the commands whose --out gets reports. Such a job may also end in a library's call of exit(), as
// OpenMP's when it cannot start a thread.
Report reporting(const Arguments& a, const std::function<Report(const Keeping&)>& job) {
  static std::once_flag registered;
  std::call_once(registered, [] { std::atexit(withdraw_awaited); });
  const std::string outer = std::exchange(out_awaiting_verdict, a.out);
  try {
    Report report = watching({a.model}, [&](std::function<void()> confirm) {
      return job({private_texts(a), {a.subject, a.other}, std::move(confirm)});
    });
    out_awaiting_verdict = outer;
    return report;
  } catch (...) {
    withdraw_awaited();
    out_awaiting_verdict = outer;
    throw;
  }
}

// The same, for those that write no trace.
Report comparing(const Arguments& a, Report (*compare)(const Arguments&)) {
  return reporting(a, [&](const Keeping& keeping) {
    if (!a.out.empty()) require_result_names(a.out, {});
    Report report = compare(a);
    report.command = reproduction(a);
    if (!a.out.empty()) save_report(report, a.out, keeping);
    return report;
  });
}

Report judge_trace(const Arguments& a) {
  const auto opened = open_reference(a.model);
  const Reference& model = *opened;
  const auto trace = open_trace(a.subject, model.schema);
  const CheckOptions options = check_options(a);
  Report report = start_report(a.model, model, options);
  report.engine = engine_facts(model, trace->header(), trace->file(), options);
  weigh_second_run(model, trace->header(),
                   report.scenarios.emplace_back(check_trace(model, *trace, options)));
  return report;
}

void require_trace_of(const ModelFacts& model, const std::string& name, const Trace& trace) {
  if (same_model(trace.header().fingerprint, model.fingerprint)) return;
  throw InputError(trace.file(),
                   fmt::format("it was recorded on another model than {}; give the model that it "
                               "was recorded on, or leave out --model",
                               name));
}

Report compare_traces(const Arguments& a) {
  const auto model = a.model.empty() ? nullptr : open_any_model(a.model).facts;
  const Schema* schema = model && model->is_known() ? &model->schema : nullptr;
  const auto [first, second] = open_both(a.subject, a.other, schema);
  if (model) {
    require_trace_of(*model, a.model, *first);
    require_trace_of(*model, a.model, *second);
  }
  Report report = diff_traces(*first, *second, {{a.atol, a.rtol}, !a.out.empty(), schema});
  report.engine = engine_facts(second->header());
  report.baseline = {a.subject, a.other, engine_facts(first->header()), a.atol, a.rtol};
  if (model) {
    const Report known = start_report(a.model, *model, {});
    std::tie(report.model, report.family, report.fingerprint, report.mixers) =
        std::tie(known.model, known.family, known.fingerprint, known.mixers);
  }
  return report;
}

Shrunk find_and_shrink(const Arguments& a, const std::string& name, const Progress& progress) {
  Launcher launcher(engine_options(a));
  const auto opened = open_reference(a.model);
  const Reference& model = *opened;
  const std::vector<Scenario> scenarios = scenarios_of(a, model, &model);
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

}  // namespace

Report run_report(const Arguments& a, const Progress& progress, const Progress& note) {
  return reporting(a, [&](const Keeping& keeping) {
    Launcher launcher(engine_options(a));
    const auto opened = open_reference(a.model);
    const Reference& model = *opened;
    const RunOptions options{check_options(a),      a.out, a.require_all, progress, reproduction(a),
                             a.prompt.value_or(""), note,  keeping};
    return run_scenarios(launcher, a.model, model, scenarios_of(a, model, &model), options);
  });
}

Report check_report(const Arguments& a) { return comparing(a, judge_trace); }

Report diff_report(const Arguments& a) { return comparing(a, compare_traces); }

WeightsReport weights_report(const Arguments& a, const Progress& progress) {
  return watching({a.subject, a.other},
                  [&](const auto&) { return compare_weights(a.subject, a.other, open_model, progress); });
}

Recorded record_trace(const Arguments& a, const Progress& note) {
  if (a.scenario == "all")
    throw InputError("record writes one trace, so it takes one scenario; `run --out DIR` keeps them all");
  return watching({a.model}, [&](const std::function<void()>& confirm) {
    Launcher launcher(engine_options(a));
    const auto [model, reference] = open_any_model(a.model);
    return record_to_file(launcher, *model, scenarios_of(a, *model, reference).at(0), a.out, note, confirm);
  });
}

Recorded record_generation(const Arguments& a, const ModelFacts& model) {
  Launcher launcher(engine_options(a));
  const Op op{OpKind::generate,
              0,
              0,
              a.decode.value_or(kDefaultGenerated),
              {{0, prompt_of(a, model)}},
              a.stop ? parse_tokens("--stop", *a.stop, model) : Tokens()};
  struct Nowhere : TraceSink {
    void add(const TensorKey&, const TensorView&) override {}
    void finish(const TraceHeader&) override {}
  };
  const auto nowhere = [](const Schema&) { return std::make_shared<Nowhere>(); };
  const auto loaded = [&](const EngineInfo& info, const Precision& precision) {
    require_precision(launcher, info.name, precision);
  };
  return watching({a.model}, [&](const auto&) {
    return Recorded(record(launcher, model, {"generate", {op}}, nowhere, false, loaded), model);
  });
}

Shrunk shrink_first_failure(const Arguments& a, const std::string& name, const Progress& progress) {
  return watching({a.model}, [&](const auto&) { return find_and_shrink(a, name, progress); });
}

}  // namespace firstdiff::cli
