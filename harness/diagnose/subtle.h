// Names the cause of an error that shows only when it is pooled over many rows.
#pragma once

#include "harness/diagnose/diagnose.h"
#include "harness/diagnose/trial.h"

namespace firstdiff {

// Every rival leaves such a tensor within noise. These are the ones that take away its leaning, and that the
// pooled rows cannot tell from the best.
std::vector<Explanation> explain_leaning(const Case& c, const Comparison& first, Effort effort);

}  // namespace firstdiff
