// How much of an engine a judgement has seen, and whether that is enough to call it a pass.
#pragma once

#include "harness/judge/judge.h"
#include "harness/result/report.h"

namespace firstdiff {

// Fills in the counts, the coverage, the sensitivity and what was left unchecked.
void summarise(const Evidence& evidence, const Judgement& judgement, ScenarioResult& result);

// Why the absence of a divergence is no pass; empty if it is one.
std::string doubt(const Evidence& evidence, const Judgement& judgement, const ScenarioResult& summary);

}  // namespace firstdiff
