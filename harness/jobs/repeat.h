#pragma once

#include "harness/report/report.h"
#include "harness/scenario/scenario.h"
#include "harness/trace/trace.h"

namespace firstdiff {

// Two runs of one scenario must have the same bits. Where they do not, and the first run has no earlier
// divergence, that becomes the result's.
void compare_repeat(const Model& model, const Trace& once, const Trace& again, Scenario::Repeat how,
                    ScenarioResult& result);

}  // namespace firstdiff
