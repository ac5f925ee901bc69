// One token of a recurrence, in f32. The grid is [32 values, head, row], and a thread has 4 keys by 4 values
// of S. All of a thread's loads are in flight together, and S is read once and written once.
#include "optimized/gpu/overlap.cuh"
#include "optimized/kernels/rwkv7.cuh"
#include "optimized/tuned/tile.cuh"

namespace firstdiff::gpu {
namespace {

constexpr int kStepValues = 32;
constexpr int kAcross = kStepValues / 4;  // the threads that share their keys
constexpr int kMostStepThreads = 256 / 4 * kAcross;

__device__ __forceinline__ int step_row() { return static_cast<int>(blockIdx.z); }

__device__ __forceinline__ float float_at(const Rows& rows, int column) {
  return load(rows.data, DType::f32, step_row() * rows.stride + column);
}

struct Quad {
  float x[4];

  static __device__ __forceinline__ Quad of(const float4& v) { return {{v.x, v.y, v.z, v.w}}; }
  static __device__ __forceinline__ Quad at(const Rows& rows, int column) {
    return of(floats_at(rows, step_row(), column));
  }
  // A weight, which may be read before the wait.
  static __device__ __forceinline__ Quad at(const float* vector, int column) {
    return of(__ldg(reinterpret_cast<const float4*>(vector + column)));
  }
  __device__ __forceinline__ float4 vector() const { return make_float4(x[0], x[1], x[2], x[3]); }
  __device__ __forceinline__ float squares() const {
    return (x[0] * x[0] + x[1] * x[1]) + (x[2] * x[2] + x[3] * x[3]);
  }
};

// The sum over all threads with the same values. Each call of a kernel has a `turn` of its own.
__device__ __forceinline__ Quad sum_over_keys(Quad mine, int turn) {
  float4* parts = dynamic_shared<float4>() + turn * warp_count() * kAcross + lane_index() % kAcross;
#pragma unroll
  for (float& x : mine.x) {
    x += __shfl_xor_sync(~0U, x, kAcross);
    x += __shfl_xor_sync(~0U, x, 2 * kAcross);
  }
  if (lane_index() < kAcross) parts[warp_index() * kAcross] = mine.vector();
  __syncthreads();
  Quad sum = {};
#pragma unroll 4
  for (int warp = 0; warp < warp_count(); ++warp) {
    const Quad part = Quad::of(parts[warp * kAcross]);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum.x[i] += part.x[i];
  }
  return sum;
}

struct StatePatch {
  static constexpr int kMostTurns = 3;

  Quad s[4];  // by key
  int slot;

  static __device__ __forceinline__ int head() { return static_cast<int>(blockIdx.y); }
  static __device__ __forceinline__ int key() { return thread_index() / kAcross * 4; }
  static __device__ __forceinline__ int value() {
    return static_cast<int>(blockIdx.x) * kStepValues + thread_index() % kAcross * 4;
  }
  static __device__ __forceinline__ float* head_in(const RecurrentState& state, int slot) {
    return state.data + slot * state.slot_stride + head() * state.head_stride;
  }
  __device__ __forceinline__ float4& stored(const RecurrentState& state, int i) const {
    return *reinterpret_cast<float4*>(head_in(state, slot) + (key() + i) * state.key_stride + value());
  }

  // The state starts for L2 while the kernels before this one still run. A stale slot would do no harm there.
  __device__ __forceinline__ explicit StatePatch(const Scan& p) {
    if (const int share = p.key_size * kStepValues; thread_index() == 0) {
      prefetch(head_in(p.before, __ldcg(&p.batch.piece[step_row()].slot)) + blockIdx.x * share,
               share * sizeof(float));
    }
    await_inputs();
    slot = p.batch.piece[step_row()].slot;
#pragma unroll
    for (int i = 0; i < 4; ++i) s[i] = Quad::of(stored(p.before, i));
  }

  // Sᵀx
  __device__ __forceinline__ Quad project(const Quad& x, int turn) const {
    Quad sum;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      sum.x[c] = (s[0].x[c] * x.x[0] + s[1].x[c] * x.x[1]) + (s[2].x[c] * x.x[2] + s[3].x[c] * x.x[3]);
    }
    return sum_over_keys(sum, turn);
  }

