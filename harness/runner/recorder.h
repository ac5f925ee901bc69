#pragma once

#include "harness/runner/launcher.h"
#include "harness/scenario/scenario.h"
#include "harness/trace/trace.h"

namespace firstdiff {

struct Recording {
  TraceHeader header;
  std::string skipped;  // why the engine cannot run the scenario; then the sink was not finished
};

// Hears of the engine once it has loaded, before any step.
using Loaded = std::function<void(const EngineInfo&, const Precision&)>;

// The launcher's capture, with what the scenario itself needs.
Capture capture_for(const Launcher& launcher, const Scenario& scenario);

// Runs a scenario on a fresh engine. If the engine breaks, the trace holds the steps before and says how.
// Throws NoVerdict, and leaves the sink unfinished, for a failure that says nothing about the engine's
// results.
Recording record(Launcher& launcher, const Model& model, const Scenario& scenario, TraceSink& sink,
                 bool taps = true, const Loaded& loaded = nullptr);

}  // namespace firstdiff
