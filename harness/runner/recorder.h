#pragma once

#include "harness/runner/launcher.h"
#include "harness/scenario/scenario.h"
#include "harness/trace/trace.h"

namespace firstdiff {

struct Recording {
  TraceHeader header;
  std::string skipped;  // why the engine cannot run the scenario; then the sink was not finished
};

// Runs a scenario on a fresh engine. If the engine breaks, the trace holds the steps before and says how.
Recording record(Launcher& launcher, const Model& model, const Scenario& scenario, TraceSink& sink,
                 bool taps = true);

}  // namespace firstdiff
