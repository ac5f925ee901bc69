// How much room a trace will take, before it is made.
#pragma once

#include <filesystem>

#include "harness/runner/capture.h"
#include "harness/scenario/scenario.h"
#include "harness/trace/precision.h"

namespace firstdiff {

// For an engine that shows every stage in its declared type, and the last row of final_norm and logits.
int64_t trace_bytes(const ModelFacts& model, const Scenario& scenario, const Capture& capture,
                    const Precision& precision);

std::string size_text(int64_t bytes);  // "612 MB"

// Throws InputError, with both figures, if the folder's disk has less room.
void require_room(const std::filesystem::path& folder, int64_t bytes);

}  // namespace firstdiff
