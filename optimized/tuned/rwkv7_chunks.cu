// Prepares RWKV-7's chunks, for heads of 64. Token i multiplies the state by the matrix
// M_i = diag(w_i) - (κ_i ⊙ a_i) κ_iᵀ, and adds k'_i v_iᵀ. With M(a, b] the product over those tokens:
//
//   P_ij = r_i · M(j, i] k'_j;    K_j = M(j, end] k'_j
//   Q_ic = r_i · M(start, i] e_c;    N_c = M(start, end] e_c - decay_c e_c
//
// So a block takes 128 vectors through the chunk, in f32: each key k'_j from its own token on, and each unit
// vector e_c from the start. That is the recurrence itself, and as stable: nothing is inverted, and nothing
// is divided by a decay. The decay is kept out of N because a slow one needs more than the 16 bits of two
// parts.
#include "optimized/kernels/rwkv7.cuh"
#include "optimized/tuned/panel.cuh"

namespace firstdiff::gpu {
namespace {

struct Rwkv7Chunks {
  Rwkv7Scan rwkv;
  ChunkScan chunks;
};

struct Rwkv7Shared {
  Square r, w, kappa, kappa_a;
  Square p;  // it holds k' until the threads have taken their vectors
  float decay[kTileRows];
};

// Fills row `token` of the panels, and writes the mixed values. Past the chunk's length, M is the identity.
__device__ __forceinline__ void read_token(const Rwkv7Scan& p, const BatchPiece& chunk, int head, int token,
                                           Rwkv7Shared& shared) {
  const int row = chunk.first_row + token;
  const bool present = token < chunk.length;
  const DType type = p.v.type;
  Sums kappa[kEights], a[kEights];
  float squares = 0;
#pragma unroll
  for (int n = 0; n < kEights; ++n) {
    const int column = head * kTileRows + eight_at(n);
    const auto eight = [&](const Rows& rows) {
      return widen_eight(type,
                         present ? *reinterpret_cast<const uint4*>(halves_at(rows, row, column)) : uint4{});
    };
    const Pack<kPack> k_k = load_pack<kPack>(p.k_k + column), k_a = load_pack<kPack>(p.keys.k_a + column);
    Sums k = eight(p.keys.k), w = eight(p.log_decay);
    a[n] = eight(p.keys.a_proj);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      a[n].x[e] = sigmoid(a[n].x[e]);
      kappa[n].x[e] = k.x[e] * k_k[e];
      squares += kappa[n].x[e] * kappa[n].x[e];
      k.x[e] = modified_key(k.x[e], a[n].x[e], k_a[e]);
      w.x[e] = expf(w.x[e]);
    }
    share_eight(shared.r, token, n, eight(p.keys.r));
    share_eight(shared.w, token, n, w);
    share_eight(shared.p, token, n, k);
    if (present && p.first_v.data) {
      const Sums v = eight(p.v), first_v = eight(p.first_v), share = eight(p.first_share);
      const auto mixed = pack_of<kPack>([&](int e) { return mixed_value(v.x[e], first_v.x[e], share.x[e]); });
      emit_bits(p.mixed_v, row, column, narrow_pack(type, mixed));
    }
  }
  const float factor = unit_factor(sum_of_slices(squares), p.l2_floor);
#pragma unroll
  for (int n = 0; n < kEights; ++n) {
#pragma unroll
    for (float& x : kappa[n].x) x *= factor;
    share_eight(shared.kappa, token, n, kappa[n]);
    scale_eight(a[n], kappa[n]);
    share_eight(shared.kappa_a, token, n, a[n]);
  }
}

// The four threads of a row share four vectors, so that each read of shared memory serves four products.
struct Vectors {
  Sums x[kSlices][kEights];

  // The first two warps have the keys, and the other two the unit vectors.
  static __device__ __forceinline__ bool are_keys() { return thread_index() < kTileRows; }
  // The j or the c of vector v. Of the four, this thread reports on own().
  static __device__ __forceinline__ int index(int v) { return own() / kSlices * kSlices + v; }
  static __device__ __forceinline__ int own() { return thread_index() % kTileRows; }

  __device__ __forceinline__ explicit Vectors(const Square& keys) {
#pragma unroll
    for (int v = 0; v < kSlices; ++v) {
#pragma unroll
      for (int n = 0; n < kEights; ++n) {
        x[v][n] = shared_eight(keys, index(v), n);
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          if (!are_keys()) x[v][n].x[e] = eight_at(n) + e == index(v) ? 1.0f : 0.0f;
        }
      }
    }
  }

  // This thread's part of each vector's product with a row of the panel.
  __device__ __forceinline__ Pack<kSlices> partial_products(const Square& panel, int row) const {
    Pack<kSlices> sums{};
#pragma unroll
    for (int n = 0; n < kEights; ++n) {
      const Sums y = shared_eight(panel, row, n);
#pragma unroll
      for (int e = 0; e < 8; ++e) unrolled<kSlices>([&](int v) { sums[v] += x[v][n].x[e] * y.x[e]; });
    }
    return sums;
  }

