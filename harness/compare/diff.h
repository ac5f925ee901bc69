// Two traces and no model: where does B first differ from A?
#pragma once

#include <array>

#include "core/interrupt.h"
#include "harness/compare/tally.h"
#include "harness/result/report.h"
#include "harness/trace/dump_mapping.h"

namespace firstdiff {

struct DiffOptions {
  Bound bound;
  bool details = false;            // for a page, at the price of reading some tensors twice
  const Schema* schema = nullptr;  // of the model, if it is given
  Progress progress;               // is called on any thread, by one at a time
};

// Opens two traces side by side. The model may be empty, as for start_opening.
std::array<std::unique_ptr<Trace>, 2> open_both(const std::filesystem::path& a,
                                                const std::filesystem::path& b, const MappedModel& model);

// Steps and sequences are B's. It fills all of the report but what names the
// traces and their engines.
Report diff_traces(const Trace& a, const Trace& b, const DiffOptions& options);

}  // namespace firstdiff
