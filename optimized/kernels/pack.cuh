// N neighbouring channels in one thread. With N = kPack every access is 16 bytes wide; N = 1 takes any size
// and alignment. A kernel is written once for both.
#pragma once

#include <cstring>

#include "optimized/gpu/overlap.cuh"
#include "optimized/kernels/math.cuh"
#include "optimized/kernels/views.cuh"

namespace firstdiff::gpu {

constexpr int kPack = 8;

template <int N>
struct Pack {
  float value[N];

  __device__ __forceinline__ float& operator[](int i) { return value[i]; }
  __device__ __forceinline__ float operator[](int i) const { return value[i]; }
};

// Runs body(i) for each i below N, unrolled.
template <int N, class Body>
__device__ __forceinline__ void unrolled(Body body) {
  if constexpr (N > 0) {
    unrolled<N - 1>(body);
    body(N - 1);
  }
}

// The pack of the values make(i).
template <int N, class Make>
__device__ __forceinline__ Pack<N> pack_of(Make make) {
  Pack<N> pack;
  unrolled<N>([&](int i) { pack[i] = make(i); });
  return pack;
}

// Two values of a 16-bit type, the first in the low half of the word.
__device__ __forceinline__ float2 widen_pair(DType type, uint32_t word) {
  if (type == DType::bf16) return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000U)};
  return {__half2float(__ushort_as_half(word & 0xffff)), __half2float(__ushort_as_half(word >> 16))};
}

__device__ __forceinline__ uint32_t narrow_pair(DType type, float first, float second) {
  const auto bits = [](auto pair) {
    uint32_t word = 0;
    memcpy(&word, &pair, sizeof(word));
    return word;
  };
  return type == DType::bf16 ? bits(__floats2bfloat162_rn(first, second))
                             : bits(__floats2half2_rn(first, second));
}

