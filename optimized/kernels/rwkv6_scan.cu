#include "optimized/kernels/scan.cuh"
#include "optimized/tuned/tuned.h"

namespace firstdiff::gpu {
namespace {

__global__ void __launch_bounds__(kMostScanThreads) rwkv6_scan(const Rwkv6Scan p) {
  await_inputs();
  const Scan& scan = p.scan;
  const BatchPiece piece = scan.batch.piece[blockIdx.x];
  const int head = StateTile::head(), source = source_head(scan.map, head);
  const int t = thread_index(), column = StateTile::column();
  const bool has_key = t < scan.key_size, has_value = column < scan.value_size;

  float* r = dynamic_shared<float>();
  float* k = r + thread_count();
  float* w = k + thread_count();
  float* parts = w + thread_count();

  StateTile state;
  state.read(scan, piece.slot);
  for (int row = piece.first_row; row < piece.first_row + piece.length; ++row) {
    const float log_decay = has_key ? load(p.log_decay, row, head * scan.key_size + t) : 0.0f;
    r[t] = has_key ? load(p.r, row, head * scan.key_size + t) : 0.0f;
    // 1 - exp(x) would lose most of its digits where the decay is slow.
    k[t] = has_key ? load(p.k, row, source * scan.key_size + t) * -expm1f(log_decay) : 0.0f;
    w[t] = expf(log_decay);
    const float v = has_value ? load(p.v, row, source * scan.value_size + column) : 0.0f;
    __syncthreads();

#pragma unroll
    for (int i = 0; i < StateTile::kKeys; ++i) {
      const int key = StateTile::first_key() + i;
      state.s[i] = w[key] * state.s[i] + k[key] * v;
    }
    const float y = scan.scale * state.project(r, parts);
    if (has_value && warp_index() == 0) {
      const int at = head * scan.value_size + column;
      emit(p.gated, row, at, emit(scan.out, row, at, y) * sigmoid(load(p.gate, row, at)));
    }
  }
  state.write(scan, piece.slot);
}

}  // namespace

void enqueue(const Rwkv6Scan& params, const Device& device) {
  if (device.switches().tuned && (scan_one_step(params, device) || scan_in_chunks(params, device))) return;
  launch_scan(rwkv6_scan, device, params);
}

}  // namespace firstdiff::gpu
