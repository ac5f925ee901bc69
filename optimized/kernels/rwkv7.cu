#include "optimized/kernels/rwkv7.cuh"

#include "optimized/kernels/pack.cuh"
#include "optimized/kernels/scan.cuh"
#include "optimized/tuned/tuned.h"

namespace firstdiff::gpu {
namespace {

constexpr int kRwkv7Vectors = 7;

__global__ void __launch_bounds__(kMostScanThreads) rwkv7_scan(const Rwkv7Scan p) {
  const Scan& scan = p.scan;
  const int t = thread_index(), first = StateTile::head() * scan.key_size;
  const bool has_key = t < scan.key_size, has_value = StateTile::column() < scan.value_size;
  const int key_at = first + t, value_at = first + StateTile::column();
  const float k_k = has_key ? __ldg(&p.k_k[key_at]) : 0.0f, k_a = has_key ? __ldg(&p.keys.k_a[key_at]) : 0.0f;
  await_inputs();

  struct Token {
    Fetched<1> r, k, a_proj, log_decay, v, first_v, first_share;
  };
  const auto fetch_token = [&](int row) {
    const auto key = [&](const Rows& rows) { return fetch_if(has_key, rows, row, key_at); };
    const auto value = [&](const Rows& rows) { return fetch_if(has_value, rows, row, value_at); };
    return Token{key(p.keys.r), key(p.keys.k),    key(p.keys.a_proj),  key(p.log_decay),
                 value(p.v),    value(p.first_v), value(p.first_share)};
  };
  const auto vector = [](int index) { return dynamic_shared<float>() + index * thread_count(); };
  float *r = vector(0), *k = vector(1), *w = vector(2), *kappa = vector(3), *kappa_a = vector(4);
  float *recalled_parts = vector(5), *out_parts = vector(6);

  const BatchPiece piece = scan.batch.piece[blockIdx.x];
  const int last = piece.first_row + piece.length - 1;
  const bool writes = has_value && warp_index() == 0;
  Token next = fetch_token(piece.first_row);
  StateTile state;
  state.read(scan, piece.slot);
  for (int row = piece.first_row; row <= last; ++row) {
    const float a = sigmoid(next.a_proj.value()), key = next.k.value();
    r[t] = next.r.value();
    k[t] = modified_key(key, a, k_a);
    w[t] = expf(next.log_decay.value());
    kappa[t] = key * k_k;
    kappa_a[t] = key * k_k * a;
    float v = next.v.value();
    if (p.first_v.data) {
      v = mixed_value(v, next.first_v.value(), next.first_share.value());
      v = writes ? emit(p.mixed_v, row, value_at, v) : rounded(p.mixed_v.precision, v);
    }
    next = fetch_token(min(row + 1, last));  // it arrives while this one is worked on
    __syncthreads();

    const float factor = unit_factor(warp_sum_of_squares(kappa, scan.key_size), p.l2_floor);
    const float removed = state.project(kappa, recalled_parts) * factor * factor;
#pragma unroll
    for (int i = 0; i < StateTile::kKeys; ++i) {
      const int at = StateTile::first_key() + i;
      state.s[i] = w[at] * state.s[i] + (k[at] * v - kappa_a[at] * removed);
    }
    const float y = state.project(r, out_parts);
    if (writes) emit(scan.out, row, value_at, y);
  }
  state.write(scan, piece.slot);
}

// One warp for each row and head.
__global__ void rwkv7_gate(const Rwkv7Gate p) {
  await_inputs();
  const int row = static_cast<int>(blockIdx.x), d = p.norm.size;
  const int first = static_cast<int>(blockIdx.y) * d + lane_index(), end = first - lane_index() + d;
  float sum = 0, bonus = 0;
  for (int i = first; i < end; i += kLanes) {
    const Fetched<1> y = fetch<1>(p.y, row, i), r = fetch<1>(p.keys.r, row, i),
                     k = fetch<1>(p.keys.k, row, i);
    const float k_a = p.keys.k_a[i], r_k = p.r_k[i], a = sigmoid(load(p.keys.a_proj, row, i));
    sum += y.value();
    bonus += r.value() * modified_key(k.value(), a, k_a) * r_k;
  }
  const float mean = warp_sum(sum) / static_cast<float>(d);
  bonus = warp_sum(bonus);

  float squares = 0;
  for (int i = first; i < end; i += kLanes) {
    const float x = load(p.y, row, i) - mean;
    squares += x * x;
  }
  const float factor = 1.0f / sqrtf(warp_sum(squares) / static_cast<float>(d) + p.norm.eps);
  for (int i = first; i < end; i += kLanes) {
    const Fetched<1> v = fetch<1>(p.v, row, i), gate = fetch<1>(p.gate, row, i);
    const float weight = p.norm.offset + p.norm.weight[i], bias = load_pack<1>(p.norm.bias, i)[0];
    const float normed = (load(p.y, row, i) - mean) * factor * weight + bias;
    emit(p.out, row, i, (normed + bonus * v.value()) * gate.value());
  }
}

}  // namespace

void enqueue(const Rwkv7Scan& params, const Device& device) {
  if (device.switches().tuned && (scan_one_step(params, device) || scan_in_chunks(params, device))) return;
  launch_scan(rwkv7_scan, device, params, kRwkv7Vectors);
}

void enqueue(const Rwkv7Gate& params, const Device& device) {
  launch_overlapped(rwkv7_gate, dim3(params.rows, params.heads), dim3(kLanes), 0, device, params);
}

}  // namespace firstdiff::gpu
