// A block multiplies a tile of up to 64 input rows, all of one expert, by two panels of 64 weight rows: a
// gate's and its up's, or neighbours in one matrix. It decodes the weights on their way into shared memory.
#include "optimized/kernels/tiled_products.h"

#include "optimized/kernels/formats.cuh"
#include "optimized/kernels/projection.cuh"
#include "optimized/tuned/tile.cuh"

namespace firstdiff::gpu {
namespace {

constexpr int kSide = PickTile::kMostPicks;  // of a tile and of a panel, and the columns of a tuned step
constexpr int kPanelThreads = 128, kProductThreads = 2 * kPanelThreads;
constexpr int kSumsStride = 2 * kSide + 8;
constexpr int kSumsBytes = kSide * kSumsStride * sizeof(float);
constexpr int kStageBytes = Tile::bytes(kSide, 3 * kSide);  // the tile and both panels, for one step
constexpr int kGeneralStep = 32, kGeneralStride = kGeneralStep + 1;

struct TiledWork {
  struct Share {
    int first_block = 0;
    int across = 0;       // the blocks of one tile
    bool packed = false;  // whether its results can be written in packs
  };
  TiledProducts params;
  Share shares[TiledProducts::kMostProducts];
};

// Consecutive rows of a matrix.
struct WeightPanel {
  const Matrix& matrix;
  const std::byte* data;
  int rows;  // may be negative

  __device__ __forceinline__ const std::byte* row(int i) const { return data + i * matrix.row_bytes; }
};

// What one block does.
struct TileJob {
  const TiledProduct& product;
  PickTile tile;
  int first_output;
  int* rows;  // of the output, in shared memory

  __device__ __forceinline__ bool gated() const { return product.gate.weight.data; }
  __device__ __forceinline__ int input_row(int i) const { return rows[i] / max(product.sharing, 1); }
  __device__ __forceinline__ WeightPanel panel(int index) const {
    const Matrix& w = gated() && index == 0 ? product.gate.weight : product.up.weight;
    const int first = first_output + (gated() ? 0 : index * kSide);
    return {w, w.data + (int64_t{tile.expert} * w.rows + first) * w.row_bytes,
            min(w.rows - first, int{kSide})};
  }
};

// Brings the columns of one step into a stage, with zeros past the last. start() only issues loads, so the
// products of the step before can go between it and land(). Rows that a tile or a panel lacks stay unwritten.
class StageLoader {
 public:
  __device__ __forceinline__ explicit StageLoader(const TileJob& job)
      : x_(job.product.up.input), panel_(job.panel(thread_index() / kPanelThreads)) {
    unrolled<kOwnRows>(
        [&](int i) { input_rows_[i] = tile_row(i) < job.tile.count ? job.input_row(tile_row(i)) : -1; });
  }

  __device__ __forceinline__ void start(AsyncCopies& copies, const Tile& stage, int first) {
    const Matrix& w = panel_.matrix;
    const int column = first + pack_column();
    const bool inside = column < w.columns;
    unrolled<kOwnRows>([&](int i) {
      if (input_rows_[i] >= 0)
        copies.start(stage.at(tile_row(i), pack_column()), halves_at(x_, input_rows_[i], column), inside);
    });
    if (w.type == x_.type) {
      for (int row = member() / kPacks; row < panel_.rows; row += kPanelThreads / kPacks)
        copies.start(own_panel(stage).at(row, pack_column()), panel_.row(row) + 2 * column, inside);
    } else if (w.coding.bits > 0 && member() / 2 < panel_.rows && first + chunk_column() < w.columns) {
      chunk_ = QuantisedChunk::read(w.coding, w.planes, SharedRow{panel_.row(member() / 2)},
                                    (first + chunk_column()) / QuantisedChunk::kValues);
    }
    copies.commit();
  }

  __device__ __forceinline__ void land(const Tile& stage, int first) const {
    const Matrix& w = panel_.matrix;
    const auto put = [&](int row, int column, const Pack<kPack>& values) {
      *reinterpret_cast<uint4*>(own_panel(stage).at(row, column)) = narrow_pack(x_.type, values);
    };
    if (w.type == x_.type) return;
    if (w.coding.bits == 0) {
      const int column = first + pack_column();
      for (int row = member() / kPacks; row < panel_.rows; row += kPanelThreads / kPacks) {
        std::byte* from = column < w.columns ? const_cast<std::byte*>(panel_.row(row)) : nullptr;
        put(row, pack_column(), fetch<kPack>({from, 0, w.type}, 0, column).values());
      }
      return;
    }
    if (member() / 2 >= panel_.rows) return;
#pragma unroll 1
    for (int pack = 0; pack < QuantisedChunk::kValues / kPack; ++pack) {
      Pack<kPack> values{};
      if (first + chunk_column() < w.columns) values = pack_in(w.type, chunk_, pack);
      put(member() / 2, chunk_column() + pack * kPack, values);
    }
  }

