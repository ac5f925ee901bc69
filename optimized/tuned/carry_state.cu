// The sequential half of a chunked scan. The columns of S evolve apart, so a warp keeps 16 of them in its
// registers for a whole piece, and needs nothing from any other. It works on the transposes of the equations
// in chunks.cuh, where each product is the left factor of the next.
#include "optimized/tuned/chunks.cuh"

namespace firstdiff::gpu {
namespace {

constexpr int kValues = kTileBlocks * kBlockSide;  // of a block

using Band = Sums[kTileBlocks];  // a warp's 16 values, by 64 tokens or keys

constexpr int kAllPlanes = kRemovalPlanes + 2;

ChunkLayout layout_of(const Scan& scan, Recurrence recurrence) {
  const int heads = scan.map.heads;
  const bool corrected = recurrence == Recurrence::delta;
  // RWKV's queries and keys take a factor for each channel. Any others can enter a product with bf16 parts as
  // they are, if they are bf16 themselves.
  const bool rescaled = recurrence == Recurrence::rwkv6 || recurrence == Recurrence::rwkv7;
  ChunkLayout layout{corrected,
                     static_cast<int>(corrected ? sizeof(ChunkRecord) : offsetof(ChunkRecord, recall)),
                     rescaled || scan.out.precision != DType::bf16 ? kRemovalPlanes : 0,
                     rescaled ? HeadMap{heads, heads} : scan.map};
  if (recurrence == Recurrence::rwkv7) layout.planes = kAllPlanes;
  layout.place_bytes =
      int64_t{heads} * layout.record_bytes +
      byte_size(DType::bf16, int64_t{layout.owners.sources} * layout.planes * kTileRows * scan.key_size);
  return layout;
}

__host__ __device__ constexpr int stage_bytes(int keys, int planes) {
  return static_cast<int>(sizeof(ChunkRecord)) + Tile::bytes(kValues) +
         (planes > 0 ? planes : 2) * Tile::bytes(keys);
}

// One chunk in shared memory.
template <int kKeys, int kPlanes>
struct StagedChunk {
  static constexpr bool kSplit = kPlanes > 0;
  static constexpr int kParts = kSplit ? 2 : 1;

  ChunkRecord& record;
  Tile v{reinterpret_cast<uint16_t*>(&record + 1), kValues};
  Tile q{v.after().data, kKeys};
  Tile k = q.after(kParts * kTileRows);

  static __device__ __forceinline__ StagedChunk in_stage(int stage) {
    return {
        *reinterpret_cast<ChunkRecord*>(dynamic_shared<std::byte>() + stage * stage_bytes(kKeys, kPlanes))};
  }

  __device__ __forceinline__ void fetch(const ChunkScan& p, AsyncCopies& copies, const BatchPiece& chunk,
                                        int place) const {
    const int head = static_cast<int>(blockIdx.y);
    ChunkRecord& from = p.record(place, head);
    const int words = p.layout.record_bytes / sizeof(uint4);
#pragma unroll 1
    for (int i = thread_index(); i < words; i += kTileThreads) {
      copies.start(reinterpret_cast<uint4*>(&record) + i, reinterpret_cast<const uint4*>(&from) + i);
    }
    const auto fetch_rows = [&](const Tile& tile, const Rows& rows, int column) {
      tile.fetch(copies, halves_at(rows, chunk.first_row, column), rows.stride, chunk.length);
    };
    fetch_rows(v, p.v, source_head(p.value_map, head) * p.scan.value_size + blockIdx.x * kValues);
    if constexpr (kSplit) {
#pragma unroll 1
      for (int i = 0; i < kPlanes; ++i)
        q.after(i * kTileRows).fetch(copies, p.plane(place, head, i), kKeys, kTileRows);
    } else {
      fetch_rows(q, p.q, source_head(p.scan.map, head) * kKeys);
      fetch_rows(k, p.k, source_head(p.scan.map, head) * kKeys);
    }
    copies.commit();
  }

  template <bool kTransposed>
  static __device__ __forceinline__ auto factor(const Tile& tile, int token, int key) {
    const Right high = tile.block<Right, kTransposed>(token, key);
    if constexpr (kSplit) {
      return Parts<Right>{high, tile.after().block<Right, kTransposed>(token, key)};
    } else {
      return high;
    }
  }

