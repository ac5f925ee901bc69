// What each warp operation computes once its lanes have met.
#include <cmath>
#include <cstdint>

#include "optimized/sim/device/threads.h"

namespace firstdiff::sim {
namespace {

template <class T, class Visit>
void for_each_operand(void* const* operands, unsigned lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) {
    const int lane = __builtin_ctz(lanes);
    visit(*static_cast<T*>(operands[lane]), lane);
  }
}

// The tree of a butterfly with steps 16, 8, 4, 2, 1. The operation commutes, so every lane of the butterfly
// ends with these same bits.
template <class Operation>
void reduce(void* const* operands, unsigned arrived, Operation operation) {
  if (arrived != kAllLanes) fail_kernel("warp_sum and warp_max need all 32 lanes");
  float values[warpSize];
  for (int lane = 0; lane < warpSize; ++lane) values[lane] = *static_cast<float*>(operands[lane]);
#pragma GCC unroll 5
  for (int step = warpSize / 2; step > 0; step /= 2) {
#pragma GCC unroll 16
    for (int lane = 0; lane < step; ++lane) values[lane] = operation(values[lane], values[lane + step]);
  }
  for (int lane = 0; lane < warpSize; ++lane) *static_cast<float*>(operands[lane]) = values[0];
}

}  // namespace

void combine_nothing(void* const* /*operands*/, unsigned /*arrived*/) {}

// The value of a lane that takes no part is undefined on a GPU, so here it is poison.
void combine_shuffle(void* const* operands, unsigned arrived) {
  for_each_operand<ShuffleOperand>(operands, arrived, [&](ShuffleOperand& operand, int /*lane*/) {
    const bool present = (arrived >> operand.source & 1) != 0;
    operand.received = present ? static_cast<ShuffleOperand*>(operands[operand.source])->sent : ~uint64_t{0};
  });
}

void combine_ballot(void* const* operands, unsigned arrived) {
  unsigned votes = 0;
  for_each_operand<unsigned>(operands, arrived, [&](unsigned vote, int lane) { votes |= vote << lane; });
  for_each_operand<unsigned>(operands, arrived, [&](unsigned& result, int /*lane*/) { result = votes; });
}

void combine_sum(void* const* operands, unsigned arrived) {
  reduce(operands, arrived, [](float a, float b) { return a + b; });
}

// A GPU's maximum ignores a NaN and puts +0 above -0.
void combine_max(void* const* operands, unsigned arrived) {
  reduce(operands, arrived,
         [](float a, float b) { return a > b || std::isnan(b) || (a == b && std::signbit(b)) ? a : b; });
}

}  // namespace firstdiff::sim
