#include "optimized/kernels/scan.cuh"
#include "optimized/tuned/tuned.h"

namespace firstdiff::gpu {
namespace {

__global__ void __launch_bounds__(kMostScanThreads) delta_scan(const DeltaScan p) {
  await_inputs();
  const Scan& scan = p.scan;
  const BatchPiece piece = scan.batch.piece[blockIdx.x];
  const int head = StateTile::head(), t = thread_index();
  const bool has_key = t < scan.key_size, has_value = StateTile::column() < scan.value_size;
  const int key_at = source_head(scan.map, head) * scan.key_size + t;
  const int value_at = head * scan.value_size + StateTile::column();
  const float rate = expf(p.a_log[head]);

  float* q = dynamic_shared<float>();
  float* k = q + thread_count();
  float* recalled_parts = k + thread_count();
  float* out_parts = recalled_parts + thread_count();
  float* decays = out_parts + thread_count();
  const int decay_at = p.decays_by_channel ? head * scan.key_size + min(t, scan.key_size - 1) : head;

  StateTile state;
  state.read(scan, piece.slot);
  for (int row = piece.first_row; row < piece.first_row + piece.length; ++row) {
    q[t] = has_key ? load(p.q, row, key_at) : 0.0f;
    k[t] = has_key ? load(p.k, row, key_at) : 0.0f;
    const float v = has_value ? load(p.v, row, value_at) : 0.0f;
    const float beta = p.beta_scale * sigmoid(load(p.b, row, head));
    decays[t] = expf(-rate * softplus(load(p.a, row, decay_at) + p.dt_bias[decay_at]));
    __syncthreads();
    const float q_factor = scan.scale / sqrtf(warp_sum_of_squares(q, scan.key_size) + p.l2_eps);
    const float k_factor = 1.0f / sqrtf(warp_sum_of_squares(k, scan.key_size) + p.l2_eps);

#pragma unroll
    for (int i = 0; i < StateTile::kKeys; ++i) state.s[i] *= decays[StateTile::first_key() + i];
    const float correction = beta * (v - k_factor * state.project(k, recalled_parts)) * k_factor;
#pragma unroll
    for (int i = 0; i < StateTile::kKeys; ++i) state.s[i] += k[StateTile::first_key() + i] * correction;

    const float y = q_factor * state.project(q, out_parts);
    if (has_value && warp_index() == 0) emit(scan.out, row, value_at, y);
  }
  state.write(scan, piece.slot);
}

}  // namespace

void enqueue(const DeltaScan& params, const Device& device) {
  if (device.switches().tuned && (scan_one_step(params, device) || scan_in_chunks(params, device))) return;
  launch_scan(delta_scan, device, params, 5);
}

}  // namespace firstdiff::gpu
