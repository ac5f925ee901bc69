// The part of a trace that was judged, in words.
#pragma once

#include "harness/report/wording.h"

namespace firstdiff {

// "the embedding and layers 0 to 3 in steps 5 to 20 (positions 100 to 163); layer 4 in every step"
std::string describe(const JudgedPart& part, const CellsByBlock& cells);

// What was judged, what was not, and what had to be replayed. Empty if the whole trace was judged at once.
Facts part_facts(const ScenarioResult& result);

// Whether a divergence before this one could be in what was not judged.
bool may_follow_unjudged(const ScenarioResult& result, const Finding& finding);

}  // namespace firstdiff
