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

// The same for a quantised cache, or a product's quantised input. The mark is that the quantiser's replay
// foretells the error, or that the values lie on its grid.
std::optional<Diagnosis> undeclared_quantisation(const Trial& trial);

}  // namespace firstdiff
