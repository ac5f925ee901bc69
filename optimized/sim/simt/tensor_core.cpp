// The fragment layouts of the PTX ISA, in which a lane is thread lane mod 4 of group lane / 4.
#include "optimized/sim/device/tensor_core.h"

#include <cstring>

#include "optimized/sim/device/float16.h"

namespace firstdiff::sim {
namespace {

void require_whole_warp(unsigned arrived) {
  if (arrived != kAllLanes) fail_kernel("ldmatrix and mma.sync need all 32 lanes");
}

template <bool kTransposed>
void deal_matrices(void* const* operands, unsigned arrived) {
  require_whole_warp(arrived);
  uint16_t rows[warpSize][8];
  for (int lane = 0; lane < warpSize; ++lane) {
    std::memcpy(rows[lane], &static_cast<MatrixLoad*>(operands[lane])->row, sizeof rows[lane]);
  }
  for (int lane = 0; lane < warpSize; ++lane) {
    const int group = lane / 4, pair = lane % 4 * 2;
    for (int m = 0; m < 4; ++m) {
      const auto element = [&](int i) -> unsigned {
        return kTransposed ? rows[8 * m + i][group] : rows[8 * m + group][i];
      };
      static_cast<MatrixLoad*>(operands[lane])->registers[m] = element(pair) | element(pair + 1) << 16;
    }
  }
}

// PTX leaves the rounding of the sum open. Truncation is the less accurate of the usual choices.
float toward_zero(double value) {
  const auto nearest = static_cast<float>(value);
  const bool beyond = std::isfinite(nearest) && std::fabs(nearest) > std::fabs(value);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(nearest) - beyond);
}

template <class Format>
void multiply_fragments(void* const* operands, unsigned arrived) {
  require_whole_warp(arrived);
  double a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < warpSize; ++lane) {
    const MatrixProduct& mine = *static_cast<MatrixProduct*>(operands[lane]);
    const int group = lane / 4, pair = lane % 4 * 2;
    for (int i = 0; i < 8; ++i) {
      a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = Format::widen(mine.a[i / 2] >> i % 2 * 16);
    }
    for (int i = 0; i < 4; ++i)
      b[pair + i % 2 + i / 2 * 8][group] = Format::widen(mine.b[i / 2] >> i % 2 * 16);
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 8
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < warpSize; ++lane) {
    float* d = static_cast<MatrixProduct*>(operands[lane])->d;
    for (int i = 0; i < 4; ++i)
      d[i] = toward_zero(d[i] + product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
  }
}

}  // namespace

void combine_matrix_load(void* const* operands, unsigned arrived) { deal_matrices<false>(operands, arrived); }

void combine_transposed_matrix_load(void* const* operands, unsigned arrived) {
  deal_matrices<true>(operands, arrived);
}

void combine_bf16_product(void* const* operands, unsigned arrived) {
  multiply_fragments<Brain16>(operands, arrived);
}

void combine_f16_product(void* const* operands, unsigned arrived) {
  multiply_fragments<Binary16>(operands, arrived);
}

}  // namespace firstdiff::sim
