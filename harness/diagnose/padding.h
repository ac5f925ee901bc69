// Pads fill a batch up to a rectangle, or a piece up to a kernel's size, and must change nothing. A trace
// does not show them, and what they hold is the engine's own affair. Zero pads are a rival like any other.
// The rest are known by where the error is, and by its form.
#pragma once

#include "harness/diagnose/diagnose.h"
#include "harness/diagnose/trial.h"

namespace firstdiff {

std::optional<Diagnosis> padding_by_its_marks(const Trial& trial);

// Whether what seems to have another cause is only how the pads show: it spares the batch's unpadded pieces.
bool lies_in_the_pads(const Trial& trial, Cause seeming);

}  // namespace firstdiff
