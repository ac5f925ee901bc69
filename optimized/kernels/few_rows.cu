// A warp has four rows of a matrix, and each lane a sum for every pair of one of those and an input. So a
// weight is decoded once for eight multiply-adds, and an x is read once for four. The inputs pass through
// shared memory in slabs, as eight whole rows would not fit.
#include "optimized/kernels/few_rows.h"

#include <stdexcept>

#include "optimized/kernels/formats.cuh"
#include "optimized/kernels/projection.cuh"

namespace firstdiff::gpu {
namespace {

constexpr int kWarpRows = kLanes / kFewRows;
constexpr int kSlab = kLanes * QuantisedChunk::kValues;  // columns
constexpr int kSlabStride = spread<kPack>(kSlab);
constexpr int kLeastRowWarps = 4, kMostRowWarps = 6;  // two such blocks leave a thread 168 registers
static_assert(kWarpRows <= Matrix::kSpareRows + 1);

using WarpSums = Pack<kLanes>;  // [input, row of the matrix]

struct RowsWork {
  FewRows params;
  int first_blocks[MatVec::kMostProjections] = {};
};

// The columns from `first` that are in shared memory.
struct Slab {
  float* x;
  int first, count;
};

template <int N>
__device__ __forceinline__ void fill_slab(const FewRows& p, int index, const Slab& slab) {
  const Projection& projection = p.projections[index];
  const float* mix = p.mixes[index];
  const int packs = slab.count / N;
#pragma unroll 2
  for (int i = thread_index(); i < p.rows * packs; i += thread_count()) {
    const int row = i / packs, at = i % packs * N, column = slab.first + at;
    Pack<N> x = fetch<N>(projection.input, row, column).values();
    if (mix) {
      const Pack<N> share = load_pack<N>(mix + column),
                    before = fetch<N>(in_slot(p.window, p.batch.row[row].slot), 0, column).values();
      x = rounded(projection.out.precision,
                  pack_of<N>([&](int j) { return x[j] + (before[j] - x[j]) * share[j]; }));
    }
    store(slab.x + row * kSlabStride + spread<kPack>(at), x);
  }
}

// Adds the products of N columns of the warp's rows with each input. `x` is the first input's.
template <int N>
__device__ __forceinline__ void add_columns(const FewRows& p, Pack<N> (&w)[kWarpRows], const float* x,
                                            WarpSums& sums) {
  if (p.weights != DType::f32) {
    unrolled<kWarpRows>([&](int r) { w[r] = rounded(p.weights, w[r]); });
  }
  unrolled<kFewRows>([&](int input) {
    if (input >= p.rows) return;
    const Pack<N> v = load_pack<N>(x + input * kSlabStride);
    unrolled<N>(
        [&](int i) { unrolled<kWarpRows>([&](int r) { sums[input * kWarpRows + r] += w[r][i] * v[i]; }); });
  });
}

// Only the decoding depends on the format, so the multiply-adds are in the machine code once. A lane holds
// a quantised chunk of each row, or as many bytes of floating-point values as fit the same registers.
__device__ __forceinline__ void multiply_packs(const FewRows& p, const Matrix& w, const std::byte* top,
                                               const Slab& slab, WarpSums& sums) {
  const bool quantised = w.coding.bits > 0;
  const int packs = quantised ? 4 : w.type == DType::f32 ? 1 : 2;  // that a lane holds of a row
  const int step = quantised ? kPack : kLanes * kPack;             // between them
  const int own = lane_index() * (quantised ? QuantisedChunk::kValues : kPack);
#pragma unroll 1
  for (int at = own; at < slab.count; at += kLanes * packs * kPack) {
    QuantisedChunk held[kWarpRows];
    with_format(w.type, [&](auto format) {
      using Format = decltype(format);
      const auto read = [&](int r, int column) {
        return Format::read(w.planes,
                            StreamedRow{top, static_cast<unsigned>(r), static_cast<unsigned>(w.row_bytes)},
                            (slab.first + column) / Format::kChunk);
      };
      if constexpr (Format::kQuantised) {
        unrolled<kWarpRows>([&](int r) { held[r] = read(r, at); });
      } else {
        const int second = Format::kChunk < kPack ? at + Format::kChunk : min(at + step, slab.count - kPack);
        unrolled<kWarpRows>([&](int r) { held[r] = {read(r, at), read(r, second)}; });
      }
    });
#pragma unroll 1
    for (int pack = 0; pack < packs && at + pack * step < slab.count; ++pack) {
      Pack<kPack> values[kWarpRows];
      with_format(w.type, [&](auto format) {
        using Format = decltype(format);
        unrolled<kWarpRows>([&](int r) {
          if constexpr (Format::kQuantised) {
            values[r] = pack_in<Format>(held[r], pack);
          } else {
            values[r] =
                Fetched<kPack>{pack == 0 ? held[r].low : held[r].high, held[r].high, Format::kType}.values();
          }
        });
      });
      add_columns(p, values, slab.x + spread<kPack>(at + pack * step), sums);
    }
  }
}

__device__ __forceinline__ void multiply_singly(const FewRows& p, const Matrix& w, const std::byte* top,
                                                const Slab& slab, WarpSums& sums) {
#pragma unroll 1
  for (int at = lane_index(); at < slab.count; at += kLanes) {
    Pack<1> values[kWarpRows];
    unrolled<kWarpRows>(
        [&](int r) { values[r] = decode_pack<1>(w, top + r * w.row_bytes, slab.first + at); });
    add_columns(p, values, slab.x + spread<kPack>(at), sums);
  }
}

// Lane i gets the warp's total of sums[i]. They cross in shared memory, where the warp has kLanes² floats.
__device__ __forceinline__ float warp_totals(const WarpSums& sums, float* square) {
  const int lane = lane_index();
  unrolled<kLanes>([&](int i) { square[lane * kLanes + (i ^ lane)] = sums[i]; });
  __syncwarp();
  Pack<4> totals{};
  unrolled<kLanes>([&](int i) { totals[i % 4] += square[i * kLanes + (i ^ lane)]; });
  return (totals[0] + totals[1]) + (totals[2] + totals[3]);
}

template <int N>
__global__ void __launch_bounds__(kMostRowWarps* kLanes, 2) few_rows(const __grid_constant__ RowsWork work) {
  const FewRows& p = work.params;
  const auto block = static_cast<int>(blockIdx.x);
  int index = 0;
  while (index + 1 < p.count && block >= work.first_blocks[index + 1]) ++index;
  const int first_row = ((block - work.first_blocks[index]) * warp_count() + warp_index()) * kWarpRows;
  const int row = first_row + lane_index() % kWarpRows, input = lane_index() / kWarpRows;
  const int rows = p.projections[index].weight.rows;
  float* shared = dynamic_shared<float>();

  // A slab's weights are asked for while the one before it is multiplied. This takes each row's bytes in
  // their order, though a quantised row has its scales last.
  const auto prefetch_slab = [&](const Matrix& w, int first) {
    if (N == 1 || input > 0 || row >= rows || first >= w.columns) return;
    const auto sixteens = static_cast<int>(w.row_bytes / 16), slabs = ceil_div(w.columns, kSlab);
    const int each = ceil_div(sixteens, slabs), begin = first / kSlab * each;
    if (begin < sixteens) prefetch(w.data + row * w.row_bytes + 16 * begin, 16 * min(each, sixteens - begin));
  };
  prefetch_slab(p.projections[index].weight, 0);
  await_inputs();

  float gate = 0;
#pragma unroll 1
  for (int m = 0; m < (p.gated ? 2 : 1); ++m) {
    const Projection& projection = p.projections[index + m];
    const Matrix& w = projection.weight;
    WarpSums sums{};
#pragma unroll 1
    for (int first = 0; first < w.columns; first += kSlab) {
      const Slab slab{shared, first, min(w.columns - first, int{kSlab})};
      prefetch_slab(w, first + kSlab);
      __syncthreads();
      fill_slab<N>(p, index + m, slab);
      __syncthreads();
      if (first_row >= rows) continue;
      if constexpr (N == 1) {
        multiply_singly(p, w, w.data + first_row * w.row_bytes, slab, sums);
      } else {
        multiply_packs(p, w, w.data + first_row * w.row_bytes, slab, sums);
      }
    }
    if (p.gated && m == 0) prefetch_slab(p.projections[1].weight, 0);
    __syncthreads();
    const float total = warp_totals(sums, shared + warp_index() * kLanes * kLanes);
    if (input >= p.rows || row >= rows) continue;
    const float y = finish(projection, input, row, total);
    if (m == 1) emit(p.out, input, row, apply_gate(p.gating, gate, y));
    gate = y;
  }
}

}  // namespace

void enqueue(const FewRows& params, const Device& device) {
  if (params.rows > kFewRows) throw std::logic_error("too many rows for a product of few");
  bool tuned = takes_packs(device, params.window);
  for (int i = 0; i < (params.gated ? 2 : params.count); ++i)
    tuned = tuned && takes_packs(device, params.projections[i].weight, params.projections[i].input);

  // Each block reads all the inputs, so blocks are as large as still gives each multiprocessor one.
  int groups = 0;
  for (int i = 0; i < params.count; ++i) groups += ceil_div(params.projections[i].weight.rows, kWarpRows);
  const int warps = std::clamp(ceil_div(groups, device.multiprocessors()), kLeastRowWarps, kMostRowWarps);
  RowsWork work{params};
  int blocks = 0;
  for (int i = 0; i < params.count; ++i) {
    work.first_blocks[i] = blocks;
    blocks += ceil_div(params.projections[i].weight.rows, warps * kWarpRows);
  }
  const int floats = std::max(params.rows * kSlabStride, warps * kLanes * kLanes);
  launch_overlapped(tuned ? few_rows<kPack> : few_rows<1>, dim3(blocks), dim3(warps * kLanes),
                    floats * sizeof(float), device, work);
}

}  // namespace firstdiff::gpu
