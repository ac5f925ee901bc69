// From the results of a trace's parts to the one that a check of them all would have had.
#pragma once

#include "harness/jobs/command_text.h"
#include "harness/jobs/merge_state.h"

namespace firstdiff {

// The parts may overlap, and come in any order. Throws InputError unless they are of one trace, one model and
// the same options. The report's command is that of the part with the first divergence, or else `own`.
SavedPart merge_parts(std::vector<SavedPart> parts, const Reproduction& own);

}  // namespace firstdiff
