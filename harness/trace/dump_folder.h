#pragma once

#include "harness/trace/trace.h"

namespace firstdiff {

// manifest.json and one safetensors file per step; see docs/formats.md.
std::unique_ptr<Trace> open_dump_folder(const std::filesystem::path& folder, const StageTable& table);

}  // namespace firstdiff
