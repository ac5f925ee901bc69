// A trace's attribute `run`: the steps planned, the events, the conventions and any failure.
#pragma once

#include "harness/trace/trace.h"

namespace firstdiff {

std::string run_to_json_text(const TraceHeader& header);

// Fills those fields of `header`. Throws InputError, starting with `origin`.
void parse_run(std::string_view text, const std::string& origin, TraceHeader& header);

}  // namespace firstdiff
