// From all that an engine has sent to a verdict: check_trace on each view of its ranks, and again under
// another layout where a divergence looks like one.
#pragma once

#include "harness/jobs/check.h"
#include "harness/trace/ranks.h"

namespace firstdiff {

ScenarioResult check_ranks(const Reference& model, const Ranks& ranks, const CheckOptions& options = {},
                           TraceSink* reference = nullptr);

}  // namespace firstdiff
