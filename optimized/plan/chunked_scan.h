#pragma once

#include <algorithm>
#include <cmath>

#include "optimized/plan/builder.h"
#include "optimized/tuned/tuned.h"

namespace firstdiff::gpu {

// A scan scaled by 1 / √key_size. Where it goes in chunks, it has scratch for any batch that the workspace
// takes.
inline Scan chunked_scan(PlanBuilder& b, const HeadMap& map, int key_size, int value_size, bool rescaled) {
  Scan scan = b.scan(map, key_size, value_size);
  scan.scale = static_cast<float>(1 / std::sqrt(key_size));
  if (!b.decoding() && b.tuned()) {
    const int rows = b.workspace.rows(), pieces = std::min(rows, b.resources.config.sequences);
    scan.chunks = b.workspace.bytes("chunks", chunk_scratch_bytes(scan, rows, pieces, rescaled));
  }
  return scan;
}

}  // namespace firstdiff::gpu
