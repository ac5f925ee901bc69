#include "optimized/kernels/token_shift.h"

#include "optimized/kernels/dot.cuh"
#include "optimized/kernels/projection.cuh"
#include "optimized/kernels/window.cuh"

namespace firstdiff::gpu {
namespace {

__device__ __forceinline__ float blended(const History& history, const BatchRow& token, int row, int column,
                                         float share) {
  const float x = load(history.x, row, column);
  return x + (look_back(history, token, row, 1, column) - x) * share;
}

__global__ void blend(const Blend p) {
  for_each_element(p.width, [&](int row, int column) {
    const float share = p.base[column] + (p.extra.data ? load(p.extra, row, column) : 0.0f);
    emit(p.out, row, column, blended(p.history, p.batch.row[row], row, column, share));
  });
}

// The rows of these projections are too short for a warp, so a thread owns a channel, and its window too.
// Without __grid_constant__, the loop would make each thread copy the parameters to its stack.
__global__ void blend_step(const __grid_constant__ BlendStep p) {
  const int column = static_cast<int>(blockIdx.x) * thread_count() + thread_index();
  if (column >= p.width) return;
  const BatchRow token = *p.batch.row;
#pragma unroll 1
  for (const BlendStep::Part& part : p.parts) {
    const auto* input = reinterpret_cast<const float*>(part.extra.input.data);
    const float extra = finish(part.extra, 0, column, partial_dot(part.extra.weight, column, input, 0, 1));
    emit(part.out, 0, column, blended(p.history, token, 0, column, part.base[column] + extra));
  }
  store_window(p.history, token, 0, column, p.next);
}

}  // namespace

void enqueue(const Blend& params, const Device& device) {
  launch_elements(blend, params.batch.rows, params.width, device, params);
}

void enqueue(const BlendStep& params, const Device& device) {
  launch(blend_step, dim3(ceil_div(params.width, kLanes)), dim3(kLanes), 0, stream_of(device), params);
}

}  // namespace firstdiff::gpu
