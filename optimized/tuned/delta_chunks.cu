// Prepares the gated delta net's chunks. With G the log decay summed from the chunk's start, q and k of unit
// length, and D_ij = exp(G_i - G_j) for j ≤ i:
//
//   P = D ⊙ Q Kᵀ;    T = (I + A)⁻¹ diag(β),  where A = diag(β) (D ⊙ K Kᵀ) below the diagonal
//
// The products take q and k as stored, which is exact. Their lengths come in as factors.
#include "optimized/tuned/chunks.cuh"

namespace firstdiff::gpu {
namespace {

struct DeltaChunks {
  DeltaScan delta;
  ChunkScan chunks;
};

// The tiles of q and k follow this in shared memory, and T later takes their place.
struct DeltaShared {
  Square a_transposed;
  float log_decay[kTileRows], sum[kTileRows], beta[kTileRows];
  float q_factor[kTileRows], k_factor[kTileRows];
};
static_assert(sizeof(Square) <= 2 * Tile::bytes(64));

__device__ __forceinline__ void read_gates(const DeltaScan& p, const BatchPiece& chunk, int head, int token,
                                           DeltaShared& shared) {
  float log_decay = 0, beta = 0;
  if (token < chunk.length) {
    const int row = chunk.first_row + token;
    log_decay = -expf(p.a_log[head]) * softplus(load(p.a, row, head) + p.dt_bias[head]);
    beta = p.beta_scale * sigmoid(load(p.b, row, head));
  }
  shared.log_decay[token] = floored(log_decay);
  shared.beta[token] = beta;
}

// A warp's 16 rows of Q Kᵀ and K Kᵀ, up to the diagonal, and blocks whose diagonals are the squared lengths.
struct PairProducts {
  Sums qk[kTileBlocks], kk[kTileBlocks], q_squares, k_squares;

  template <DType kType>
  __device__ __forceinline__ void add(const Tile& q, const Tile& k) {
#pragma unroll 1
    for (int c = 0; c < q.width / kBlockSide; ++c) {
      const Left my_q = q.block<Left>(warp_index(), c), my_k = k.block<Left>(warp_index(), c);
      multiply<kType>(q_squares, my_q, as_right(my_q));
      multiply<kType>(k_squares, my_k, as_right(my_k));
#pragma unroll
      for (int t = 0; t < kTileBlocks; ++t) {
        if (t > warp_index()) continue;
        const Right other = k.block<Right>(t, c);
        multiply<kType>(qk[t], my_q, other);
        multiply<kType>(kk[t], my_k, other);
      }
    }
  }

  __device__ __forceinline__ void share_factors(const DeltaScan& p, int length, DeltaShared& shared) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (Sums::row(e) != Sums::column(e)) continue;
      const int i = warp_index() * kBlockSide + Sums::row(e);
      shared.q_factor[i] = i < length ? p.scan.scale * rsqrtf(q_squares.x[e] + p.l2_eps) : 0.0f;
      shared.k_factor[i] = i < length ? rsqrtf(k_squares.x[e] + p.l2_eps) : 0.0f;
    }
  }

  // Makes P and A. Nothing reads A on or above its diagonal.
  __device__ __forceinline__ void weigh(DeltaShared& shared, Triangle& p) {
#pragma unroll
    for (int t = 0; t < kTileBlocks; ++t) {
      if (t > warp_index()) continue;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int i = warp_index() * kBlockSide + Sums::row(e), j = t * kBlockSide + Sums::column(e);
        const float reach = expf(shared.sum[i] - shared.sum[j]) * shared.k_factor[j];
        const float weight = qk[t].x[e] * shared.q_factor[i] * reach;
        qk[t].x[e] = j <= i ? weight : 0.0f;
        shared.a_transposed.x[j][i] = kk[t].x[e] * shared.k_factor[i] * shared.beta[i] * reach;
      }
      p.put(warp_index(), t, qk[t]);
    }
  }
};

// Column j of T, by forward substitution.
__device__ __forceinline__ void solve_column(const DeltaShared& shared, int j, Square& t) {
  float column[kTileRows];
#pragma unroll
  for (int i = 0; i < kTileRows; ++i) column[i] = i == j ? shared.beta[j] : 0.0f;
#pragma unroll
  for (int m = 0; m < kTileRows; ++m) {
#pragma unroll
    for (int i = m + 1; i < kTileRows; ++i) column[i] -= shared.a_transposed.x[m][i] * column[m];
  }
#pragma unroll
  for (int i = 0; i < kTileRows; ++i) t.x[i][j] = column[i];
}

// The grid is [head, place].
__global__ void __launch_bounds__(kTileThreads, 4) prepare_delta_chunks(const DeltaChunks params) {
  const DeltaScan& p = params.delta;
  const int head = static_cast<int>(blockIdx.x), place = static_cast<int>(blockIdx.y), me = thread_index();
  const BatchPiece chunk = tile_in_place(p.scan.batch, place);
  if (chunk.length <= 0) return;

  DeltaShared& shared = *dynamic_shared<DeltaShared>();
  ChunkRecord& record = params.chunks.record(place, head);
  const int keys = p.scan.key_size, column = source_head(p.scan.map, head) * keys;
  const Tile q{reinterpret_cast<uint16_t*>(&shared + 1), keys}, k = q.after();
  AsyncCopies copies;
  q.fetch(copies, halves_at(p.q, chunk.first_row, column), p.q.stride, chunk.length);
  k.fetch(copies, halves_at(p.k, chunk.first_row, column), p.k.stride, chunk.length);
  copies.commit();
  if (me < kTileRows) read_gates(p, chunk, head, me, shared);
  copies.wait<0>();
  __syncthreads();

  if (me < kTileRows) shared.sum[me] = running_sum(shared.log_decay, me);
  params.chunks.put_planes(place, head, q, k);
  PairProducts products = {};
  if (p.q.type == DType::bf16) {
    products.add<DType::bf16>(q, k);
  } else {
    products.add<DType::f16>(q, k);
  }
  products.share_factors(p, chunk.length, shared);
  __syncthreads();
  products.weigh(shared, record.p);
  __syncthreads();

  Square& t = *reinterpret_cast<Square*>(q.data);
  if (me < kTileRows) {
    solve_column(shared, me, t);
  } else {
    const int i = me - kTileRows;
    const float sum = shared.sum[i], total = shared.sum[kTileRows - 1];
    record.query[i] = shared.q_factor[i] * expf(sum);
    record.recall[i] = shared.k_factor[i] * expf(sum);
    record.write[i] = shared.k_factor[i] * expf(total - sum);
    for (int key = i; key < kMostKeys; key += kTileRows) record.decay[key] = expf(total);
  }
  __syncthreads();
  t.put_into(record.t);
}

}  // namespace

bool scan_in_chunks(const DeltaScan& params, const Device& device) {
  if (params.decays_by_channel) return false;
  const Scan& scan = params.scan;
  ChunkScan chunks{scan, {scan.map.heads, scan.map.heads}, params.q, params.k, params.v};
  if (!settle_chunks(chunks, Recurrence::delta, device)) return false;
  launch_with_shared(prepare_delta_chunks, chunk_grid(scan), kTileThreads,
                     sizeof(DeltaShared) + 2 * Tile::bytes(scan.key_size), device,
                     DeltaChunks{params, chunks});
  enqueue(chunks, device);
  return true;
}

}  // namespace firstdiff::gpu
