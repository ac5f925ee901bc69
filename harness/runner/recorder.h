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

// Makes the sink for a recording, which ends before the schema does.
using MakeSink = std::function<std::shared_ptr<TraceSink>(const Schema&)>;

// The launcher's capture, with what the scenario itself needs.
Capture capture_for(const Launcher& launcher, const Scenario& scenario);

// Runs a scenario on a fresh engine. If the engine breaks, the trace holds the steps before and says how.
// Throws NoVerdict, and leaves the sink unfinished, for a failure that says nothing about the engine's
// results.
// For a model that is not known, any tensor names are taken, and the header's schema is what the engine sent.
Recording record(Launcher& launcher, const ModelFacts& model, const Scenario& scenario,
                 const MakeSink& make_sink, bool taps = true, const Loaded& loaded = nullptr);

}  // namespace firstdiff
