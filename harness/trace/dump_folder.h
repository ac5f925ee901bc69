// manifest.json and the tensors of each step; see docs/dumps.md. Everything here throws InputError.
#pragma once

#include "harness/trace/arranged.h"

namespace firstdiff {

std::shared_ptr<const SentTrace> read_dump_folder(const std::filesystem::path& folder,
                                                  const Mapping& mapping);

// Under the folder's own mapping. Without a table, tensors keep the shapes in which they are stored.
std::unique_ptr<Trace> open_dump_folder(const std::filesystem::path& folder, const MappedModel& model);

// As in trace.h, for a dump whose mapping may need more of the model than its schema.
Opening start_opening(const std::filesystem::path& path, const MappedModel& model);

void require_trace_at(const std::filesystem::path& path);  // a file or a folder that may be one

}  // namespace firstdiff