__device__ __forceinline__ Pack<kPack> widen_pack(DType type, const uint4& words) {
  const auto all = [&](DType known) {
    const float2 a = widen_pair(known, words.x), b = widen_pair(known, words.y);
    const float2 c = widen_pair(known, words.z), d = widen_pair(known, words.w);
    return Pack<kPack>{{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  };
  return type == DType::bf16 ? all(DType::bf16) : all(DType::f16);
}

__device__ __forceinline__ uint4 narrow_pack(DType type, const Pack<kPack>& x) {
  const auto all = [&](DType known) {
    return uint4{narrow_pair(known, x[0], x[1]), narrow_pair(known, x[2], x[3]),
                 narrow_pair(known, x[4], x[5]), narrow_pair(known, x[6], x[7])};
  };
  return type == DType::bf16 ? all(DType::bf16) : all(DType::f16);
}

// A load that has been issued. Nothing waits for it before values(), so several can be in flight at once.
template <int N>
struct Fetched {
  uint32_t bits = 0;
  DType type = DType::f32;

  __device__ __forceinline__ float value() const {
    return type == DType::f32 ? __uint_as_float(bits) : widen_pair(type, bits).x;
  }
  __device__ __forceinline__ Pack<1> values() const { return {{value()}}; }
};

template <>
struct Fetched<kPack> {
  uint4 first{}, second{};
  DType type = DType::f32;

  __device__ __forceinline__ Pack<kPack> values() const {
    if (type != DType::f32) return widen_pack(type, first);
    const uint32_t words[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
    return pack_of<kPack>([&](int i) { return __uint_as_float(words[i]); });
  }
};

__device__ __forceinline__ uint4* pack_at(const Rows& rows, int64_t row, int column) {
  return reinterpret_cast<uint4*>(rows.data +
                                  (row * rows.stride + column) * (rows.type == DType::f32 ? 4 : 2));
}

// Absent rows give zeros.
template <int N>
__device__ __forceinline__ Fetched<N> fetch(const Rows& rows, int64_t row, int column) {
  Fetched<N> fetched{.type = rows.type};
  const bool wide = rows.type == DType::f32;
  if constexpr (N == 1) {
    const int64_t index = row * rows.stride + column;
    if (rows.data && wide) fetched.bits = reinterpret_cast<const uint32_t*>(rows.data)[index];
    if (rows.data && !wide) fetched.bits = reinterpret_cast<const uint16_t*>(rows.data)[index];
  } else {
    if (rows.data) fetched.first = pack_at(rows, row, column)[0];
    if (rows.data && wide) fetched.second = pack_at(rows, row, column)[1];
  }
  return fetched;
}

__device__ __forceinline__ Fetched<1> fetch_if(bool wanted, const Rows& rows, int64_t row, int column) {
  return fetch<1>({wanted ? rows.data : nullptr, rows.stride, rows.type}, row, column);
}

// From a vector in global or shared memory.
template <int N>
__device__ __forceinline__ Pack<N> load_pack(const float* at) {
  if constexpr (N == 1) {
    return {{*at}};
  } else {
    const float4 a = reinterpret_cast<const float4*>(at)[0], b = reinterpret_cast<const float4*>(at)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
}

// An absent vector gives zeros.
template <int N>
__device__ __forceinline__ Pack<N> load_pack(const float* vector, int first) {
  return vector ? load_pack<N>(vector + first) : Pack<N>{};
}

template <int N>
__device__ __forceinline__ void store(float* at, const Pack<N>& x) {
  if constexpr (N == 1) {
    *at = x[0];
  } else {
    reinterpret_cast<float4*>(at)[0] = {x[0], x[1], x[2], x[3]};
    reinterpret_cast<float4*>(at)[1] = {x[4], x[5], x[6], x[7]};
  }
}

// As for one value in views.cuh.
template <int N>
__device__ __forceinline__ void store(const Rows& rows, int64_t row, int column, const Pack<N>& x) {
  if constexpr (N == 1) {
    store(rows, row, column, x[0]);
  } else if (rows.data && rows.type == DType::f32) {
    store(reinterpret_cast<float*>(pack_at(rows, row, column)), x);
  } else if (rows.data) {
    *pack_at(rows, row, column) = narrow_pack(rows.type, x);
  }
}

template <int N>
__device__ __forceinline__ Pack<N> rounded(DType type, const Pack<N>& x) {
  if constexpr (N == 1) {
    return {{rounded(type, x[0])}};
  } else {
    return type == DType::f32 ? x : widen_pack(type, narrow_pack(type, x));
  }
}

template <int N>
__device__ __forceinline__ Pack<N> emit(const Output& out, int64_t row, int column, const Pack<N>& exact) {
  const Pack<N> x = rounded(out.precision, exact);
  store(out.buffer, row, column, x);
  store(out.tap, row, column, x);
  return x;
}

// Where channel i of a row lies in shared memory. With a gap after every 32, eight neighbouring threads that
// each read a run of 4, 8 or 32 channels use different banks.
template <int N>
__host__ __device__ constexpr int spread(int i) {
  return N == 1 ? i : i + (i >> 5) * 4;
}

// One thread of the grid asks for a vector of parameters, which the weights have long since pushed out of L2.
__device__ __forceinline__ void prefetch_vector(const float* vector, int count) {
  if (vector && count >= 4 && blockIdx.x + blockIdx.y + threadIdx.x == 0) prefetch(vector, count / 4 * 16);
}

inline bool is_packable(int64_t channels) { return channels % kPack == 0; }
inline bool is_packable(const Rows& rows) {
  return !rows.data || (reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 && is_packable(rows.stride));
}
inline bool is_packable(const Output& out) { return is_packable(out.buffer) && is_packable(out.tap); }
inline bool is_packable(const SlotRows& state) { return is_packable(state.rows); }

// Whether a kernel may take N = kPack for these sizes and views.
template <class... Parts>
bool takes_packs(const Device& device, const Parts&... parts) {
  return device.switches().tuned && (is_packable(parts) && ...);
}

// Runs body(row, first column) on a grid that launch_packs made.
template <int N, class Body>
__device__ __forceinline__ void for_each_pack(int width, Body body) {
  await_inputs();
  const int column = (static_cast<int>(blockIdx.y) * thread_count() + thread_index()) * N;
  if (column < width) body(static_cast<int>(blockIdx.x), column);
}

// One thread for each pack, of the kernel for N = kPack or of the one for N = 1.
template <class Params>
void launch_packs(bool packed, void (*wide)(Params), void (*narrow)(Params), int rows, int width,
                  const Device& device, const Params& params) {
  const int packs = packed ? width / kPack : width, blocks = ceil_div(packs, kBlockThreads);
  launch_overlapped(packed ? wide : narrow, dim3(rows, blocks), dim3(threads_for(packs, blocks)), 0, device,
                    params);
}

}  // namespace firstdiff::gpu
