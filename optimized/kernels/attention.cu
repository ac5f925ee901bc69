#include "optimized/kernels/attention.cuh"

#include "optimized/kernels/cache.cuh"
#include "optimized/kernels/dot.cuh"
#include "optimized/tuned/tuned.h"

namespace firstdiff::gpu {
namespace {

constexpr int kLeastPositions = 128;  // in a block's share

// The online softmax: Σ p v and Σ p so far, with p = exp(score - top).
struct Softmax {
  float* weighted;  // [head_size], shared; a channel belongs to thread channel mod blockDim
  float top = -INFINITY;
  float total = 0;
};

// The two ways to read one slot of a cache. `dot` takes `size` channels of a row, from `column`.
template <DType kType>
struct FloatCache {
  const Rows rows;

  __device__ __forceinline__ FloatCache(const SlotRows& cache, int slot) : rows(in_slot(cache, slot)) {}
  __device__ __forceinline__ float at(int row, int column) const {
    return load(rows.data, kType, row * rows.stride + column);
  }
  __device__ __forceinline__ float dot(int row, int column, const float* q, int size) const {
    const std::byte* first = rows.data + (row * rows.stride + column) * (kType == DType::f32 ? 4 : 2);
    return partial_dot<FloatFormat<kType>>(first, q, size, 0, 1);
  }
};

struct CodedCache {
  const SlotRows cache;
  const int slot;