  // S ← diag(w) S + k vᵀ
  __device__ __forceinline__ void update(const Scan& p, const Quad& w, const Quad& k, const Quad& v) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int c = 0; c < 4; ++c) s[i].x[c] = w.x[i] * s[i].x[c] + k.x[i] * v.x[c];
      stored(p.after, i) = s[i].vector();
    }
  }
};

__global__ void __launch_bounds__(kMostStepThreads, 2) delta_step(const DeltaScan p) {
  const Scan& scan = p.scan;
  const int head = StatePatch::head(),
            key_at = source_head(scan.map, head) * scan.key_size + StatePatch::key();
  const int value_at = head * scan.value_size + StatePatch::value();
  const float rate = expf(__ldg(&p.a_log[head])), dt_bias = __ldg(&p.dt_bias[head]);
  StatePatch state(scan);
  const Quad q = Quad::at(p.q, key_at), k = Quad::at(p.k, key_at);
  const Quad v = Quad::at(p.v, value_at);
  const float a = float_at(p.a, head), b = float_at(p.b, head);

  const Quad squares = sum_over_keys({{q.squares(), k.squares()}}, 0);
  const float q_factor = scan.scale / sqrtf(squares.x[0] + p.l2_eps);
  const float k_factor = 1.0f / sqrtf(squares.x[1] + p.l2_eps);
  const float beta = p.beta_scale * sigmoid(b);
  // A decay of the whole head multiplies Sᵀk and the state as they are used. Those of single keys cannot.
  float decay = 1;
  if (p.decays_by_channel) {
    const int first = head * scan.key_size + StatePatch::key();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float w = expf(-rate * softplus(float_at(p.a, first + i) + p.dt_bias[first + i]));
#pragma unroll
      for (float& s : state.s[i].x) s *= w;
    }
  } else {
    decay = expf(-rate * softplus(a + dt_bias));
  }

  Quad correction = state.project(k, 1);
#pragma unroll
  for (int c = 0; c < 4; ++c)
    correction.x[c] = beta * (v.x[c] - decay * k_factor * correction.x[c]) * k_factor;
  state.update(scan, {{decay, decay, decay, decay}}, k, correction);

  const Quad y = state.project(q, 2);
  if (StatePatch::key() != 0) return;
#pragma unroll
  for (int c = 0; c < 4; ++c) emit(scan.out, step_row(), value_at + c, q_factor * y.x[c]);
}

__global__ void __launch_bounds__(kMostStepThreads, 2) rwkv6_step(const Rwkv6Scan p) {
  const Scan& scan = p.scan;
  const int head = StatePatch::head(), source = source_head(scan.map, head);
  const int key_at = head * scan.key_size + StatePatch::key();
  const int value_at = head * scan.value_size + StatePatch::value();
  StatePatch state(scan);
  const Quad r = Quad::at(p.r, key_at), gate = Quad::at(p.gate, value_at);
  const Quad v = Quad::at(p.v, source * scan.value_size + StatePatch::value());
  Quad k = Quad::at(p.k, source * scan.key_size + StatePatch::key());
  Quad w = Quad::at(p.log_decay, key_at);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    k.x[i] *= -expm1f(w.x[i]);
    w.x[i] = expf(w.x[i]);
  }
  state.update(scan, w, k, v);

  const Quad y = state.project(r, 0);
  if (StatePatch::key() != 0) return;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    emit(p.gated, step_row(), value_at + c,
         emit(scan.out, step_row(), value_at + c, scan.scale * y.x[c]) * sigmoid(gate.x[c]));
  }
}

__global__ void __launch_bounds__(kMostStepThreads, 2) mamba2_step(const Mamba2Scan p) {
  const Scan& scan = p.scan;
  const int head = StatePatch::head(),
            key_at = source_head(scan.map, head) * scan.key_size + StatePatch::key();
  const int value_at = head * scan.value_size + StatePatch::value();
  const float rate = expf(__ldg(&p.a_log[head])), dt_bias = __ldg(&p.dt_bias[head]),
              skip = __ldg(&p.skip[head]);
  StatePatch state(scan);
  const Quad b = Quad::at(p.b, key_at), c = Quad::at(p.c, key_at), u = Quad::at(p.u, value_at);
  const float delta = clamped(softplus(float_at(p.dt, head) + dt_bias), p.least_step, p.greatest_step);
  const float decay = expf(-rate * delta);
  state.update(scan, {{decay, decay, decay, decay}}, b,
               {{delta * u.x[0], delta * u.x[1], delta * u.x[2], delta * u.x[3]}});

  const Quad y = state.project(c, 0);
  if (StatePatch::key() != 0) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) emit(scan.out, step_row(), value_at + i, y.x[i] + skip * u.x[i]);
}

