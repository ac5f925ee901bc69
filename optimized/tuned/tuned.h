// The mixers' tuned kernels. Each function enqueues its operation and returns true, or returns false if the
// sizes, types or alignment do not suit it, which leaves the operation to the general kernel.
#pragma once

#include "optimized/kernels/attention.h"
#include "optimized/kernels/scan.h"

namespace firstdiff::gpu {

constexpr int kTileRows = 64;  // the tokens of a scan's chunk, and the queries or keys of attention's tile

constexpr bool is_tuned_size(int head_size) {
  return head_size == 64 || head_size == 128 || head_size == 256;
}

// Prefill in bf16 or f16.
bool attend_in_tiles(const Attend& params, const Device& device);
bool scan_in_chunks(const DeltaScan& params, const Device& device);
bool scan_in_chunks(const Rwkv6Scan& params, const Device& device);

// The size of Scan::chunks for a batch of up to `rows` and `pieces`, or 0 if the scan is not chunked.
// `rescaled` says that the keys take a factor for each channel, as RWKV6's do.
int64_t chunk_scratch_bytes(const Scan& scan, int rows, int pieces, bool rescaled);

// Decode: attention in bf16 or f16, and the recurrences in any precision.
bool attend_one_step(const Attend& params, const Device& device);
bool scan_one_step(const DeltaScan& params, const Device& device);
bool scan_one_step(const Rwkv6Scan& params, const Device& device);

}  // namespace firstdiff::gpu
