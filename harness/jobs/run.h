// From an engine and scenarios to a report.
#pragma once

#include <functional>

#include "harness/jobs/check.h"
#include "harness/runner/recorder.h"

namespace firstdiff {

using Progress = std::function<void(const std::string&)>;

struct RunOptions {
  CheckOptions check;
  std::filesystem::path out;  // receives the traces and reports; empty to keep nothing
  bool require_all = false;
  Progress progress;
  std::string command, prompt;  // for the report
  Progress note;                // is told how large the traces will be
};

// `name` is the model as the user gave it. An earlier result in `out` stays whole until this one replaces it.
Report run_scenarios(Launcher& launcher, const std::string& name, const Model& model,
                     const std::vector<Scenario>& scenarios, const RunOptions& options);

// One scenario, keeping no files and measuring no impact.
Report try_scenario(Launcher& launcher, const Model& model, const Scenario& scenario,
                    CheckOptions options = {});

// Runs one scenario and writes its trace, without judging it.
Recording record_to_file(Launcher& launcher, const Model& model, const Scenario& scenario,
                         const std::filesystem::path& file, const Progress& note);

// Replaces the folder's report files, all at once, and notes the path of report.json in the report.
void save_report(Report& report, const std::filesystem::path& folder);

}  // namespace firstdiff
