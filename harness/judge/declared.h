#pragma once

#include "harness/judge/evidence.h"
#include "reference/hooks.h"

namespace firstdiff {

// Changes an operation of the reference as the engine's declared conventions say.
void apply_conventions(const Evidence& evidence, reference::Site site, reference::Edits::Subject subject);
void apply_convention(Convention::Kind kind, const Model& model, reference::Site site,
                      reference::Edits::Subject subject);

const Mamba2* first_mamba(const Model& model);  // null if it has none; all have one shape

}  // namespace firstdiff
