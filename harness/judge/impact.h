// Whether the errors matter: the engine's logits beside those of the free run.
#pragma once

#include "harness/judge/free_run.h"
#include "harness/result/report.h"

namespace firstdiff {

// Takes a free run that has been through the layers on through the head, and gives each moment its figures.
// There is no impact without logits.
std::optional<Impact> measure_impact(const Evidence& evidence, FreeRun& free_run,
                                     std::vector<Moment>& moments);

}  // namespace firstdiff
