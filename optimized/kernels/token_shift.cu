#include "optimized/kernels/token_shift.h"

#include "optimized/kernels/dot.cuh"
#include "optimized/kernels/projection.cuh"
#include "optimized/kernels/window.cuh"

namespace firstdiff::gpu {
namespace {

template <int N>
__device__ __forceinline__ Pack<N> blended(const History& history, const BatchRow& token, int row, int column,
                                           const float* base, const Fetched<N>& extras) {
  const Fetched<N> now = fetch<N>(history.x, row, column),
                   earlier = look_back<N>(history, token, row, 1, column);
  const Pack<N> share = load_pack<N>(base + column), extra = extras.values();
  const Pack<N> x = now.values(), before = earlier.values();
  return pack_of<N>([&](int i) { return x[i] + (before[i] - x[i]) * (share[i] + extra[i]); });
}

template <int N>
__global__ void blend(const Blend p) {
  for_each_pack<N>(p.width, [&](int row, int column) {
    emit(p.out, row, column,
         blended<N>(p.history, p.batch.row[row], row, column, p.base, fetch<N>(p.extra, row, column)));
  });
}

// The rows of these projections are too short for a warp, so a lane has one channel, and a warp one blend.
// Without __grid_constant__, each thread would copy the parameters to its stack in order to index them.
__global__ void blend_step(const __grid_constant__ BlendStep p) {
  const BlendStep::Part& part = p.parts[warp_index()];
  const Matrix& weight = part.extra.weight;
  const int first = static_cast<int>(blockIdx.x) * kLanes, column = first + lane_index();
  if (column == first && first + kLanes <= p.width) {
    prefetch(weight.data + first * weight.row_bytes, static_cast<int>(kLanes * weight.row_bytes));
  }
  await_inputs();
  const auto row = static_cast<int>(blockIdx.y);
  const BatchRow token = p.batch.row[row];
  if (column < p.width) {
    const auto* input = reinterpret_cast<const float*>(part.extra.input.data) + row * part.extra.input.stride;
    const float extra = finish(part.extra, row, column, partial_dot(weight, column, input, 0, 1));
    emit(part.out, row, column,
         blended<1>(p.history, token, row, column, part.base, {__float_as_uint(extra)}));
  }
  __syncthreads();
  if (column < p.width && warp_index() == 0) store_window<1>(p.history, token, row, column, p.next);
}

}  // namespace

void enqueue(const Blend& params, const Device& device) {
  launch_packs(takes_packs(device, params.width, params.history, params.extra, params.out), blend<kPack>,
               blend<1>, params.batch.rows, params.width, device, params);
}

void enqueue(const BlendStep& params, const Device& device) {
  launch_overlapped(blend_step, dim3(ceil_div(params.width, kLanes), params.batch.rows),
                    dim3(BlendStep::kBlends * kLanes), 0, device, params);
}

}  // namespace firstdiff::gpu
