// The work of each command, with nothing printed, for hosts that want its result as a value.
#pragma once

#include "harness/cli/arguments.h"
#include "harness/compare/weights.h"
#include "harness/jobs/run.h"

namespace firstdiff::cli {

// If one of these three throws, it leaves no earlier report in --out.
// `note` gets lines that are meant to stay, such as the size of the traces.
Report run_report(const Arguments& a, const Progress& progress = {}, const Progress& note = {});
Report check_report(const Arguments& a);
Report diff_report(const Arguments& a);

WeightsReport weights_report(const Arguments& a, const Progress& progress = {});

using firstdiff::Recorded;

Recorded record_trace(const Arguments& a, const Progress& note = {});
Recorded record_generation(const Arguments& a, const ModelFacts& model);

struct Shrunk {
  Report report;  // of `small`; or, if nothing diverged, of every scenario
  std::optional<Scenario> small;
  Scenario original;
  std::string engine;  // with `auto` settled
};

// Shrinks the first scenario that diverges, and gives the result this name.
Shrunk shrink_first_failure(const Arguments& a, const std::string& name, const Progress& progress);

}  // namespace firstdiff::cli