  // x ← M_i x, but a key waits until its own token has passed.
  __device__ __forceinline__ void pass_token(const Rwkv7Shared& shared, int i) {
    Pack<kSlices> along = partial_products(shared.kappa, i);
    unrolled<kSlices>([&](int v) { along[v] = sum_of_slices(along[v]); });
#pragma unroll
    for (int n = 0; n < kEights; ++n) {
      const Sums w = shared_eight(shared.w, i, n), kappa_a = shared_eight(shared.kappa_a, i, n);
#pragma unroll
      for (int v = 0; v < kSlices; ++v) {
        if (are_keys() && i <= index(v)) continue;
#pragma unroll
        for (int e = 0; e < 8; ++e) x[v][n].x[e] = w.x[e] * x[v][n].x[e] - kappa_a.x[e] * along[v];
      }
    }
  }

  // r_i · x, for this thread's own vector. Each trade halves what a thread carries.
  __device__ __forceinline__ float read_out(const Rwkv7Shared& shared, int i) const {
    const Pack<kSlices> parts = partial_products(shared.r, i);
    const auto trade = [](int bit, float low, float high) {
      const bool upper = (lane_index() & bit) != 0;
      return (upper ? high : low) + __shfl_xor_sync(~0U, upper ? low : high, bit);
    };
    const float even = trade(2, parts[0], parts[2]), odd = trade(2, parts[1], parts[3]);
    return trade(1, even, odd);
  }
};

// The grid is [head, place].
__global__ void __launch_bounds__(kTileThreads, 2) prepare_rwkv7_chunks(const Rwkv7Chunks params) {
  const ChunkScan& p = params.chunks;
  const int head = static_cast<int>(blockIdx.x), place = static_cast<int>(blockIdx.y), own = Vectors::own();
  const BatchPiece chunk = tile_in_place(p.scan.batch, place);
  if (chunk.length <= 0) return;

  Rwkv7Shared& shared = *dynamic_shared<Rwkv7Shared>();
  ChunkRecord& record = p.record(place, head);
#pragma unroll 1
  for (int token = thread_index() / kSlices; token < kTileRows; token += kTileThreads / kSlices) {
    read_token(params.rwkv, chunk, head, token, shared);
  }
  __syncthreads();
  Vectors vectors(shared.p);
  if (Vectors::are_keys()) {
    float decay = 1;
#pragma unroll 16
    for (int i = 0; i < kTileRows; ++i) decay *= shared.w.x[i][own];
    shared.decay[own] = decay;
    for (int key = own; key < kMostKeys; key += kTileRows) record.decay[key] = decay;
    record.query[own] = record.write[own] = 1;
  }
  __syncthreads();

  // The second warp's keys have nothing to do in the first half of the chunk.
  uint16_t* query = p.plane(place, head, kQueryPlanes) + own;
#pragma unroll 1
  for (int i = warp_index() == 1 ? kLanes : 0; i < kTileRows; ++i) {
    vectors.pass_token(shared, i);
    const float y = vectors.read_out(shared, i);
    if (Vectors::are_keys()) {
      shared.p.x[i][own] = own <= i ? y : 0.0f;
    } else {
      const uint32_t parts = narrow_pair(DType::bf16, y, y - rounded(DType::bf16, y));
      query[i * kTileRows] = static_cast<uint16_t>(parts);
      query[(kTileRows + i) * kTileRows] = static_cast<uint16_t>(parts >> 16);
    }
  }

#pragma unroll
  for (int v = 0; v < kSlices; ++v) {
    const int index = Vectors::index(v);
    const float decay = Vectors::are_keys() ? 0.0f : shared.decay[index];
#pragma unroll
    for (int n = 0; n < kEights; ++n) {
      Sums& x = vectors.x[v][n];
#pragma unroll
      for (int e = 0; e < 8; ++e) x.x[e] -= eight_at(n) + e == index ? decay : 0.0f;
      p.put_planes(place, head, Vectors::are_keys() ? kKeyPlanes : kRemovalPlanes, index, eight_at(n), x);
    }
  }
  __syncthreads();
  shared.p.put_into(record.p);
}

}  // namespace

bool scan_in_chunks(const Rwkv7Scan& params, const Device& device) {
  const Scan& scan = params.scan;
  const Rows v = params.first_v.data ? params.mixed_v.buffer : params.v;
  ChunkScan chunks{scan, scan.map, params.keys.r, params.keys.k, v};
  if (!settle_chunks(chunks, Recurrence::rwkv7, device) ||
      !are_wide(scan.out.precision, {params.keys.a_proj, params.log_decay, params.v, params.first_v,
                                     params.first_share, params.mixed_v.tap})) {
    return false;
  }
  launch_with_shared(prepare_rwkv7_chunks, chunk_grid(scan), kTileThreads, sizeof(Rwkv7Shared), device,
                     Rwkv7Chunks{params, chunks});
  enqueue(chunks, device);
  return true;
}

}  // namespace firstdiff::gpu
