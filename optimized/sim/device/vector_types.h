// CUDA's vector types, with the alignment that they have on a GPU.
#pragma once

namespace firstdiff::sim {

template <class T>
struct alignas(2 * sizeof(T)) Vector2 {
  T x, y;
};

template <class T>
struct alignas(4 * sizeof(T)) Vector4 {
  T x, y, z, w;
};

}  // namespace firstdiff::sim

using float2 = firstdiff::sim::Vector2<float>;
using float4 = firstdiff::sim::Vector4<float>;
using int2 = firstdiff::sim::Vector2<int>;
using int4 = firstdiff::sim::Vector4<int>;
using uint2 = firstdiff::sim::Vector2<unsigned>;
using uint4 = firstdiff::sim::Vector4<unsigned>;
using ushort2 = firstdiff::sim::Vector2<unsigned short>;
using ushort4 = firstdiff::sim::Vector4<unsigned short>;
using char4 = firstdiff::sim::Vector4<signed char>;
using uchar4 = firstdiff::sim::Vector4<unsigned char>;

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline int2 make_int2(int x, int y) { return {x, y}; }
inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned vx = 1, unsigned vy = 1, unsigned vz = 1) : x(vx), y(vy), z(vz) {}
};
