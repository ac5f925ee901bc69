// A history's nodes, as reports describe them.
#pragma once

#include "harness/result/report.h"
#include "harness/trace/trace.h"

namespace firstdiff {

Moment moment_of(const TraceHeader& header, const Node& node);
std::vector<Moment> moments_of(const TraceHeader& header, const History& history);  // one for each node

}  // namespace firstdiff
