// From a choice of steps, positions, layers or a share to the judge's Selection.
#pragma once

#include "harness/jobs/part_choice.h"
#include "harness/judge/selection.h"
#include "harness/result/part.h"

namespace firstdiff {

struct ChosenPart {
  Selection kept;    // all that the trace was recorded for
  Selection asked;   // what the choice leaves of that, before it is cut into shares
  Selection judged;  // this share of it
  JudgedPart part;   // `judged`, for the reports
};

// Nothing if the whole trace is to be judged. Throws InputError if the choice names what the trace lacks, or
// leaves nothing. But a trace that ends early has its failure to report, so its part may be empty.
std::optional<ChosenPart> choose_part(const Evidence& evidence, const PartChoice& choice);

CellsByBlock cells_of(const JudgedPart& part, const Selection& selection);

}  // namespace firstdiff
