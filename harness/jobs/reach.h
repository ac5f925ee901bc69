// How much of an engine a judgement has seen, and whether that is enough to call it a pass.
#pragma once

#include "harness/judge/judge.h"
#include "harness/result/report.h"

namespace firstdiff {

// Fills in the counts, the coverage, the sensitivity and what was left unchecked.
void summarise(const Evidence& evidence, const Judgement& judgement, ScenarioResult& result);

// What the trace lacks of the rows that a node's tensor may be computed from; empty if it has them all.
std::string unseen_rows(const Evidence& evidence, int node, TensorId id);

// Why the absence of a divergence is no pass; empty if it is one.
std::string doubt(const Evidence& evidence, const Judgement& judgement, const ScenarioResult& summary);

}  // namespace firstdiff
