// Tiles of 16-bit values in shared memory: how a batch is cut into them, and how they are moved.
#pragma once

#include <initializer_list>

#include "optimized/kernels/cache.cuh"
#include "optimized/tuned/blocks.cuh"
#include "optimized/tuned/tuned.h"

namespace firstdiff::gpu {

constexpr int kTileBlocks = kTileRows / kBlockSide;
constexpr int kTileThreads = kTileBlocks * kLanes;  // a warp for each block along one side

// Whether all that are present have this type, and can be moved 16 bytes at a time.
inline bool are_wide(DType type, std::initializer_list<Rows> all) {
  return std::all_of(all.begin(), all.end(), [&](const Rows& rows) {
    return !rows.data || (rows.type == type && reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 &&
                          byte_size(type, rows.stride) % 16 == 0);
  });
}

// Calls use(size), whose argument's type carries a tuned head size.
template <class Use>
auto with_tuned_size(int size, Use use) {
  if (size == 64) return use(std::integral_constant<int, 64>{});
  if (size == 128) return use(std::integral_constant<int, 128>{});
  return use(std::integral_constant<int, 256>{});
}

// A launch that may take up to device.shared_limit() bytes of shared memory.
template <class Params>
void launch_with_shared(void (*kernel)(Params), dim3 grid, int threads, size_t shared_bytes,
                        const Device& device, const Params& params) {
  require_success(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_limit()),
      "asking for shared memory");
  launch(kernel, grid, dim3(threads), shared_bytes, stream_of(device), params);
}

// Each piece is cut into tiles from its own first row. The host does not see the pieces, so tile t of piece
// p takes place first_row / 64 + p + t, which no other can. Some places stay empty.
constexpr int tile_places(int rows, int pieces) { return rows / kTileRows + pieces; }

__device__ __forceinline__ int first_place(const BatchPiece& piece, int index) {
  return piece.first_row / kTileRows + index;
}

__device__ __forceinline__ BatchPiece tile_of(const BatchPiece& piece, int tile) {
  return {piece.slot, piece.first_row + tile * kTileRows, min(piece.length - tile * kTileRows, kTileRows)};
}

// An empty place has no positive length.
__device__ __forceinline__ BatchPiece tile_in_place(const Batch& batch, int place) {
  for (int i = batch.pieces - 1; i >= 0; --i) {
    const BatchPiece piece = batch.piece[i];
    if (first_place(piece, i) <= place) return tile_of(piece, place - first_place(piece, i));
  }
  return {};
}

__device__ __forceinline__ uint16_t* halves_at(const Rows& rows, int64_t row, int64_t column) {
  return reinterpret_cast<uint16_t*>(rows.data) + row * rows.stride + column;
}

// Rows are padded by 16 bytes, so that the eight which ldmatrix reads together lie in different banks.
struct Tile {
  uint16_t* data;
  int width;

  static __host__ __device__ constexpr int bytes(int width, int rows = kTileRows) {
    return rows * (width + 8) * 2;
  }
  __device__ __forceinline__ uint16_t* at(int row, int column) const {
    return data + row * (width + 8) + column;
  }
  __device__ __forceinline__ Tile after(int rows = kTileRows) const { return {at(rows, 0), width}; }

  // All kTileThreads start to copy `rows` rows, and zeros for the rest.
  __device__ __forceinline__ void fetch(AsyncCopies& copies, const uint16_t* from, int64_t stride,
                                        int rows) const {
    const int across = width / 8, step = kTileThreads / across;
    const auto first = static_cast<int>(threadIdx.x / across),
               column = static_cast<int>(threadIdx.x % across * 8);
    const uint16_t* mine = from + first * stride + column;
#pragma unroll 4
    for (int i = 0; i < kTileRows / step; ++i, mine += step * stride) {
      const int row = first + i * step;
      copies.start(at(row, column), mine, row < rows);
    }
  }

  // The same from row `start` of a cache, whose row 0 is at `from`, and going round its end.
  __device__ __forceinline__ void fetch_round(AsyncCopies& copies, const uint16_t* from,
                                              const SlotRows& cache, int start, int rows) const {
    const int across = width / 8, step = kTileThreads / across;
    const auto first = static_cast<int>(threadIdx.x / across),
               column = static_cast<int>(threadIdx.x % across * 8);
#pragma unroll 4
    for (int i = 0; i < kTileRows / step; ++i) {
      const int row = first + i * step;
      copies.start(at(row, column), from + row_after(cache, start, row) * cache.rows.stride + column,
                   row < rows);
    }
  }

  // The same from an 8-bit cache, for the head that starts at channel `head`. These are plain loads and
  // stores.
  __device__ __forceinline__ void decode_round(DType type, const SlotRows& cache, int slot, int head,
                                               int start, int rows) const {
    const int across = width / 16, column = static_cast<int>(threadIdx.x % across * 16);
#pragma unroll 1
    for (auto row = static_cast<int>(threadIdx.x / across); row < kTileRows; row += kTileThreads / across) {
      uint4 codes{};
      float scale = 0;
      if (row < rows) {
        std::byte* bytes = coded_row(cache, slot, row_after(cache, start, row));
        codes = *reinterpret_cast<const uint4*>(bytes + head + column);
        scale = scale_at(cache.coding, bytes, head + column);
      }
      const auto eight = [&](uint32_t first, uint32_t second) {
        const Pack<4> a = dequantise(cache.coding, first, scale), b = dequantise(cache.coding, second, scale);
        return narrow_pack(type, {{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]}});
      };
      *reinterpret_cast<uint4*>(at(row, column)) = eight(codes.x, codes.y);
      *reinterpret_cast<uint4*>(at(row, column + 8)) = eight(codes.z, codes.w);
    }
  }

  // A factor made of block (row, column) of the tile, or of that block's transpose.
  template <class Factor, bool kTransposed = false>
  __device__ __forceinline__ Factor block(int row, int column) const {
    constexpr bool kDownFirst = std::is_same_v<Factor, Left> != kTransposed;
    const int lane = lane_index(), minor = lane / 8 % 2 * 8, major = lane / 16 * 8;
    Factor factor;
    load_matrices<kTransposed>(factor.r, at(row * kBlockSide + lane % 8 + (kDownFirst ? minor : major),
                                            column * kBlockSide + (kDownFirst ? major : minor)));
    return factor;
  }
};

// Eight channels of a stage, already rounded.
__device__ __forceinline__ void emit_bits(const Output& out, int64_t row, int64_t column, const uint4& bits) {
  if (out.buffer.data) *reinterpret_cast<uint4*>(halves_at(out.buffer, row, column)) = bits;
  if (out.tap.data) *reinterpret_cast<uint4*>(halves_at(out.tap, row, column)) = bits;
}

// y ⊙ σ(gate), rounded
__device__ __forceinline__ uint4 open_gate(DType type, const uint4& y, const uint16_t* gate) {
  const Pack<kPack> gates = widen_pack(type, *reinterpret_cast<const uint4*>(gate)), x = widen_pack(type, y);
  return narrow_pack(type, pack_of<kPack>([&](int i) { return x[i] * sigmoid(gates[i]); }));
}

// Four channels of decode's rows, which are f32.
__device__ __forceinline__ float4 floats_at(const Rows& rows, int64_t row, int64_t column) {
  return *reinterpret_cast<const float4*>(rows.data + (row * rows.stride + column) * sizeof(float));
}

}  // namespace firstdiff::gpu
