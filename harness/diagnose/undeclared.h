// A tensor that no wrong formula explains may be right, and computed with coarser arithmetic than the engine
// declares.
#pragma once

#include "harness/diagnose/diagnose.h"
#include "harness/diagnose/trial.h"

namespace firstdiff {

// Names the arithmetic, with the line that declares it. A small bug would also be within that wider noise, so
// the error must bear the arithmetic's own mark as well. Where it does not, `precision` is only a candidate.
std::optional<Diagnosis> undeclared_arithmetic(const Trial& trial, const Arithmetic& declared,
                                               bool inputs_tapped);

}  // namespace firstdiff
