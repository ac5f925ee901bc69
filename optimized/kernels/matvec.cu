#include "optimized/kernels/matvec.h"

#include <stdexcept>

#include "optimized/kernels/dot.cuh"
#include "optimized/kernels/projection.cuh"
#include "optimized/kernels/rms_norm.cuh"

namespace firstdiff::gpu {
namespace {

constexpr int kBlocksPerMultiprocessor = 4;

__device__ __forceinline__ int grid_warp() {
  return static_cast<int>(blockIdx.x) * warp_count() + warp_index();
}
__device__ __forceinline__ int grid_warps() { return static_cast<int>(gridDim.x) * warp_count(); }

// The rows of all projections are dealt to the warps as one list, so small projections add no idle time.
__device__ __forceinline__ void project(const MatVec& p, const float* normalised) {
  int row = grid_warp();
  for (int i = 0; i < p.count; ++i) {
    const Projection& projection = p.projections[i];
    const float* x =
        projection.input.data ? reinterpret_cast<const float*>(projection.input.data) : normalised;
    for (; row < projection.weight.rows; row += grid_warps()) {
      const float value = warp_dot(projection.weight, row, x);
      if (lane_index() == 0) finish(projection, 0, row, value);
    }
    row -= projection.weight.rows;
  }
}

__global__ void matvec(const MatVec p) {
  float* x = dynamic_shared<float>();
  if (p.prologue.norm.weight) normalise_row(p.prologue, 0, x, blockIdx.x == 0);
  project(p, x);
}

__global__ void gated_matvec(const GatedMatVec p) {
  float* x = dynamic_shared<float>();
  normalise_row(p.prologue, 0, x, blockIdx.x == 0);
  for (int row = grid_warp(); row < p.gate.weight.rows; row += grid_warps()) {
    const float gate = warp_dot(p.gate.weight, row, x);
    const float up = warp_dot(p.up.weight, row, x);
    if (lane_index() == 0) emit(p.out, 0, row, silu(finish(p.gate, 0, row, gate)) * finish(p.up, 0, row, up));
  }
}

__global__ void shifted_matvec(const ShiftedMatVec p) {
  float* x = dynamic_shared<float>();
  const RmsNorm& prologue = p.matvec.prologue;
  normalise_row(prologue, 0, x, blockIdx.x == 0);
  const Rows previous = in_slot(p.window, p.batch.row->slot);
  for (int i = thread_index(); i < prologue.width; i += thread_count()) {
    x[i] = rounded(prologue.out.precision, x[i] + (load(previous, 0, i) - x[i]) * p.mix[i]);
  }
  __syncthreads();
  project(p.matvec, x);
}

int total_rows(const MatVec& params) {
  int rows = 0;
  for (int i = 0; i < params.count; ++i) {
    const Projection& projection = params.projections[i];
    if (projection.input.type != DType::f32) throw std::logic_error("a matrix-vector product reads only f32");
    rows += projection.weight.rows;
  }
  return rows;
}

// Every block repeats the norm, so there are only as many as can be resident, and warps take further rows.
template <class Params>
void launch_rows(void (*kernel)(Params), int rows, const RmsNorm& prologue, const Device& device,
                 const Params& params) {
  const int blocks =
      std::min(ceil_div(rows, kBlockThreads / kLanes), device.multiprocessors() * kBlocksPerMultiprocessor);
  launch(kernel, dim3(blocks), dim3(kBlockThreads), norm_shared_bytes(prologue), stream_of(device), params);
}

}  // namespace

void enqueue(const MatVec& params, const Device& device) {
  launch_rows(matvec, total_rows(params), params.prologue, device, params);
}

void enqueue(const GatedMatVec& params, const Device& device) {
  launch_rows(gated_matvec, params.gate.weight.rows, params.prologue, device, params);
}

void enqueue(const ShiftedMatVec& params, const Device& device) {
  launch_rows(shifted_matvec, total_rows(params.matvec), params.matvec.prologue, device, params);
}

}  // namespace firstdiff::gpu
