#pragma once

#include <algorithm>

#include "optimized/plan/builder.h"
#include "optimized/tuned/tuned.h"

namespace firstdiff::gpu {

// Scan::chunks, where the scan has a use for it. It suits any batch that the workspace takes.
inline std::byte* chunk_scratch(PlanBuilder& b, const Scan& scan, bool rescaled) {
  if (b.decoding() || !b.tuned()) return nullptr;
  const int rows = b.workspace.rows(), pieces = std::min(rows, b.resources.config.sequences);
  return b.workspace.bytes("chunks", chunk_scratch_bytes(scan, rows, pieces, rescaled));
}

}  // namespace firstdiff::gpu
