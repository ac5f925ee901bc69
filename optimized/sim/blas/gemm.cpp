// Both inputs are widened to f32 and packed so that the inner loop reads them in sequence: b once, and a in
// tiles that fit the L1 cache.
#include "optimized/sim/blas/gemm.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

namespace firstdiff::sim {
namespace {

// 16 by 6 sums fill 12 of AVX2's 16 registers.
constexpr int64_t kRows = 16;
constexpr int64_t kColumns = 6;
constexpr int64_t kDepth = 256;

using Floats = float __attribute__((vector_size(32)));

struct Tf32 {
  float value;
  operator float() const {
    if (!std::isfinite(value)) return value;
    return std::bit_cast<float>((std::bit_cast<uint32_t>(value) + 0x1000) & ~0x1fffU);
  }
};

// packed[p][i] = source[i * stride + p * depth_stride], and 0 for i from `count` to kWidth.
template <int64_t kWidth, class T>
void pack(const T* source, int64_t stride, int64_t depth_stride, int64_t count, int64_t depth,
          float* packed) {
  if (count == kWidth) {
    for (int64_t p = 0; p < depth; ++p, source += depth_stride, packed += kWidth) {
#pragma GCC unroll 16
      for (int64_t i = 0; i < kWidth; ++i) packed[i] = source[i * stride];
    }
    return;
  }
  for (int64_t p = 0; p < depth; ++p, source += depth_stride, packed += kWidth) {
    for (int64_t i = 0; i < kWidth; ++i)
      packed[i] = i < count ? static_cast<float>(source[i * stride]) : 0.0F;
  }
}

// sums[j][i] += sum over p of a[p][i] b[p][j]
void multiply_tile(const float* a, const float* b, int64_t depth, float* sums) {
  Floats low[kColumns] = {}, high[kColumns] = {};
  for (int64_t p = 0; p < depth; ++p, a += kRows, b += kColumns) {
    Floats a_low, a_high;
    std::memcpy(&a_low, a, sizeof a_low);
    std::memcpy(&a_high, a + 8, sizeof a_high);
#pragma GCC unroll 6
    for (int64_t j = 0; j < kColumns; ++j) {
      low[j] += a_low * b[j];
      high[j] += a_high * b[j];
    }
  }
#pragma GCC unroll 6
  for (int64_t j = 0; j < kColumns; ++j) {
    Floats column[2];
    std::memcpy(column, sums + j * kRows, sizeof column);
    column[0] += low[j];
    column[1] += high[j];
    std::memcpy(sums + j * kRows, column, sizeof column);
  }
}

// With beta = 0, c is not read, so it may hold NaN.
template <class Out>
void store(const Gemm& gemm, int64_t first_row, int64_t rows, const float* sums) {
  for (int64_t j = 0; j < gemm.n; ++j) {
    Out* c = static_cast<Out*>(gemm.c) + j * gemm.ldc + first_row;
    for (int64_t i = 0; i < rows; ++i) {
      const float product = gemm.alpha * sums[j * kRows + i];
      c[i] = gemm.beta == 0 ? product : product + gemm.beta * static_cast<float>(c[i]);
    }
  }
}

template <class In, class Out>
void multiply(const Gemm& gemm) {
  const auto* a = static_cast<const In*>(gemm.a.data);
  const auto* b = static_cast<const In*>(gemm.b.data);
  const int64_t k = gemm.k;
  const int64_t padded_n = (gemm.n + kColumns - 1) / kColumns * kColumns;
  std::vector<float> packed_b(padded_n * k);  // [n / kColumns, k, kColumns]
  for (int64_t j = 0; j < gemm.n && k > 0; j += kColumns) {
    pack<kColumns>(b + j * gemm.b.column_stride, gemm.b.column_stride, gemm.b.row_stride,
                   std::min(kColumns, gemm.n - j), k, &packed_b[j * k]);
  }
  alignas(64) float packed_a[kDepth * kRows];
  std::vector<float> sums(padded_n * kRows);
  for (int64_t i = 0; i < gemm.m; i += kRows) {
    const int64_t rows = std::min(kRows, gemm.m - i);
    std::fill(sums.begin(), sums.end(), 0.0F);
    for (int64_t p = 0; p < k; p += kDepth) {
      const int64_t depth = std::min(kDepth, k - p);
      pack<kRows>(a + i * gemm.a.row_stride + p * gemm.a.column_stride, gemm.a.row_stride,
                  gemm.a.column_stride, rows, depth, packed_a);
      for (int64_t j = 0; j < gemm.n; j += kColumns) {
        multiply_tile(packed_a, &packed_b[j * k + p * kColumns], depth, &sums[j * kRows]);
      }
    }
    store<Out>(gemm, i, rows, sums.data());
  }
}

template <class In>
void multiply_narrow(const Gemm& gemm) {
  gemm.output_type == CUDA_R_32F ? multiply<In, float>(gemm) : multiply<In, In>(gemm);
}

}  // namespace

void run_gemm(const Gemm& gemm) {
  if (gemm.input_type == CUDA_R_16F) return multiply_narrow<__half>(gemm);
  if (gemm.input_type == CUDA_R_16BF) return multiply_narrow<__nv_bfloat16>(gemm);
  gemm.tf32 ? multiply<Tf32, float>(gemm) : multiply<float, float>(gemm);
}

}  // namespace firstdiff::sim
