#include "optimized/kernels/matvec.h"

#include <span>
#include <stdexcept>

#include "optimized/kernels/dot.cuh"
#include "optimized/kernels/few_rows.h"
#include "optimized/kernels/projection.cuh"
#include "optimized/kernels/rms_norm.cuh"
#include "optimized/kernels/row_sums.cuh"
#include "optimized/kernels/sequel.cuh"

namespace firstdiff::gpu {
namespace {

// There is one block for each multiprocessor, since each repeats the norm. With 72 registers a thread it
// takes seven tenths of them. So it can wait beside a small kernel with its weights on their way, but two
// blocks that start early cannot land on one multiprocessor, which would then take twice as long as the
// others.
constexpr int kMatVecThreads = 640;
constexpr int kThreadsAt72Registers = 896;
constexpr int kMostPartials = 16 << 10;
constexpr int64_t kLeastBlockBytes = 8 << 10;

// A block has consecutive rows of one projection, so it needs one input and one decoder.
struct Share {
  int first_block = 0;
  int blocks = 0;  // for each matrix of the projection's choice
  int block_rows = 0;
  int stride = 0;         // between the partial sums of two rows
  bool by_codes = false;  // whether it takes code_products
};

struct Work {
  int matrices = 1;    // of a block: 2 for a gate and its up, which is then not counted as a projection
  int publisher = -1;  // the block that writes the normalised row
  int partials = 0;    // floats of shared memory
  Share shares[MatVec::kMostProjections];
  Items items[MatVec::kMostProjections];
  ShiftedMatVec shifted;
  Output gated;
  Gating gating;
  Sequel sequel;
};

// What one block does. It is kept in shared memory, which leaves the registers to the weights.
struct alignas(16) Part {
  int index;  // of the projection
  int copy;   // of its choice
  int begin, rows;
  int first_in_stack;

