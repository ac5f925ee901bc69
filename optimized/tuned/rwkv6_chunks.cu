// Prepares RWKV6's chunks. Each key channel has its own decay, so P is no product of two matrices. With
// W(a, b] the product of w over those tokens, and k' = k ⊙ (1 - w):
//
//   P_ij = scale · Σ r_i ⊙ k'_j ⊙ W(j, i];    Q_i = r_i ⊙ W(start, i];    K_j = k'_j ⊙ W(j, end]
//
// Each W grows by one factor at a time, in f32, so it can underflow but never overflow.
#include "optimized/tuned/panel.cuh"

namespace firstdiff::gpu {
namespace {

struct Rwkv6Chunks {
  ChunkScan chunks;
  Rows log_decay;
};

// r and w hold a panel of 64 channels.
struct Rwkv6Shared {
  Square p, r, w;
};

// Adds a panel to column j of P, and takes k'_j to the end of the chunk.
__device__ __forceinline__ void look_ahead(Rwkv6Shared& shared, int j, float scale, Sums (&k)[kEights]) {
#pragma unroll 2
  for (int i = warp_index() * (kLanes / kSlices); i < kTileRows; ++i) {
    float sum = 0;
#pragma unroll
    for (int n = 0; n < kEights; ++n) {
      const Sums r = shared_eight(shared.r, i, n), w = shared_eight(shared.w, i, n);
      if (i > j) scale_eight(k[n], w);
#pragma unroll
      for (int e = 0; e < 8; ++e) sum += r.x[e] * k[n].x[e];
    }
    sum = sum_of_slices(sum);
    if (i >= j && thread_index() % kSlices == 0) shared.p.x[i][j] += scale * sum;
  }
}

// The grid is [head, place].
__global__ void __launch_bounds__(kTileRows* kSlices, 2) prepare_rwkv6_chunks(const Rwkv6Chunks params) {
  const ChunkScan& p = params.chunks;
  const int head = static_cast<int>(blockIdx.x), place = static_cast<int>(blockIdx.y), me = thread_index();
  const BatchPiece chunk = tile_in_place(p.scan.batch, place);
  if (chunk.length <= 0) return;

  Rwkv6Shared& shared = *dynamic_shared<Rwkv6Shared>();
  ChunkRecord& record = p.record(place, head);
  const int keys = p.scan.key_size, j = me / kSlices;
  for (int n = 0; n < kEights; ++n) share_eight(shared.p, j, n, {});
  if (me < kTileRows) {
    record.query[me] = p.scan.scale;
    record.write[me] = 1;
  }
  if (me >= keys) record.decay[me] = 0;

  for (int panel = 0; panel < keys; panel += kTileRows) {
    Sums k[kEights];
#pragma unroll
    for (int n = 0; n < kEights; ++n) {
      const auto bits = [&](const Rows& rows, int of_head) {
        const int column = of_head * keys + panel + eight_at(n);
        return j < chunk.length
                   ? *reinterpret_cast<const uint4*>(halves_at(rows, chunk.first_row + j, column))
                   : uint4{};
      };
      const uint4 r = bits(p.q, head), key = bits(p.k, source_head(p.scan.map, head));
      Sums w = widen_eight(p.k.type, bits(params.log_decay, head));
      k[n] = widen_eight(p.k.type, key);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        k[n].x[e] *= -expm1f(w.x[e]);
        w.x[e] = expf(w.x[e]);
      }
      share_eight(shared.r, j, n, widen_eight(p.k.type, r));
      share_eight(shared.w, j, n, w);
    }
    __syncthreads();

    look_ahead(shared, j, p.scan.scale, k);
#pragma unroll
    for (int n = 0; n < kEights; ++n) {
      const int column = panel + eight_at(n);
      p.put_planes(place, head, kKeyPlanes, j, column, k[n]);
      Sums so_far = shared_eight(shared.w, 0, n);
      for (int i = 1; i <= j; ++i) scale_eight(so_far, shared_eight(shared.w, i, n));
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        if (j == kTileRows - 1) record.decay[column + e] = so_far.x[e];
      }
      scale_eight(so_far, shared_eight(shared.r, j, n));
      p.put_planes(place, head, kQueryPlanes, j, column, so_far);
    }
    __syncthreads();
  }
  shared.p.put_into(record.p);
}

}  // namespace

bool scan_in_chunks(const Rwkv6Scan& params, const Device& device) {
  static_assert(kTileRows * kSlices == kMostKeys);
  const Scan& scan = params.scan;
  ChunkScan chunks{scan, scan.map, params.r, params.k, params.v, params.gate, params.gated};
  if (!settle_chunks(chunks, Recurrence::rwkv6, device) || !are_wide(scan.out.precision, {params.log_decay}))
    return false;
  launch_with_shared(prepare_rwkv6_chunks, chunk_grid(scan), kTileRows * kSlices, sizeof(Rwkv6Shared), device,
                     Rwkv6Chunks{chunks, params.log_decay});
  enqueue(chunks, device);
  return true;
}

}  // namespace firstdiff::gpu
