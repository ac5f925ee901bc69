// The jobs on a built-in Model, which a test may edit between calls. Each call makes its reference afresh.
#pragma once

#include "harness/jobs/model_source.h"
#include "harness/jobs/run.h"
#include "harness/scenario/builtin.h"
#include "reference/builtin.h"

namespace firstdiff {

using reference::Builtin;

inline std::vector<Scenario> select_scenarios(const std::string& choice, const Model& model,
                                              ScenarioOptions options) {
  const Builtin builtin(model);
  options.greedy = greedy_of(&builtin);
  return select_scenarios(choice, model.vocab, options);
}

inline Recording record(Launcher& launcher, const Model& model, const Scenario& scenario, TraceSink& sink,
                        bool taps = true, const Loaded& loaded = nullptr) {
  const auto borrow = [&](const Schema&) { return std::shared_ptr<TraceSink>(&sink, [](TraceSink*) {}); };
  return record(launcher, Builtin(model), scenario, borrow, taps, loaded);
}

inline Recorded record_to_file(Launcher& launcher, const Model& model, const Scenario& scenario,
                               const std::filesystem::path& file, const Progress& note) {
  return record_to_file(launcher, Builtin(model), scenario, file, note);
}

inline ScenarioResult check_trace(const Model& model, const Trace& trace, const CheckOptions& options = {}) {
  return check_trace(Builtin(model), trace, options);
}

inline Report try_scenario(Launcher& launcher, const Model& model, const Scenario& scenario) {
  return try_scenario(launcher, Builtin(model), scenario);
}

inline Report run_scenarios(Launcher& launcher, const std::string& name, const Model& model,
                            const std::vector<Scenario>& scenarios, const RunOptions& options) {
  return run_scenarios(launcher, name, Builtin(model), scenarios, options);
}

}  // namespace firstdiff
