// The emulator's stand-in for cuda_fp16.h: storage and conversions. Arithmetic is done in float.
#pragma once

#include <cuda_runtime.h>

#include "optimized/sim/device/float16.h"

using __half = firstdiff::sim::Float16<firstdiff::sim::Binary16>;
using __half2 = firstdiff::sim::Float16Pair<firstdiff::sim::Binary16>;
using half = __half;
using half2 = __half2;

inline float __half2float(__half value) { return value; }
inline __half __float2half(float value) { return value; }
inline __half __float2half_rn(float value) { return value; }
inline __half __double2half(double value) { return value; }
inline unsigned short __half_as_ushort(__half value) { return std::bit_cast<unsigned short>(value); }
inline __half __ushort_as_half(unsigned short bits) { return std::bit_cast<__half>(bits); }

inline float2 __half22float2(__half2 pair) { return {pair.x, pair.y}; }
inline __half2 __floats2half2_rn(float low, float high) { return {low, high}; }
inline __half2 __float22half2_rn(float2 pair) { return {pair.x, pair.y}; }
