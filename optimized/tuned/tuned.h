// The mixers' tuned kernels. Each function enqueues its operation and returns true, or returns false if the
// sizes, types or alignment do not suit it, which leaves the operation to the general kernel.
#pragma once

#include "optimized/kernels/attention.h"
#include "optimized/kernels/mamba2_scan.h"
#include "optimized/kernels/rwkv7.h"
#include "optimized/kernels/scan.h"

#ifdef __CUDACC__
#define FIRSTDIFF_HOST_DEVICE __host__ __device__
#else
#define FIRSTDIFF_HOST_DEVICE
#endif

namespace firstdiff::gpu {

constexpr int kTileRows = 64;  // the tokens of a scan's chunk, and the queries or keys of attention's tile

constexpr bool is_tuned_size(int head_size) {
  return head_size == 64 || head_size == 128 || head_size == 256;
}

// Decode's attention deals a token's `visible` positions evenly among up to `blocks`. It takes no more of
// them than it has tiles, since the last to finish must add up all their parts.
struct Shares {
  int count, each, longer;  // the first `longer` have one position more than `each`

  FIRSTDIFF_HOST_DEVICE constexpr Shares(int visible, int blocks)
      : count((visible - 1) / kTileRows < blocks ? (visible - 1) / kTileRows + 1 : blocks),
        each(visible / count),
        longer(visible % count) {}
  FIRSTDIFF_HOST_DEVICE constexpr int start(int share) const {
    return share * each + (share < longer ? share : longer);
  }
};

// Prefill in bf16 or f16.
bool attend_in_tiles(const Attend& params, const Device& device);
bool scan_in_chunks(const DeltaScan& params, const Device& device);
bool scan_in_chunks(const Mamba2Scan& params, const Device& device);
bool scan_in_chunks(const Rwkv6Scan& params, const Device& device);
bool scan_in_chunks(const Rwkv7Scan& params, const Device& device);

enum class Recurrence { delta, mamba2, rwkv6, rwkv7 };

// The size of Scan::chunks for a batch of up to `rows` and `pieces`, or 0 if the scan is not chunked.
int64_t chunk_scratch_bytes(const Scan& scan, Recurrence recurrence, int rows, int pieces);

// Decode, where each piece is one row: attention in bf16 or f16, and the recurrences in any precision.
bool attend_one_step(const RopeAndAttend& both, const Device& device);  // `rope` may be left empty
bool scan_one_step(const DeltaScan& params, const Device& device);
bool scan_one_step(const Mamba2Scan& params, const Device& device);
bool scan_one_step(const Rwkv6Scan& params, const Device& device);
bool scan_one_step(const Rwkv7Scan& params, const Device& device);

}  // namespace firstdiff::gpu
