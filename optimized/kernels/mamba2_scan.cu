#include "optimized/kernels/mamba2_scan.h"

#include "optimized/kernels/pack.cuh"
#include "optimized/kernels/scan.cuh"
#include "optimized/tuned/tuned.h"

namespace firstdiff::gpu {
namespace {

__global__ void __launch_bounds__(kMostScanThreads, 1) mamba2_scan(const Mamba2Scan p) {
  const Scan& scan = p.scan;
  const int head = StateTile::head(), t = thread_index();
  const bool has_key = t < scan.key_size, has_value = StateTile::column() < scan.value_size;
  const int key_at = source_head(scan.map, head) * scan.key_size + t;
  const int value_at = head * scan.value_size + StateTile::column();
  const float rate = expf(__ldg(&p.a_log[head])), dt_bias = __ldg(&p.dt_bias[head]),
              skip = __ldg(&p.skip[head]);
  await_inputs();

  struct Token {
    Fetched<1> b, c, u, dt;
  };
  const auto fetch_token = [&](int row) {
    return Token{fetch_if(has_key, p.b, row, key_at), fetch_if(has_key, p.c, row, key_at),
                 fetch_if(has_value, p.u, row, value_at), fetch<1>(p.dt, row, head)};
  };
  float* b = dynamic_shared<float>();
  float* c = b + thread_count();
  float* parts = c + thread_count();

  const BatchPiece piece = scan.batch.piece[blockIdx.x];
  const int last = piece.first_row + piece.length - 1;
  Token next = fetch_token(piece.first_row);
  StateTile state;
  state.read(scan, piece.slot);
  for (int row = piece.first_row; row <= last; ++row) {
    const float delta = clamped(softplus(next.dt.value() + dt_bias), p.least_step, p.greatest_step);
    const float u = next.u.value();
    b[t] = next.b.value();
    c[t] = next.c.value();
    next = fetch_token(min(row + 1, last));  // it arrives while this one is worked on
    __syncthreads();

    const float decay = expf(-rate * delta), step = delta * u;
#pragma unroll
    for (int i = 0; i < StateTile::kKeys; ++i) {
      state.s[i] = decay * state.s[i] + b[StateTile::first_key() + i] * step;
    }
    const float y = state.project(c, parts) + skip * u;
    if (has_value && warp_index() == 0) emit(scan.out, row, value_at, y);
  }
  state.write(scan, piece.slot);
}

}  // namespace

void enqueue(const Mamba2Scan& params, const Device& device) {
  if (device.switches().tuned && (scan_one_step(params, device) || scan_in_chunks(params, device))) return;
  launch_scan(mamba2_scan, device, params);
}

}  // namespace firstdiff::gpu