  __device__ __forceinline__ RowRange rows_of(const Matrix& w) const {
    return {w.data + first_in_stack * w.row_bytes, rows, static_cast<int>(w.row_bytes)};
  }
};

// Each thread has all its loads in flight before it stores any.
__device__ __forceinline__ void copy_spread(const float* x, int count, float* shared) {
  constexpr int kAtOnce = 5;
  const int step = 4 * thread_count();
#pragma unroll 1
  for (int first = 4 * thread_index(); first < count; first += kAtOnce * step) {
    float4 quads[kAtOnce] = {};
    unrolled<kAtOnce>([&](int i) {
      if (first + i * step < count) quads[i] = *reinterpret_cast<const float4*>(x + first + i * step);
    });
    unrolled<kAtOnce>([&](int i) {
      if (first + i * step < count)
        *reinterpret_cast<float4*>(shared + spread<kPack>(first + i * step)) = quads[i];
    });
  }
}

// Returns the input, which is ready after a barrier. Only the general kernel reads any from global memory.
template <int N>
__device__ __forceinline__ const float* prepare_input(const Work& p, const Part& part, float* shared) {
  const MatVec& matvec = p.shifted.matvec;
  const Projection& projection = matvec.projections[part.index];
  if (const Rows& input = projection.input; input.data) {
    const float* x =
        reinterpret_cast<const float*>(input.data) + part.copy / projection.choice.sharing * input.stride;
    if constexpr (N == 1) {
      return x;
    } else {
      copy_spread(x, projection.weight.columns, shared);
    }
  } else {
    const float* mix = p.shifted.mixes[p.shifted.mixes[part.index] ? part.index : 0];
    const Rows previous = mix ? in_slot(p.shifted.window, p.shifted.batch.row->slot) : Rows{};
    const bool publish = static_cast<int>(blockIdx.x) == p.publisher;
    normalise_row<N>(matvec.prologue, 0, shared, publish, [&](int column, Pack<N> x) {
      if (mix) {
        const Pack<N> share = load_pack<N>(mix + column), before = fetch<N>(previous, 0, column).values();
        x = rounded(matvec.prologue.out.precision,
                    pack_of<N>([&](int i) { return x[i] + (before[i] - x[i]) * share[i]; }));
      }
      store(shared + spread<N>(column), x);
    });
  }
  return shared;
}

// N = kPack is the tuned kernel. The general one has a warp, and one partial sum, for each row.
template <int N>
__device__ __forceinline__ void multiply(const Matrix& w, const Items& items, const RowRange& range,
                                         const float* x, float* partials, const Share& share) {
  const int stride = share.stride;
  if constexpr (N == kPack) {
    with_format(w.type, [&](auto format) {
      using Format = decltype(format);
      if constexpr (Format::kWholeCodes) {
        if (share.by_codes) return sum_rows<Format, true>(w.planes, items, range, x, partials, stride);
      }
      sum_rows<Format, false>(w.planes, items, range, x, partials, stride);
    });
  } else {
    for (int row = warp_index(); row < range.rows; row += warp_count()) {
      const float sum = warp_sum(partial_dot(w, range.data + row * w.row_bytes, x, lane_index(), kLanes));
      if (lane_index() == 0) partials[row * stride] = sum;
    }
  }
}

template <int N>
__device__ __forceinline__ float add_partials(const Items& items, const float* partials) {
  const int count = N == kPack ? items.span / kTeam : 1;
  float sum = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) sum += partials[i];
  return sum;
}

// Finds the block's part, asks for its weights, and waits for the kernel before.
template <int N>
__device__ __forceinline__ Part start_block(const Work& p) {
  const MatVec& params = p.shifted.matvec;
  const auto block = static_cast<int>(blockIdx.x);
  int index = 0;
  while (index + 1 < params.count && block >= p.shares[index + 1].first_block) ++index;
  const Share& share = p.shares[index];
  const Projection& projection = params.projections[index];
  const int copy = (block - share.first_block) / share.blocks;
  const int begin = (block - share.first_block) % share.blocks * share.block_rows;

  Part part{index, copy, begin, min(share.block_rows, projection.weight.rows - begin), begin};
  if (const int* chosen = projection.choice.chosen) {
    await_inputs();  // an earlier kernel chooses the expert
    part.first_in_stack += chosen[copy] * projection.weight.rows;
  }
  if constexpr (N == kPack) {
    prefetch_norm(params.prologue.norm);
    prefetch_sequel(p.sequel);
    for (int m = 0; m < p.matrices; ++m) {
      prefetch_rows(part.rows_of(params.projections[index + m].weight));
    }
  }
  await_inputs();
  return part;
}

// Thread i of each block takes matrix i, for the blocks of the next product that fall to it.
__device__ __forceinline__ void prefetch_next(const Lookahead& next) {
  if (thread_index() >= next.count) return;
  const Lookahead::Stretch& stretch = next.stretches[thread_index()];
  const auto blocks = static_cast<int>(gridDim.x);
  const int first = (static_cast<int>(blockIdx.x) + blocks - stretch.first_block % blocks) % blocks;
#pragma unroll 1
  for (int64_t at = int64_t{first} * stretch.block_bytes; at < stretch.bytes;
       at += int64_t{blocks} * stretch.block_bytes) {
    const int64_t own = min(stretch.bytes - at, int64_t{stretch.block_bytes});
    prefetch(stretch.data + at, min(static_cast<int>(own), int{kBytesAhead}));
  }
}

// Without __grid_constant__, each thread would copy the parameters to its stack in order to index them.
template <int N>
__global__ void __launch_bounds__(kThreadsAt72Registers, 1) matvec(const __grid_constant__ Work p) {
  Part& part = *dynamic_shared<Part>();
  float* partials = dynamic_shared<float>() + sizeof(Part) / sizeof(float);
  const Part mine = start_block<N>(p);
  if (thread_index() == 0) part = mine;
  const float* x = prepare_input<N>(p, mine, partials + p.partials);
  __syncthreads();
  if (N == kPack && p.shares[part.index].by_codes) {
    lift_and_sum(partials + p.partials, p.shifted.matvec.projections[part.index].weight);
    __syncthreads();
  }

  const auto projection = [&](int m) -> const Projection& {
    return p.shifted.matvec.projections[part.index + m];
  };
  const auto partials_of = [&](int m, int row) {
    const Share& share = p.shares[part.index];
    return partials + (m * share.block_rows + row) * share.stride;
  };
#pragma unroll 1
  for (int m = 0; m < p.matrices; ++m) {
    const Matrix& w = projection(m).weight;
    multiply<N>(w, p.items[part.index + m], part.rows_of(w), x, partials_of(m, 0), p.shares[part.index]);
  }
  if constexpr (N == kPack) prefetch_next(p.shifted.matvec.next);
  __syncthreads();

  for (int row = thread_index(); row < part.rows; row += thread_count()) {
    float gate = 0;
#pragma unroll 1
    for (int m = 0; m < p.matrices; ++m) {
      const float sum = add_partials<N>(p.items[part.index + m], partials_of(m, row));
      const float y =
          finish(projection(m), part.copy, part.begin + row, sum, part.first_in_stack - part.begin);
      if (m == 1) emit(p.gated, part.copy, part.begin + row, apply_gate(p.gating, gate, y));
      gate = y;
    }
  }
  run_sequel(p.sequel, part.index, part.begin, part.rows);
}

// Gives each block at most `bytes` of weights, or one group of rows. Returns the number of blocks.
int deal_rows(Work& work, bool tuned, int64_t bytes) {
  int blocks = 0;
  for (int i = 0; i < work.shifted.matvec.count; ++i) {
    const Projection* projections = work.shifted.matvec.projections + i;
    Share& share = work.shares[i];
    int64_t group_bytes = 0;
    share.stride = 1;
    for (int m = 0; m < work.matrices; ++m) {
      group_bytes += kGroupRows * projections[m].weight.row_bytes;
      // An odd stride puts neighbouring rows in different banks.
      if (tuned) share.stride = std::max<int>(share.stride, work.items[i + m].span / kTeam | 1);
    }
    const int64_t most =
        std::min<int64_t>(bytes / group_bytes, kMostPartials / (work.matrices * kGroupRows * share.stride));
    const int groups = ceil_div(projections->weight.rows, kGroupRows);
    share.first_block = blocks;
    share.blocks = ceil_div(groups, std::max(static_cast<int>(most), 1));
    share.block_rows = ceil_div(groups, share.blocks) * kGroupRows;
    blocks += share.blocks * projections->choice.count;
  }
  return blocks;
}

// The most even deal that gives each multiprocessor one block, or as few as leave room for their partial
// sums.
int deal_evenly(Work& work, bool tuned, const Device& device) {
  const MatVec& params = work.shifted.matvec;
  int64_t total = 0;
  for (const Projection& each : std::span(params.projections, params.count * work.matrices)) {
    total += each.weight.rows * each.weight.row_bytes * each.choice.count;
  }
  const int least = deal_rows(work, tuned, INT32_MAX);
  const int most = ceil_div(least, device.multiprocessors()) * device.multiprocessors();
  for (int64_t bytes = std::max(total / most, kLeastBlockBytes);; bytes += bytes / 64) {
    if (const int blocks = deal_rows(work, tuned, bytes); blocks <= most) return blocks;
  }
}

struct Grid {
  int blocks = 0;
  int threads = 0;
  size_t shared_bytes = 0;
};

Grid lay_out(Work& work, bool tuned, const Device& device) {
  const MatVec& params = work.shifted.matvec;
  const int blocks = deal_evenly(work, tuned, device);
  int items = 0, input_floats = 0;
  work.partials = 0;
  for (int i = params.count - 1; i >= 0; --i) {
    const Matrix& weight = params.projections[i].weight;
    const Share& share = work.shares[i];
    work.partials = std::max(work.partials, work.matrices * share.block_rows * share.stride);
    items = std::max<int>(items, share.block_rows * (tuned ? work.items[i].span / kGroupRows : kLanes));
    if (params.projections[i].input.data) {
      input_floats = std::max(input_floats, tuned ? spread<kPack>(weight.columns) : 0);
    } else {
      input_floats = std::max(input_floats, norm_shared_floats(params.prologue, tuned));
      work.publisher = share.first_block;
    }
  }
  return {blocks, threads_for(items, 1, kMatVecThreads),
          sizeof(Part) + (work.partials + input_floats) * sizeof(float)};
}

// Returns whether the sizes suit the tuned kernel.
bool find_items(Work& work, const Device& device) {
  const MatVec& params = work.shifted.matvec;
  bool tuned = takes_packs(device, params.prologue, work.shifted.window);
  for (int i = 0; i < params.count * work.matrices; ++i) {
    const Projection& each = params.projections[i];
    work.items[i] = Items(each.weight);
    if (each.input.type != DType::f32) throw std::logic_error("a matrix-vector product reads only f32");
    tuned = tuned && takes_packs(device, each.weight, each.input) && work.items[i].places > 0;
  }
  for (int i = 0; i < params.count; ++i) {
    // A gate and its up share x, which is prepared for one type.
    const Projection &first = params.projections[i], &last = params.projections[i + work.matrices - 1];
    work.shares[i].by_codes = has_whole_codes(first.weight) && first.weight.type == last.weight.type &&
                              first.out.precision != DType::f32;
  }
  return tuned;
}

void launch_rows(const Work& work, const Device& device) {
  const MatVec& params = work.shifted.matvec;
  FewRows rows{.rows = params.rows,
               .count = params.count,
               .gated = work.matrices == 2,
               .out = work.gated,
               .gating = work.gating,
               .batch = work.shifted.batch,
               .window = work.shifted.window};
  if (params.prologue.norm.weight) enqueue(params.prologue, device);
  for (int i = 0; i < params.count * work.matrices; ++i) {
    Projection& each = rows.projections[i] = params.projections[i];
    if (each.input.data) continue;
    each.input = params.prologue.out.buffer;
    rows.mixes[i] = work.shifted.mixes[work.shifted.mixes[i] ? i : 0];
  }
  enqueue(rows, device);
}

void launch_work(Work work, const Device& device) {
  const MatVec& params = work.shifted.matvec;
  if (params.rows > 1) return launch_rows(work, device);
  bool tuned = find_items(work, device);
  Grid grid = lay_out(work, tuned, device);
  if (grid.shared_bytes > static_cast<size_t>(device.shared_limit())) {
    tuned = false;
    grid = lay_out(work, tuned, device);
    require_room(params.prologue, grid.shared_bytes, device);
  }
  launch_overlapped(tuned ? matvec<kPack> : matvec<1>, dim3(grid.blocks), dim3(grid.threads),
                    std::max(grid.shared_bytes, sequel_shared_bytes(work.sequel, grid.threads)), device,
                    work);
}

}  // namespace

