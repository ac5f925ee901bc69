#pragma once

#include "harness/judge/evidence.h"
#include "reference/hooks.h"

namespace firstdiff {

// Changes an operation of the reference as the engine's declared conventions say.
void apply_conventions(const Evidence& evidence, reference::Site site, reference::Edits::Subject subject);

}  // namespace firstdiff
