#pragma once

#include "harness/diagnose/rival.h"

namespace firstdiff {

// Runs the first span of a case once, and proposes rivals for each operation that could reach the target.
// `whole` is the case that they will also be tried on.
std::vector<Rival> survey(const Case& first_span, const Case& whole, const NodeRows& target);

}  // namespace firstdiff
