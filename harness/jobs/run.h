// From an engine and scenarios to a report.
#pragma once

#include "harness/jobs/check.h"
#include "harness/jobs/record.h"
#include "harness/jobs/result_folder.h"
#include "harness/trace/dump_mapping.h"

namespace firstdiff {

struct RunOptions {
  CheckOptions check;
  std::filesystem::path out;  // receives the traces and reports; empty to keep nothing
  bool require_all = false;
  Progress progress;
  std::string command, prompt;  // for the report
  Progress note;                // is told how large the traces will be
  Keeping keeping;
  std::optional<Mapping> mapping;  // under which the recorded traces are read
  Versions versions;
  std::optional<TokenVerdict> tokens;  // on those that were given beside the prompt's text
};

// `name` is the model as the user gave it. An earlier result in `out` stays whole until this one replaces it.
Report run_scenarios(Launcher& launcher, const std::string& name, const Reference& model,
                     const std::vector<Scenario>& scenarios, const RunOptions& options);

// One scenario, keeping no files and measuring no impact.
Report try_scenario(Launcher& launcher, const Reference& model, const Scenario& scenario,
                    CheckOptions options = {}, std::optional<Mapping> mapping = {});

}  // namespace firstdiff
