// Prepares Mamba-2's chunks, whose queries are c, keys b and values u. With G the log decay summed from the
// chunk's start:
//
//   P_ij = (c_i · b_j) exp(G_i - G_j) Δ_j for j ≤ i, and the skip term is on its diagonal too
//
// The heads of a group differ only in G and Δ, so a block takes several of them and forms C Bᵀ once.
#include "optimized/tuned/chunks.cuh"

namespace firstdiff::gpu {
namespace {

constexpr int kBlockHeads = 8;

struct Mamba2Chunks {
  Mamba2Scan mamba;
  ChunkScan chunks;
};

// The tiles of c and b follow this in shared memory.
struct Mamba2Shared {
  float step[kBlockHeads][kTileRows], log_decay[kBlockHeads][kTileRows], sum[kBlockHeads][kTileRows];
};

// A warp's 16 rows of C Bᵀ, up to the diagonal.
template <DType kType>
__device__ __forceinline__ void multiply_pairs(Sums (&pairs)[kTileBlocks], const Tile& c, const Tile& b) {
#pragma unroll 1
  for (int key = 0; key < c.width / kBlockSide; ++key) {
    const Left mine = c.block<Left>(warp_index(), key);
#pragma unroll
    for (int t = 0; t < kTileBlocks; ++t) {
      if (t <= warp_index()) multiply<kType>(pairs[t], mine, b.block<Right>(t, key));
    }
  }
}

__device__ __forceinline__ void fill_record(ChunkRecord& record, const Sums (&pairs)[kTileBlocks],
                                            const float* step, const float* sum, float skip) {
#pragma unroll
  for (int t = 0; t < kTileBlocks; ++t) {
    if (t > warp_index()) continue;
    Sums block;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int i = warp_index() * kBlockSide + Sums::row(e), j = t * kBlockSide + Sums::column(e);
      const float weight = pairs[t].x[e] * step[j] * expf(sum[i] - sum[j]);
      block.x[e] = j < i ? weight : j == i ? weight + skip : 0.0f;
    }
    record.p.put(warp_index(), t, block);
  }
  // The first two warps have had the least to do.
  if (const int i = thread_index(); i < kTileRows) {
    const float total = sum[kTileRows - 1];
    record.query[i] = expf(sum[i]);
    record.write[i] = step[i] * expf(total - sum[i]);
    for (int key = i; key < kMostKeys; key += kTileRows) record.decay[key] = expf(total);
  }
}

// The grid is [run of heads within a group, place, group].
__global__ void __launch_bounds__(kTileThreads, 4) prepare_mamba2_chunks(const Mamba2Chunks params) {
  const Mamba2Scan& p = params.mamba;
  const int place = static_cast<int>(blockIdx.y), source = static_cast<int>(blockIdx.z);
  const BatchPiece chunk = tile_in_place(p.scan.batch, place);
  if (chunk.length <= 0) return;

  const int first = static_cast<int>(blockIdx.x) * kBlockHeads, keys = p.scan.key_size;
  const int heads = min(group_size(p.scan.map) - first, int{kBlockHeads});
  const auto head_of = [&](int h) { return group_member(p.scan.map, source, first + h); };
  Mamba2Shared& shared = *dynamic_shared<Mamba2Shared>();
  const Tile c{reinterpret_cast<uint16_t*>(&shared + 1), keys}, b = c.after();
  AsyncCopies copies;
  c.fetch(copies, halves_at(p.c, chunk.first_row, source * keys), p.c.stride, chunk.length);
  b.fetch(copies, halves_at(p.b, chunk.first_row, source * keys), p.b.stride, chunk.length);
  copies.commit();

  const int token = thread_index() % kTileRows;
  constexpr int kHeadsAtOnce = kTileThreads / kTileRows;
#pragma unroll 1
  for (int h = thread_index() / kTileRows; h < heads; h += kHeadsAtOnce) {
    float step = 0, log_decay = 0;
    if (const int head = head_of(h); token < chunk.length) {
      step = clamped(softplus(load(p.dt, chunk.first_row + token, head) + p.dt_bias[head]), p.least_step,
                     p.greatest_step);
      log_decay = -expf(p.a_log[head]) * step;
    }
    shared.step[h][token] = step;
    shared.log_decay[h][token] = floored(log_decay);
  }
  copies.wait<0>();
  __syncthreads();

#pragma unroll 1
  for (int h = thread_index() / kTileRows; h < heads; h += kHeadsAtOnce) {
    shared.sum[h][token] = running_sum(shared.log_decay[h], token);
  }
  params.chunks.put_planes(place, head_of(0), c, b);
  Sums pairs[kTileBlocks] = {};
  if (p.c.type == DType::bf16) {
    multiply_pairs<DType::bf16>(pairs, c, b);
  } else {
    multiply_pairs<DType::f16>(pairs, c, b);
  }
  __syncthreads();

#pragma unroll 1
  for (int h = 0; h < heads; ++h) {
    fill_record(params.chunks.record(place, head_of(h)), pairs, shared.step[h], shared.sum[h],
                p.skip[head_of(h)]);
  }
}

}  // namespace

bool scan_in_chunks(const Mamba2Scan& params, const Device& device) {
  const Scan& scan = params.scan;
  ChunkScan chunks{scan, {scan.map.heads, scan.map.heads}, params.c, params.b, params.u};
  if (!settle_chunks(chunks, Recurrence::mamba2, device)) return false;
  const dim3 grid(ceil_div(group_size(scan.map), kBlockHeads), chunk_grid(scan).y, scan.map.sources);
  launch_with_shared(prepare_mamba2_chunks, grid, kTileThreads,
                     sizeof(Mamba2Shared) + 2 * Tile::bytes(scan.key_size), device,
                     Mamba2Chunks{params, chunks});
  enqueue(chunks, device);
  return true;
}

}  // namespace firstdiff::gpu
