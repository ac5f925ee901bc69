// The trace file. docs/formats.md describes its layout.
#pragma once

#include "harness/trace/trace.h"

namespace firstdiff {

// The file appears under its name only when `finish` succeeds. The table must outlive the sink.
std::unique_ptr<TraceSink> create_hdf5_trace(const std::filesystem::path& path, const StageTable& table);

std::unique_ptr<Trace> open_hdf5_trace(const std::filesystem::path& path);

}  // namespace firstdiff
