#pragma once

#include <algorithm>
#include <cmath>

#include "optimized/plan/builder.h"
#include "optimized/tuned/tuned.h"

namespace firstdiff::gpu {

// Where the scan goes in chunks, it has scratch for any batch that the workspace takes. The delta net's and
// RWKV6's are scaled by 1 / √key_size.
inline Scan chunked_scan(PlanBuilder& b, Recurrence recurrence, const HeadMap& map, int key_size,
                         int value_size) {
  Scan scan = b.scan(map, key_size, value_size);
  if (recurrence == Recurrence::delta || recurrence == Recurrence::rwkv6)
    scan.scale = static_cast<float>(1 / std::sqrt(key_size));
  if (!b.decoding() && b.tuned()) {
    const int rows = b.workspace.rows(), pieces = std::min(rows, b.resources.config.sequences);
    scan.chunks = b.workspace.bytes("chunks", chunk_scratch_bytes(scan, recurrence, rows, pieces));
  }
  return scan;
}

}  // namespace firstdiff::gpu
