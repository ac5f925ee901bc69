#pragma once

#include "reference/linalg/weights.h"

namespace firstdiff::reference {

// x Wᵀ in float32, which takes half as long as Weights::apply. Its error is that of an engine with a float32
// accumulator. What is beyond that type's range is computed in float64.
Matrix rough_product(const Weights& weights, const Matrix& x);
// Also replaces `squares` by squares (W ⊙ W)ᵀ.
Matrix rough_product(const Weights& weights, const Matrix& x, Matrix& squares);

// Whether a product of values of this type should be rough: their rounding is thousands of times that of
// float32, and the weights are enough to take time.
bool may_be_rough(DType values, const TensorView& weights);

}  // namespace firstdiff::reference
