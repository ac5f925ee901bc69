// Decode's attention. A block has one key and value head and a share of its positions. The heads of the group
// are the rows of one product, so the cache is read once for all of them.
//
// It also does the RoPE before it. Every block turns the group's queries for itself, and the block with the
// last share appends the key and the value, which no other block reads.
#include "optimized/gpu/overlap.cuh"
#include "optimized/kernels/rope.cuh"
#include "optimized/tuned/attend.cuh"

namespace firstdiff::gpu {
namespace {

// The grid is [key and value head, share, row].
__device__ __forceinline__ int own_source() { return static_cast<int>(blockIdx.x); }
__device__ __forceinline__ int own_share() { return static_cast<int>(blockIdx.y); }
__device__ __forceinline__ int own_row() { return static_cast<int>(blockIdx.z); }
__device__ __forceinline__ int own_head(const Attend& p, int member) {
  return group_member(p.map, own_source(), member);
}

__device__ __forceinline__ float* part_of(const Attend& p, int head, int block) {
  return p.split.parts + ((own_row() * p.map.heads + head) * p.split.blocks + block) *
                             (p.head_size + AttentionSplit::kPadding);
}

// The block's positions, if it is among the `blocks` that have any.
struct OwnShare {
  CacheSpan span;
  int blocks;

