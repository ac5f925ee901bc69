// The arithmetic of the quantisers that engines run on their caches and on their products' inputs. Blocks lie
// along a row, and the last may be short.
#pragma once

#include "harness/trace/precision.h"
#include "reference/linalg/matrix.h"

namespace firstdiff {

struct Float8 {
  DType type;
  double u, t;  // as in Roundoff, at a scale of 1
  double largest;
};
Float8 float8_of(const Quantiser& quantiser);

Quantiser quantiser_for(const NumberFormat& scaled_input);

// x, quantised and then dequantised.
reference::Matrix quantised(const Quantiser& quantiser, reference::Matrix x);
// The same as a tensor that can be taken apart. Any rotation is left out.
TensorView quantised_view(const Quantiser& quantiser, const reference::Matrix& x);

// The error of moving each value by its factor times half of its step.
reference::Matrix steps_times(const Quantiser& quantiser, reference::Matrix x,
                              const reference::Matrix& factors);

// For dequantised values: how large each was on the way, before its offset was added or it was rotated back.
reference::Matrix sizes_on_the_way(const Quantiser& quantiser, const reference::Matrix& x);

// Of all that a right quantiser could make of x, what is nearest to `engine`, and exactly that where it is
// possible. Implementations differ in their last bits, so any value counts that is within `reach` of its
// source: half a step, and the roundings of the scale and of `type`, in which both x and the result are
// shown.
reference::Matrix nearest_quantised(const Quantiser& quantiser, DType type, reference::Matrix x,
                                    const reference::Matrix& engine, reference::Matrix& reach);

}  // namespace firstdiff
