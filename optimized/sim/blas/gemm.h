// The arithmetic behind cublasGemmEx.
#pragma once

#include <cublas_v2.h>

#include <cstdint>

namespace firstdiff::sim {

// Element (i, j) is data[i * row_stride + j * column_stride].
struct GemmInput {
  const void* data;
  int64_t row_stride;
  int64_t column_stride;
};

// c = alpha a b + beta c, summed in f32 in an order that depends only on k.
struct Gemm {
  int64_t m, n, k;
  float alpha, beta;
  GemmInput a;  // [m, k]
  GemmInput b;  // [k, n]
  cudaDataType input_type;
  bool tf32;  // Round f32 inputs to 10 bits of mantissa.
  void* c;    // [m, n], column-major
  int64_t ldc;
  cudaDataType output_type;
};

void run_gemm(const Gemm& gemm);

}  // namespace firstdiff::sim
