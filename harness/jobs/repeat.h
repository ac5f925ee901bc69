// Scenarios that run twice. The second run is not kept, so the trace of the first says what it showed.
#pragma once

#include "harness/result/report.h"
#include "harness/scenario/scenario.h"
#include "harness/trace/trace.h"

namespace firstdiff {

// Two runs of one scenario must have the same bits.
SecondRun compare_runs(int vocab, const Trace& once, const Trace& again, Scenario::Repeat how);

// Where the second run differed, if it did.
std::optional<Finding> second_run_finding(const ModelFacts& model, const TraceHeader& header);

// That becomes the result's divergence, unless the first run has an earlier one.
void weigh_second_run(const ModelFacts& model, const TraceHeader& header, ScenarioResult& result);

}  // namespace firstdiff