  __device__ __forceinline__ OwnShare(const Attend& p, const BatchRow& token) {
    const int end = visible_end(p, token), begin = visible_begin(p, end);
    const Shares shares(end - begin, p.split.blocks);
    span = {token.slot, own_source(), begin + shares.start(own_share()),
            begin + shares.start(own_share() + 1)};
    blocks = shares.count;
  }
};

// The share's first tile starts for L2 while the kernels before this one still run. A stale position or slot
// would do no harm there. The rows of all heads are one stretch of memory, and each head's block asks for a
// part of it.
__device__ __forceinline__ void prefetch_share(const Attend& p) {
  if (thread_index() != 0) return;
  const BatchRow* token = p.batch.row + own_row();
  const OwnShare share(p, {.position = __ldcg(&token->position), .slot = __ldcg(&token->slot)});
  if (own_share() >= share.blocks) return;
  const int top = row_of(p.k_cache, share.span.begin);
  const int rows = min(min(share.span.end - share.span.begin, int{kTileRows}), p.k_cache.count - top);
  const int first = rows * own_source() / p.map.sources, last = rows * (own_source() + 1) / p.map.sources;
  const auto ask_for = [&](const SlotRows& cache) {
    const Rows slot = in_slot(cache, share.span.slot);
    const int64_t row_bytes = slot.stride * (slot.type == DType::f32 ? 4 : 2);
    if (first < last)
      prefetch(slot.data + (top + first) * row_bytes, static_cast<int>((last - first) * row_bytes));
  };
  ask_for(p.k_cache);
  ask_for(p.v_cache);
}

// A warp takes one head at a time, with the tile of keys as its scratch. Rows past the group's are zero.
template <DType kType>
__device__ __forceinline__ void make_queries(const RopeAndAttend& both, bool appends, const Tile& queries,
                                             const Tile& keys) {
  const Attend& p = both.attend;
  const bool turns = both.rope.head_size > 0;
  const int size = queries.width, at = lane_index() * kPack;
  float* x = reinterpret_cast<float*>(keys.data) + warp_index() * size;
#pragma unroll 1
  for (int member = warp_index() - (turns && appends ? 1 : 0); member < kBlockSide; member += kTileBlocks) {
    const bool is_key = member < 0, present = member < group_size(p.map);
    const int head = is_key ? own_source() : own_head(p, member);
    if (turns && present)
      rope_head<kPack>(both.rope, own_row(), is_key, head, x, /*publish=*/is_key || own_share() == 0);
    if (!is_key && at < size) {
      Pack<kPack> q{};
      if (present)
        q = turns ? load_pack<kPack>(x + at) : fetch<kPack>(p.q, own_row(), head * size + at).values();
      *reinterpret_cast<uint4*>(queries.at(member, at)) = narrow_pack(kType, q);
    }
    __syncwarp();
  }
  __syncthreads();
}

// Whether the parts of all the group's `blocks` have now been handed in.
__device__ __forceinline__ bool finish_last(const Attend& p, int blocks, int* flag) {
  if (blocks > 1) __threadfence();
  __syncthreads();
  if (blocks == 1) return true;
  if (thread_index() == 0) {
    unsigned* finished = p.split.finished + own_row() * p.map.heads + own_source();
    *flag = atomicAdd(finished, 1U) + 1 == static_cast<unsigned>(blocks);
    if (*flag) *finished = 0;
    __threadfence();
  }
  __syncthreads();
  return *flag;
}

// Adds up four channels of a head's parts, always in the same order, and many loads at a time.
__device__ __forceinline__ void merge_parts(const Attend& p, int head, int channel, int blocks) {
  constexpr int kAtOnce = 16;
  const float4 gate =
      p.gate.data ? floats_at(p.gate, own_row(), head * p.gate_head_stride + channel) : float4{};
  float sum[4] = {}, top = -INFINITY, total = 0;
  for (int first = 0; first < blocks; first += kAtOnce) {
    float4 weighted[kAtOnce];
    float2 softmax[kAtOnce];
    float highest = top;
#pragma unroll
    for (int b = 0; b < kAtOnce; ++b) {
      const float* part = part_of(p, head, min(first + b, blocks - 1));
      weighted[b] = __ldcg(reinterpret_cast<const float4*>(part + channel));
      softmax[b] = __ldcg(reinterpret_cast<const float2*>(part + p.head_size));
    }
#pragma unroll
    for (const float2& each : softmax) highest = fmaxf(highest, each.x);
    const float rescale = exp2f(top - highest);
    top = highest;
    total *= rescale;
#pragma unroll
    for (float& each : sum) each *= rescale;
#pragma unroll
    for (int b = 0; b < kAtOnce; ++b) {
      const float factor = first + b < blocks ? exp2f(softmax[b].x - top) : 0.0f;
      total += factor * softmax[b].y;
      sum[0] += factor * weighted[b].x;
      sum[1] += factor * weighted[b].y;
      sum[2] += factor * weighted[b].z;
      sum[3] += factor * weighted[b].w;
    }
  }
  total += sink_weight(p, head, top);
  const float gates[4] = {gate.x, gate.y, gate.z, gate.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int column = head * p.head_size + channel + i;
    const float y = emit(p.out, own_row(), column, sum[i] / total);
    if (p.gate.data) emit(p.gated, own_row(), column, y * sigmoid(gates[i]));
  }
}

// Every warp takes all the scores, and a quarter of the channels.
template <DType kType, int kSize>
__global__ void __launch_bounds__(kTileThreads) attend_step(const __grid_constant__ RopeAndAttend both) {
  constexpr int kBlocks = kSize / kBlockSide / kTileBlocks;
  const Attend& p = both.attend;
  prefetch_rope(both.rope);
  prefetch_share(p);
  await_inputs();
  const int group = group_size(p.map), first_block = warp_index() * kBlocks;
  const OwnShare share(p, p.batch.row[own_row()]);
  if (own_share() >= share.blocks) return;

  const Tile queries{dynamic_shared<uint16_t>(), kSize}, keys = queries.after(kBlockSide);
  make_queries<kType>(both, /*appends=*/own_share() == share.blocks - 1, queries, keys);
  AsyncCopies copies;
  OnlineSoftmax<kType, kSize, kBlocks> softmax{{share.span.end, share.span.end}};
  softmax.run(p, share.span, copies, queries, keys, first_block);

#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    if (Sums::row(i) >= group) continue;
    float* part = part_of(p, own_head(p, Sums::row(i)), own_share());
#pragma unroll
    for (int c = 0; c < kBlocks; ++c) {
      *reinterpret_cast<float2*>(part + (first_block + c) * kBlockSide + Sums::column(i)) =
          make_float2(softmax.weighted[c].x[i], softmax.weighted[c].x[i + 1]);
    }
    if (first_block + Sums::column(i) == 0) {
      *reinterpret_cast<float2*>(part + kSize) =
          make_float2(softmax.top[Sums::half(i)], softmax.total[Sums::half(i)]);
    }
  }
  if (!finish_last(p, share.blocks, dynamic_shared<int>())) return;
  for (int i = thread_index() * 4; i < group * kSize; i += kTileThreads * 4) {
    merge_parts(p, own_head(p, i / kSize), i % kSize, share.blocks);
  }
}

}  // namespace

bool attend_one_step(const RopeAndAttend& both, const Device& device) {
  const Attend& params = both.attend;
  const int shared_bytes = Tile::bytes(params.head_size, kBlockSide + 2 * kTileRows);
  if (!params.split.parts || !has_tuned_cache(params) || !are_wide(DType::f32, {params.q, params.gate}) ||
      params.map.heads > kBlockSide * params.map.sources || shared_bytes > device.shared_limit() ||
      !is_packable(both.rope)) {
    return false;
  }
  const auto kernel = with_tuned_size(params.head_size, [&](auto size) {
    return params.out.precision == DType::bf16 ? attend_step<DType::bf16, size>
                                               : attend_step<DType::f16, size>;
  });
  launch_overlapped(kernel, dim3(params.map.sources, params.split.blocks, params.batch.rows),
                    dim3(kTileThreads), shared_bytes, device, both);
  return true;
}

}  // namespace firstdiff::gpu
