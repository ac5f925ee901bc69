// Local error says where. Whether it matters shows only against the reference run freely on the same tokens.
#pragma once

#include "harness/judge/evidence.h"
#include "harness/report/report.h"

namespace firstdiff {

// Nothing if the trace has no logits. The free run's own trace goes to `reference`, if given.
std::optional<Impact> measure_impact(const Evidence& evidence, TraceSink* reference = nullptr);

}  // namespace firstdiff