Lookahead first_reads(const MatVec& params, int matrices, const Device& device) {
  Work work{.matrices = matrices, .shifted = {params}};
  Lookahead ahead;
  if (params.rows > 1 || !find_items(work, device)) return ahead;
  deal_evenly(work, true, device);
  for (int i = 0; i < params.count * matrices; ++i) {
    const Matrix& w = params.projections[i].weight;
    const Share& share = work.shares[i / matrices];
    if (params.projections[i].choice.chosen) continue;  // it is not known yet
    ahead.stretches[ahead.count++] = {w.data, w.rows * w.row_bytes,
                                      static_cast<int>(share.block_rows * w.row_bytes), share.first_block};
  }
  return ahead;
}

void enqueue(const MatVec& params, const Device& device) { launch_work({.shifted = {params}}, device); }

void enqueue(const MatVecAndSequel& params, const Device& device) {
  launch_work({.shifted = {params.matvec}, .sequel = params.sequel}, device);
}

void enqueue(const GatedMatVec& params, const Device& device) {
  launch_work({.matrices = 2, .shifted = {params.both()}, .gated = params.out, .gating = params.gating},
              device);
}

void enqueue(const ShiftedMatVec& params, const Device& device) { launch_work({.shifted = params}, device); }

}  // namespace firstdiff::gpu