  __device__ __forceinline__ float at(int row, int column) const {
    return load_coded(cache, slot, row, column);
  }
  __device__ __forceinline__ float dot(int row, int column, const float* q, int size) const {
    float sum = 0;
    for (int i = 0; i < size; ++i) sum += at(row, column + i) * q[i];
    return sum;
  }
};

// Adds positions [begin, end), a tile of one position per thread at a time. `tile` is 2 · blockDim floats.
template <class Cache>
__device__ __forceinline__ void accumulate(const Attend& p, int slot, int head, int begin, int end,
                                           const float* q, float* tile, Softmax& softmax) {
  const int d = p.head_size, column = source_head(p.map, head) * d;
  const Cache keys{p.k_cache, slot}, values{p.v_cache, slot}, shared{p.shared_key.cache, slot};
  float* scores = tile;
  float* weights = tile + thread_count();

  for (int first = begin; first < end; first += thread_count()) {
    const int count = min(thread_count(), end - first), mine = thread_index();
    const int first_row = row_of(p.k_cache, first);
    if (mine < count) {
      const int row = row_after(p.k_cache, first_row, mine);
      float product = keys.dot(row, column, q, d);
      if (p.shared_key.cache.rows.data) product += shared.dot(row, 0, q + d, p.shared_key.size);
      scores[mine] = softcapped(p.scale * product, p.softcap);
    }
    __syncthreads();
    float top = softmax.top;
    for (int s = lane_index(); s < count; s += kLanes) top = fmaxf(top, scores[s]);
    top = warp_max(top);
    if (mine < count) weights[mine] = expf(scores[mine] - top);
    __syncthreads();

    float total = 0;
    for (int s = lane_index(); s < count; s += kLanes) total += weights[s];
    const float rescale = expf(softmax.top - top);
    softmax.total = softmax.total * rescale + warp_sum(total);
    softmax.top = top;
    for (int i = mine; i < d; i += thread_count()) {
      float sum = 0;
#pragma unroll 8
      for (int s = 0; s < count; ++s)
        sum += weights[s] * values.at(row_after(p.k_cache, first_row, s), column + i);
      softmax.weighted[i] = softmax.weighted[i] * rescale + sum;
    }
    // The next tile's first barrier comes before `weights` is written again.
  }
}

// Hands in this block's part. The block that is last of `blocks` gets true, and the whole in `softmax`.
// `head` counts through the heads of all rows.
__device__ __forceinline__ bool merge(const Attend& p, int head, int blocks, float* flag, Softmax& softmax) {
  const int d = p.head_size, stride = d + AttentionSplit::kPadding;
  volatile float* parts = p.split.parts + static_cast<int64_t>(head) * p.split.blocks * stride;
  volatile float* mine = parts + blockIdx.z * stride;
  for (int i = thread_index(); i < d; i += thread_count()) mine[i] = softmax.weighted[i];
  if (thread_index() == 0) {
    mine[d] = softmax.top;
    mine[d + 1] = softmax.total;
  }
  __threadfence();
  __syncthreads();
  if (thread_index() == 0) {
    const bool last = atomicAdd(p.split.finished + head, 1U) + 1 == static_cast<unsigned>(blocks);
    if (last) p.split.finished[head] = 0;
    *flag = last ? 1.0f : 0.0f;
    __threadfence();
  }
  __syncthreads();
  if (*flag == 0) return false;

  for (int b = 0; b < blocks; ++b) softmax.top = fmaxf(softmax.top, parts[b * stride + d]);
  softmax.total = 0;
  for (int b = 0; b < blocks; ++b) {
    const volatile float* part = parts + b * stride;
    const float rescale = expf(part[d] - softmax.top);
    softmax.total += part[d + 1] * rescale;
    for (int i = thread_index(); i < d; i += thread_count()) {
      softmax.weighted[i] = (b == 0 ? 0.0f : softmax.weighted[i]) + part[i] * rescale;
    }
  }
  return true;
}

// The grid is [row, head, share of the positions]. Shared memory is q, with any channels for a shared
// key, then Σ p v and a tile.
template <class Cache>
__global__ void attend(const Attend p) {
  const int row = static_cast<int>(blockIdx.x), head = static_cast<int>(blockIdx.y), d = p.head_size;
  const BatchRow token = p.batch.row[row];
  const int end = visible_end(p, token), first = visible_begin(p, end), visible = end - first;
  const int share = max(ceil_div(visible, p.split.blocks), int{kLeastPositions});
  const int begin = static_cast<int>(blockIdx.z) * share + first;
  if (begin >= end) return;

  float* q = dynamic_shared<float>();
  Softmax softmax{q + d + p.shared_key.size};
  float* tile = softmax.weighted + d;
  for (int i = thread_index(); i < p.shared_key.size; i += thread_count()) {
    q[d + i] = load(p.shared_key.q, row, head * p.shared_key.head_stride + i);
  }
  for (int i = thread_index(); i < d; i += thread_count()) {
    q[i] = load(p.q, row, head * d + i);
    softmax.weighted[i] = 0;
  }
  __syncthreads();
  accumulate<Cache>(p, token.slot, head, begin, min(begin + share, end), q, tile, softmax);
  if (visible > share && !merge(p, row * p.map.heads + head, ceil_div(visible, share), tile, softmax)) return;
  if (p.sinks) softmax.total += expf(p.sinks[head] - softmax.top);

  for (int i = thread_index(); i < d; i += thread_count()) {
    const float y = emit(p.out, row, head * d + i, softmax.weighted[i] / softmax.total);
    if (p.gate.data) {
      emit(p.gated, row, head * d + i, y * sigmoid(load(p.gate, row, head * p.gate_head_stride + i)));
    }
  }
}

}  // namespace

void enqueue(const Attend& params, const Device& device) {
  if (device.switches().tuned &&
      (attend_one_step({.attend = params}, device) || attend_in_tiles(params, device)))
    return;
  const DType type = params.k_cache.rows.type;
  void (*kernel)(Attend) = attend<FloatCache<DType::f32>>;
  if (type == DType::f16) kernel = attend<FloatCache<DType::f16>>;
  if (type == DType::bf16) kernel = attend<FloatCache<DType::bf16>>;
  if (params.k_cache.coding.kind != CacheCoding::none) kernel = attend<CodedCache>;
  const int threads = threads_for(params.head_size, 1, kLeastPositions);
  launch(kernel, dim3(params.batch.rows, params.map.heads, params.split.blocks), dim3(threads),
         (2 * (params.head_size + threads) + params.shared_key.size) * sizeof(float), stream_of(device),
         params);
}

void enqueue(const RopeAndAttend& params, const Device& device) {
  if (device.switches().tuned && attend_one_step(params, device)) return;
  enqueue(params.rope, device);
  enqueue(params.attend, device);
}

}  // namespace firstdiff::gpu
