// A scan in chunks of 64 tokens. One kernel for each mixer prepares all chunks at once, and carry_state then
// takes S [key, value] through them in turn:
//
//   U = T (V - diag(recall) K S), or V for a mixer without a correction
//   out = diag(query) Q S + P U
//   S ← diag(decay) S + Kᵀ diag(write) U + Nᵀ S
//
// T and P are lower triangles. Every decay in them is that of a run of tokens, so none exceeds 1. Only the
// delta net has the correction, and only RWKV-7 has N [key, key].
#pragma once

#include "optimized/tuned/tile.cuh"

namespace firstdiff::gpu {

constexpr int kMostKeys = 256;

// The blocks on and below the diagonal of 64 × 64, as right factors in the order of their lanes.
struct Triangle {
  uint4 bits[kTileBlocks * (kTileBlocks + 1) / 2][2][kLanes];

  static __device__ __forceinline__ int index(int row, int column) { return row * (row + 1) / 2 + column; }

  __device__ __forceinline__ void put(int row, int column, const Sums& block) {
    const Parts<Left> parts = split_block(block);
    bits[index(row, column)][0][lane_index()] = bits_of(as_right(parts.high));
    bits[index(row, column)][1][lane_index()] = bits_of(as_right(parts.low));
  }
  __device__ __forceinline__ Parts<Right> get(int row, int column) const {
    const uint4 high = bits[index(row, column)][0][lane_index()],
                low = bits[index(row, column)][1][lane_index()];
    return {{{high.x, high.y, high.z, high.w}}, {{low.x, low.y, low.z, low.w}}};
  }
};

// 64 × 64 in shared memory.
struct Square {
  alignas(16) float x[kTileRows][kTileRows + 4];

  // The warps of a block share the work.
  __device__ __forceinline__ void put_into(Triangle& triangle) const {
#pragma unroll 1
    for (int row = 0; row < kTileBlocks; ++row) {
#pragma unroll 1
      for (int column = 0; column <= row; ++column) {
        if (Triangle::index(row, column) % warp_count() != warp_index()) continue;
        Sums block;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          block.x[i] = x[row * kBlockSide + Sums::row(i)][column * kBlockSide + Sums::column(i)];
        }
        triangle.put(row, column, block);
      }
    }
  }
};

// What is prepared for one head of one chunk. Rows past the piece's end leave S alone.
struct ChunkRecord {
  Triangle p;
  float query[kTileRows], write[kTileRows], decay[kMostKeys];
  // The rest is only for the correction.
  float recall[kTileRows];
  Triangle t;
};

// A matrix [64, key] that is not an input as it stands takes two planes in bf16: its high and its low part.
enum Plane { kQueryPlanes = 0, kKeyPlanes = 2, kRemovalPlanes = 4 };

// The scratch has, for each place, a record for each head, and then the planes.
struct ChunkLayout {
  bool corrected = false;
  int record_bytes = 0;
  int planes = 0;  // none if q and k serve as they are, 4 for Q and K, or 6 with N
  HeadMap owners;  // heads that have the same Q and K share their planes
  int64_t place_bytes = 0;
};

struct ChunkScan {
  Scan scan;
  HeadMap value_map;  // which heads of `v` are read
  Rows q, k, v;
  Rows gate;
  Output gated;
  ChunkLayout layout;
  int stages = 0;  // the chunks in shared memory at once; 0 if not even one fits

  __device__ __forceinline__ ChunkRecord& record(int place, int head) const {
    return *reinterpret_cast<ChunkRecord*>(scan.chunks + place * layout.place_bytes +
                                           head * layout.record_bytes);
  }
  __device__ __forceinline__ uint16_t* plane(int place, int head, int index) const {
    const int before = source_head(layout.owners, head) * layout.planes + index;
    return reinterpret_cast<uint16_t*>(&record(place, scan.map.heads)) + before * kTileRows * scan.key_size;
  }

  // Eight neighbours of a row.
  __device__ __forceinline__ void put_planes(int place, int head, Plane first, int row, int column,
                                             const Sums& eight) const {
    const Parts<Left> parts = split_block(eight);
    uint16_t* high = plane(place, head, first) + row * scan.key_size + column;
    *reinterpret_cast<uint4*>(high) = bits_of(parts.high);
    *reinterpret_cast<uint4*>(high + kTileRows * scan.key_size) = bits_of(parts.low);
  }

  // For a mixer whose Q and K are q and k. If they need planes, the block of a group's first head writes
  // them.
  __device__ __forceinline__ void put_planes(int place, int head, const Tile& queries,
                                             const Tile& keys) const {
    if (layout.planes == 0 || head != group_member(scan.map, source_head(scan.map, head), 0)) return;
#pragma unroll 1
    for (int i = thread_index() * 8; i < kTileRows * keys.width; i += kTileThreads * 8) {
      const int row = i / keys.width, column = i % keys.width;
      const auto eight = [&](const Tile& tile) {
        return widen_eight(k.type, *reinterpret_cast<const uint4*>(tile.at(row, column)));
      };
      put_planes(place, head, kQueryPlanes, row, column, eight(queries));
      put_planes(place, head, kKeyPlanes, row, column, eight(keys));
    }
  }
};

// exp(-128) is zero already. A lower log decay would only swamp the running sums, or make them infinite.
__device__ __forceinline__ float floored(float log_decay) {
  return log_decay < -128.0f ? -128.0f : log_decay;
}

// The sum of a chunk's log decays up to and including `token`.
__device__ __forceinline__ float running_sum(const float* log_decays, int token) {
  float sum = 0;
#pragma unroll 16
  for (int i = 0; i < kTileRows; ++i) sum += i <= token ? log_decays[i] : 0.0f;
  return sum;
}

// Fills in `layout` and `stages`. Returns false if the scan cannot be done in chunks.
bool settle_chunks(ChunkScan& params, Recurrence recurrence, const Device& device);
void enqueue(const ChunkScan& params, const Device& device);

inline dim3 chunk_grid(const Scan& scan) {
  return {static_cast<unsigned>(scan.map.heads),
          static_cast<unsigned>(tile_places(scan.batch.rows, scan.batch.pieces))};
}

}  // namespace firstdiff::gpu
