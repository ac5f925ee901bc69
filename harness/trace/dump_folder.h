#pragma once

#include "harness/trace/trace.h"

namespace firstdiff {

// manifest.json and the tensors of each step; see docs/dumps.md. Without a table, tensors keep the shapes
// in which they are stored. Throws InputError.
std::unique_ptr<Trace> open_dump_folder(const std::filesystem::path& folder, const Schema* table);

}  // namespace firstdiff