 private:
  static constexpr int kPacks = kSide / kPack, kOwnRows = kSide * kPacks / kProductThreads;

  static __device__ __forceinline__ int member() { return thread_index() % kPanelThreads; }
  static __device__ __forceinline__ int pack_column() { return thread_index() % kPacks * kPack; }
  static __device__ __forceinline__ int chunk_column() {
    return thread_index() % 2 * QuantisedChunk::kValues;
  }
  static __device__ __forceinline__ int tile_row(int i) {
    return (thread_index() + i * kProductThreads) / kPacks;
  }
  static __device__ __forceinline__ Tile own_panel(const Tile& stage) {
    return stage.after(kSide + thread_index() / kPanelThreads * kSide);
  }

  const Rows& x_;
  WeightPanel panel_;
  int input_rows_[kOwnRows];
  QuantisedChunk chunk_{};
};

// A warp has 2 × 2 blocks of the sums, from block (top, left). It skips those that hold no result.
struct WarpPatch {
  int top, left, rows, columns;
  Sums sums[2][2];

  template <DType kType>
  __device__ __forceinline__ void add(const Tile& stage, int steps) {
    const Tile panels = stage.after(kSide);
#pragma unroll 2
    for (int k = 0; k < steps; ++k) {
      const Right w[] = {panels.block<Right>(left, k), panels.block<Right>(left + 1, k)};
      unrolled<2>([&](int i) {
        if (i * kBlockSide >= rows) return;
        const Left x = stage.block<Left>(top + i, k);
        multiply<kType>(sums[i][0], x, w[0]);
        if (columns > kBlockSide) multiply<kType>(sums[i][1], x, w[1]);
      });
    }
  }
};

// Two stages take turns, and then the sums take their place.
__device__ __forceinline__ void sum_on_tensor_cores(const TileJob& job, float* shared) {
  const int columns = job.product.up.weight.columns, top = warp_index() / 4 * 2, left = warp_index() % 4 * 2;
  const auto stage = [&](int first) {
    return Tile{reinterpret_cast<uint16_t*>(shared) + first / kSide % 2 * (kStageBytes / 2), kSide};
  };
  WarpPatch patch{top, left, job.tile.count - top * kBlockSide,
                  job.panel(left / 4).rows - left % 4 * kBlockSide};
  AsyncCopies copies;
  StageLoader loader(job);
#pragma unroll 1
  for (int first = -kSide; first < columns; first += kSide) {
    const int next = first + kSide;
    if (next < columns) loader.start(copies, stage(next), next);
    if (first >= 0 && patch.rows > 0 && patch.columns > 0) {
      const int steps = ceil_div(min(columns - first, int{kSide}), kBlockSide);
      if (job.product.up.input.type == DType::bf16) {
        patch.add<DType::bf16>(stage(first), steps);
      } else {
        patch.add<DType::f16>(stage(first), steps);
      }
    }
    if (next < columns) loader.land(stage(next), next);
    copies.wait<0>();
    __syncthreads();
  }
  unrolled<4>([&](int block) {
    const Sums& own = patch.sums[block / 2][block % 2];
    float* corner = shared + ((top + block / 2) * kSumsStride + left + block % 2) * kBlockSide;
    unrolled<4>([&](int i) {
      *reinterpret_cast<float2*>(corner + Sums::row(2 * i) * kSumsStride + Sums::column(2 * i)) =
          make_float2(own.x[2 * i], own.x[2 * i + 1]);
    });
  });
}

// For any size and type. A thread has one row of a panel, and every second row of the tile.
__device__ __forceinline__ void sum_singly(const TileJob& job, float* sums) {
  float* x = sums + kSide * kSumsStride;
  float* w = x + kSide * kGeneralStride;
  const Rows& input = job.product.up.input;
  const WeightPanel filled = job.panel(thread_index() / kPanelThreads);
  float* own_panel = w + thread_index() / kPanelThreads * kSide * kGeneralStride;
  const int columns = filled.matrix.columns, mine = thread_index() % (2 * kSide);
  const bool has_row = mine % kSide < job.panel(mine / kSide).rows;
  for (int first = 0; first < columns; first += kGeneralStep) {
    const int count = min(columns - first, int{kGeneralStep}), k = lane_index();
    for (int i = warp_index(); i < job.tile.count && k < count; i += warp_count())
      x[i * kGeneralStride + k] = load(input, job.input_row(i), first + k);
    for (int i = thread_index() % kPanelThreads / kLanes; i < filled.rows && k < count;
         i += kPanelThreads / kLanes)
      own_panel[i * kGeneralStride + k] =
          rounded(input.type, decode_pack<1>(filled.matrix, filled.row(i), first + k)[0]);
    __syncthreads();
    for (int i = thread_index() / (2 * kSide); i < job.tile.count && has_row;
         i += kProductThreads / (2 * kSide)) {
      float sum = 0;
      for (int j = 0; j < count; ++j) sum += x[i * kGeneralStride + j] * w[mine * kGeneralStride + j];
      float& total = sums[i * kSumsStride + mine];
      total = first == 0 ? sum : total + sum;
    }
    __syncthreads();
  }
}

template <int N>
__device__ __forceinline__ void finish_tile(const TileJob& job, const float* sums) {
  const TiledProduct& p = job.product;
  const int outputs = p.up.weight.rows, panels = job.gated() ? 2 : 1;
  const int packs = min(outputs - job.first_output, 2 * kSide / panels) / N;
#pragma unroll 1
  for (int i = thread_index(); i < job.tile.count * packs; i += kProductThreads) {
    const int row = job.rows[i / packs], at = i % packs * N, column = job.first_output + at;
    Pack<N> gate{};
#pragma unroll 1
    for (int m = 0; m < panels; ++m) {
      const Pack<N> y =
          finish(m + 1 < panels ? p.gate : p.up, row, column,
                 load_pack<N>(sums + i / packs * kSumsStride + m * kSide + at), job.tile.expert * outputs);
      if (m == 1)
        emit(p.out, row, column, pack_of<N>([&](int j) { return apply_gate(p.gating, gate[j], y[j]); }));
      gate = y;
    }
  }
}

// N = kPack is the tuned kernel. Neighbouring blocks share a tile, and neighbouring tiles an expert, so L2
// serves all but the first read of each.
template <int N>
__global__ void __launch_bounds__(kProductThreads, 2) tiled_products(const __grid_constant__ TiledWork work) {
  const TiledProducts& p = work.params;
  int index = 0;
  while (index + 1 < p.count && static_cast<int>(blockIdx.x) >= work.shares[index + 1].first_block) ++index;
  const TiledProduct& product = p.products[index];
  const TiledWork::Share& share = work.shares[index];
  const int block = static_cast<int>(blockIdx.x) - share.first_block, number = block / share.across;
  await_inputs();

  const bool stacked = product.sharing > 0;
  const PickTile tile =
      stacked ? p.picks.tiles[number] : PickTile{0, number * kSide, min(p.rows - number * kSide, int{kSide})};
  if (tile.count == 0) return;
  const TileJob job{product, tile, block % share.across * (product.gate.weight.data ? kSide : 2 * kSide),
                    dynamic_shared<int>()};
  if (const int i = thread_index(); i < tile.count)
    job.rows[i] = stacked ? p.picks.order[tile.first + i] : tile.first + i;
  __syncthreads();

  float* sums = dynamic_shared<float>() + kSide;
  if constexpr (N == kPack) {
    sum_on_tensor_cores(job, sums);
    __syncthreads();
    if (share.packed) return finish_tile<kPack>(job, sums);
  } else {
    sum_singly(job, sums);
  }
  finish_tile<1>(job, sums);
}

}  // namespace

void enqueue(const TiledProducts& params, const Device& device) {
  TiledWork work{params};
  bool tuned = true;
  int blocks = 0;
  for (int i = 0; i < params.count; ++i) {
    const TiledProduct& p = params.products[i];
    const int outputs = p.up.weight.rows;
    tuned =
        tuned && p.up.input.type != DType::f32 && takes_packs(device, p.up.input, p.up.weight, p.gate.weight);
    work.shares[i] = {
        blocks, ceil_div(outputs, p.gate.weight.data ? kSide : 2 * kSide),
        takes_packs(device, outputs, p.out) && can_finish_packs(p.gate) && can_finish_packs(p.up)};
    blocks += work.shares[i].across * (p.sharing > 0 ? params.picks.count : ceil_div(params.rows, kSide));
  }
  static_assert(kSumsBytes <= 2 * kStageBytes);
  const size_t shared_bytes =
      tuned ? 2 * kStageBytes : kSumsBytes + 3 * kSide * kGeneralStride * sizeof(float);
  launch_overlapped(tuned ? tiled_products<kPack> : tiled_products<1>, dim3(blocks), dim3(kProductThreads),
                    kSide * sizeof(int) + shared_bytes, device, work);
}

}  // namespace firstdiff::gpu
