// A scan in chunks of 64 tokens. One kernel for each mixer prepares all chunks at once, and carry_state then
// takes S [key, value] through them in turn:
//
//   U = T (V - diag(recall) K S), or V for a mixer without a correction
//   out = diag(query) Q S + P U
//   S ← diag(decay) S + Kᵀ diag(write) U
//
// T and P are lower triangles. Every decay in them is that of a run of tokens, so none exceeds 1.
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

struct ChunkScan {
  Scan scan;
  HeadMap value_map;  // which heads of `v` are read
  Rows q, k, v;       // q and k serve as they are, unless they are `split`
  Rows gate;
  Output gated;
  bool corrected = false;
  bool split = false;  // Q and K follow each record as four planes [64, key]: high and low of each, in bf16
  int stages = 0;      // the chunks in shared memory at once; 0 if not even one fits

  static __host__ __device__ constexpr int64_t record_bytes(int keys, bool split) {
    return sizeof(ChunkRecord) + (split ? 4 * kTileRows * keys * sizeof(uint16_t) : 0);
  }
  __device__ __forceinline__ ChunkRecord& record(int place, int head) const {
    const int64_t index = static_cast<int64_t>(place) * scan.map.heads + head;
    return *reinterpret_cast<ChunkRecord*>(scan.chunks + index * record_bytes(scan.key_size, split));
  }
};

enum Plane { kQueryPlanes = 0, kKeyPlanes = 2 };

__device__ __forceinline__ uint16_t* plane_of(ChunkRecord& record, int plane, int keys) {
  return reinterpret_cast<uint16_t*>(&record + 1) + plane * kTileRows * keys;
}

// Eight neighbours of a row of Q or K.
__device__ __forceinline__ void put_planes(ChunkRecord& record, Plane first, int keys, int row, int column,
                                           const Sums& eight) {
  const Parts<Left> parts = split_block(eight);
  *reinterpret_cast<uint4*>(plane_of(record, first, keys) + row * keys + column) = bits_of(parts.high);
  *reinterpret_cast<uint4*>(plane_of(record, first + 1, keys) + row * keys + column) = bits_of(parts.low);
}

// Fills in `split` and `stages`. Returns false if the scan cannot be done in chunks.
bool settle_chunks(ChunkScan& params, const Device& device);
void enqueue(const ChunkScan& params, const Device& device);

inline dim3 chunk_grid(const Scan& scan) {
  return {static_cast<unsigned>(scan.map.heads),
          static_cast<unsigned>(tile_places(scan.batch.rows, scan.batch.pieces))};
}

}  // namespace firstdiff::gpu
