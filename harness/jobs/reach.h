// How much of an engine a judgement has seen, and whether that is enough to call it a pass.
#pragma once

#include "harness/jobs/parts.h"
#include "harness/judge/judge.h"
#include "harness/result/report.h"

namespace firstdiff {

// Fills in the counts, the coverage, the sensitivity and what was left unchecked.
Doubts summarise(const Evidence& evidence, const Selection& selection, const Judgement& judgement,
                 ScenarioResult& result);
// After that, for a part: what it is, and what the trace shows outside it.
void summarise_part(const Evidence& evidence, const ChosenPart& chosen, ScenarioResult& result);

// What the trace lacks of the rows that a node's tensor may be computed from; empty if it has them all.
std::string unseen_rows(const Evidence& evidence, int node, TensorId id);

// Sets the verdict and its reason, once the result has its summary and its first divergence.
void settle_verdict(const Doubts& doubts, ScenarioResult& result);

}  // namespace firstdiff