  // band = (diag(scale) X S)ᵀ
  __device__ __forceinline__ void project(Band& band, const Sums* state, const Tile& x,
                                          const float* scale) const {
#pragma unroll
    for (int key = 0; key < kKeys / kBlockSide; ++key) {
      const Parts<Left> s = split_block(state[key]);
#pragma unroll
      for (int t = 0; t < kTileBlocks; ++t) multiply(band[t], s, factor<false>(x, t, key));
    }
    scale_columns(band, scale);
  }

  __device__ __forceinline__ void update(Sums* state, Band& u, int keys) const {
    scale_columns(u, record.write);
    Parts<Left> parts[kTileBlocks];
#pragma unroll
    for (int t = 0; t < kTileBlocks; ++t) parts[t] = split_block(u[t]);
      // Tensor cores may truncate their sums, so the state is not their accumulator.
#pragma unroll
    for (int first = 0; first < kKeys / kBlockSide; first += kTileBlocks) {
      // Never taken. It keeps the compiler from overlapping the rounds, for which it lacks the registers.
      if (first * kBlockSide >= keys) break;
      Band added = {};
#pragma unroll
      for (int t = 0; t < kTileBlocks; ++t) {
#pragma unroll
        for (int n = 0; n < kTileBlocks; ++n) multiply(added[n], parts[t], factor<true>(k, t, first + n));
      }
      if constexpr (kPlanes == kAllPlanes) {
        static_assert(kKeys == kTileRows,
                      "N is one tile, and reads the state before any round has changed it");
#pragma unroll
        for (int key = 0; key < kTileBlocks; ++key) {
          const Parts<Left> s = split_block(state[key]);
#pragma unroll
          for (int n = 0; n < kTileBlocks; ++n)
            multiply(added[n], s, factor<true>(k.after(2 * kTileRows), key, n));
        }
      }
#pragma unroll
      for (int n = 0; n < kTileBlocks; ++n) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& s = state[first + n].x[i];
          s = fmaf(s, record.decay[(first + n) * kBlockSide + Sums::column(i)], added[n].x[i]);
        }
      }
    }
  }

  static __device__ __forceinline__ void scale_columns(Band& band, const float* scale) {
#pragma unroll
    for (int t = 0; t < kTileBlocks; ++t) {
#pragma unroll
      for (int i = 0; i < 8; ++i) band[t].x[i] *= scale[t * kBlockSide + Sums::column(i)];
    }
  }
};

// band += (L X)ᵀ. From the last column on, X frees registers as fast as a fresh band takes them.
__device__ __forceinline__ void add_triangular(Band& band, const Triangle& lower, const Band& x) {
#pragma unroll
  for (int column = kTileBlocks - 1; column >= 0; --column) {
    const Parts<Left> parts = split_block(x[column]);
#pragma unroll
    for (int row = column; row < kTileBlocks; ++row) multiply(band[row], parts, lower.get(row, column));
  }
}

// The result takes the place of the warp's columns of V, so that it can leave 16 bytes at a time.
__device__ __forceinline__ void emit_band(const ChunkScan& p, const Band& out, const Tile& v,
                                          const BatchPiece& chunk) {
  const DType type = p.v.type;
  const int first = warp_index() * kBlockSide;
  __syncwarp();
#pragma unroll
  for (int t = 0; t < kTileBlocks; ++t) {
    const Left bits = narrow_block(type, out[t]);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      *v.at(t * kBlockSide + Sums::column(i), first + Sums::row(i)) =
          static_cast<uint16_t>(bits.r[i / 2] >> i % 2 * 16);
    }
  }
  __syncwarp();
  const int channel = first + lane_index() % 2 * 8;
  const int column = blockIdx.y * p.scan.value_size + blockIdx.x * kValues + channel;
  for (int token = lane_index() / 2; token < chunk.length; token += kLanes / 2) {
    const int row = chunk.first_row + token;
    const uint4 y = *reinterpret_cast<const uint4*>(v.at(token, channel));
    emit_bits(p.scan.out, row, column, y);
    if (p.gate.data) emit_bits(p.gated, row, column, open_gate(type, y, halves_at(p.gate, row, column)));
  }
}