__global__ void __launch_bounds__(kMostStepThreads, 1) rwkv7_step(const Rwkv7Scan p) {
  const Scan& scan = p.scan;
  const int first = StatePatch::head() * scan.key_size;
  const int key_at = first + StatePatch::key(), value_at = first + StatePatch::value();
  const Quad k_k = Quad::at(p.k_k, key_at), k_a = Quad::at(p.keys.k_a, key_at);
  StatePatch state(scan);
  const Quad r = Quad::at(p.keys.r, key_at), a_proj = Quad::at(p.keys.a_proj, key_at);
  const Quad k = Quad::at(p.keys.k, key_at), w = Quad::at(p.log_decay, key_at);
  Quad v = Quad::at(p.v, value_at);
  const bool writes = StatePatch::key() == 0;
  if (p.first_v.data) {
    const Quad first_v = Quad::at(p.first_v, value_at), share = Quad::at(p.first_share, value_at);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      v.x[c] = rounded(p.mixed_v.precision, mixed_value(v.x[c], first_v.x[c], share.x[c]));
      if (writes) emit(p.mixed_v, step_row(), value_at + c, v.x[c]);
    }
  }
  Quad kappa;
#pragma unroll
  for (int i = 0; i < 4; ++i) kappa.x[i] = k.x[i] * k_k.x[i];
  const float factor = unit_factor(sum_over_keys({{kappa.squares()}}, 0).x[0], p.l2_floor);
  const Quad recalled = state.project(kappa, 1);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float a = sigmoid(a_proj.x[i]), key = modified_key(k.x[i], a, k_a.x[i]), decay = expf(w.x[i]);
    const float removal = kappa.x[i] * factor * a;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      state.s[i].x[c] = decay * state.s[i].x[c] + (key * v.x[c] - removal * (recalled.x[c] * factor));
    }
    state.stored(scan.after, i) = state.s[i].vector();
  }

  const Quad y = state.project(r, 2);
  if (!writes) return;
#pragma unroll
  for (int c = 0; c < 4; ++c) emit(scan.out, step_row(), value_at + c, y.x[c]);
}

template <class Params>
bool launch_step(void (*kernel)(Params), const Params& params, const Device& device) {
  const Scan& scan = params.scan;
  const auto is_dense = [&](const RecurrentState& state) {
    return state.data && state.value_stride == 1 && state.key_stride == scan.value_size &&
           state.slot_stride % 4 == 0 &&
           are_wide(DType::f32, {{reinterpret_cast<std::byte*>(state.data), state.head_stride}});
  };
  if (scan.batch.rows != scan.batch.pieces || !is_tuned_size(scan.key_size) ||
      scan.value_size % kStepValues != 0 || !is_dense(scan.before) || !is_dense(scan.after)) {
    return false;
  }
  const int threads = scan.key_size / 4 * kAcross;
  launch_overlapped(kernel, dim3(scan.value_size / kStepValues, scan.map.heads, scan.batch.rows),
                    dim3(threads), StatePatch::kMostTurns * threads / kLanes * kAcross * sizeof(float4),
                    device, params);
  return true;
}

}  // namespace

bool scan_one_step(const DeltaScan& params, const Device& device) {
  return are_wide(DType::f32, {params.q, params.k, params.v}) && params.a.type == DType::f32 &&
         params.b.type == DType::f32 && launch_step(delta_step, params, device);
}

bool scan_one_step(const Rwkv6Scan& params, const Device& device) {
  return are_wide(DType::f32, {params.r, params.k, params.v, params.log_decay, params.gate}) &&
         launch_step(rwkv6_step, params, device);
}

bool scan_one_step(const Mamba2Scan& params, const Device& device) {
  return are_wide(DType::f32, {params.u, params.b, params.c}) && params.dt.type == DType::f32 &&
         launch_step(mamba2_step, params, device);
}

bool scan_one_step(const Rwkv7Scan& params, const Device& device) {
  const Rwkv7Keys& keys = params.keys;
  return are_wide(DType::f32, {keys.r, keys.k, keys.a_proj, params.v, params.log_decay, params.first_v,
                               params.first_share}) &&
         launch_step(rwkv7_step, params, device);
}

}  // namespace firstdiff::gpu