template <int kKeys, class Visit>
__device__ __forceinline__ void visit_state(const RecurrentState& stored, int slot, Sums* state,
                                            Visit visit) {
  if (!stored.data) return;
  float* head = stored.data + slot * stored.slot_stride + blockIdx.y * stored.head_stride;
  const int first = static_cast<int>(blockIdx.x) * kValues + warp_index() * kBlockSide;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float* element =
        head + Sums::column(i) * stored.key_stride + (first + Sums::row(i)) * stored.value_stride;
#pragma unroll
    for (int key = 0; key < kKeys / kBlockSide; ++key, element += kBlockSide * stored.key_stride) {
      visit(state[key].x[i], *element);
    }
  }
}

// The grid is [64 values, head, piece].
template <int kKeys, int kPlanes>
__global__ void __launch_bounds__(kTileThreads, 1) carry_state(const ChunkScan p) {
  using Staged = StagedChunk<kKeys, kPlanes>;
  const BatchPiece piece = p.scan.batch.piece[blockIdx.z];
  const int chunks = ceil_div(piece.length, kTileRows);
  AsyncCopies copies;
  Sums state[kKeys / kBlockSide] = {};
  visit_state<kKeys>(p.scan.before, piece.slot, state,
                     [](float& held, const float& stored) { held = stored; });

  // With two stages, each chunk arrives while the one before it is in use.
  for (int chunk = 1 - p.stages; chunk < chunks; ++chunk) {
    copies.wait<0>();
    __syncthreads();
    if (const int next = chunk + p.stages - 1; next < chunks) {
      Staged::in_stage(next & (p.stages - 1))
          .fetch(p, copies, tile_of(piece, next), first_place(piece, static_cast<int>(blockIdx.z)) + next);
    }
    if (chunk < 0) continue;
    if (p.stages == 1) {
      copies.wait<0>();
      __syncthreads();
    }
    const Staged staged = Staged::in_stage(chunk & (p.stages - 1));
    const auto values = [&](int t) {
      return widen_eight(p.v.type, bits_of(staged.v.template block<Left, true>(t, warp_index())));
    };

    Band u = {};
    if (kPlanes < kAllPlanes && p.layout.corrected) {
      Band error = {};
      staged.project(error, state, staged.k, staged.record.recall);
#pragma unroll
      for (int t = 0; t < kTileBlocks; ++t) {
        const Sums v = values(t);
#pragma unroll
        for (int i = 0; i < 8; ++i) error[t].x[i] = v.x[i] - error[t].x[i];
      }
      add_triangular(u, staged.record.t, error);
    } else {
#pragma unroll
      for (int t = 0; t < kTileBlocks; ++t) u[t] = values(t);
    }
    Band out = {};
    staged.project(out, state, staged.q, staged.record.query);
    add_triangular(out, staged.record.p, u);
    emit_band(p, out, staged.v, tile_of(piece, chunk));
    staged.update(state, u, p.scan.key_size);
  }
  visit_state<kKeys>(p.scan.after, piece.slot, state,
                     [](const float& held, float& stored) { stored = held; });
}

}  // namespace

int64_t chunk_scratch_bytes(const Scan& scan, Recurrence recurrence, int rows, int pieces) {
  const bool suits =
      recurrence == Recurrence::rwkv7 ? scan.key_size == kTileRows : is_tuned_size(scan.key_size);
  if (scan.out.precision == DType::f32 || !suits || scan.value_size % kValues != 0) return 0;
  return layout_of(scan, recurrence).place_bytes * tile_places(rows, pieces);
}

bool settle_chunks(ChunkScan& params, Recurrence recurrence, const Device& device) {
  const Output& out = params.scan.out;
  params.layout = layout_of(params.scan, recurrence);
  params.stages =
      std::min(device.shared_limit() / stage_bytes(params.scan.key_size, params.layout.planes), 2);
  return params.scan.chunks && params.stages > 0 &&
         are_wide(out.precision, {params.q, params.k, params.v, params.gate, out.buffer, out.tap,
                                  params.gated.buffer, params.gated.tap});
}

void enqueue(const ChunkScan& params, const Device& device) {
  const Scan& scan = params.scan;
  const int planes = params.layout.planes;
  auto kernel = with_tuned_size(scan.key_size, [&](auto keys) {
    return planes > 0 ? carry_state<keys, kRemovalPlanes> : carry_state<keys, 0>;
  });
  if (planes == kAllPlanes) kernel = carry_state<kTileRows, kAllPlanes>;
  launch_with_shared(kernel, dim3(scan.value_size / kValues, scan.map.heads, scan.batch.pieces), kTileThreads,
                     params.stages * stage_bytes(scan.key_size, planes), device, params);
}

}  // namespace firstdiff::gpu
