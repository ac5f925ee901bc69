// The noise of a product with a matrix of weights, in closed form: that of its sums, of its input and of its
// dequantised weights.
#pragma once

#include "harness/judge/noise.h"

namespace firstdiff {

// The relative error with which tensor cores take each f32 factor.
double factor_roundoff(const std::optional<NumberFormat>& input);
// A sum's error for each unit of √(Σ term² + y²): a·√(K/2) if it is rounded to nearest.
double sum_roundoff(const Arithmetic& arithmetic, Index terms);
// What is cut towards zero, a factor or a partial sum, shrinks all results of a product by up to this share.
double shrinkage(const Arithmetic& arithmetic, Index terms);

// W x, with the variance of the product's own noise. With `input`, the type in which x was traced, that also
// covers the noise of x, which is then independent from element to element. See rough_product.h for the last.
Matrix measure_product(const Arithmetic& arithmetic, const Linear& linear, const Matrix& x,
                       std::optional<DType> input, Matrix& variance, bool is_rough = false);

// For each row of y = W x: the variance of the factor by which all its elements may err together, each
// weighted by 1 / `variance`. It is empty unless the input is FP8 or the weights may be dequantised in 16
// bits.
Eigen::VectorXd variance_of_common_factor(const Arithmetic& arithmetic, const Linear& linear, const Matrix& x,
                                          DType input, const Matrix& y, const Matrix& variance);

// Where the engine names its input's quantiser, and x is traced in `input`, that is replayed. A kernel may
// also skip it, as BLAS does for a batch. So each row is W x or the product of the quantised x, whichever is
// closer in direction to the engine's `result`, and has noise only where a level is in doubt.
Matrix replay_quantised_product(const Arithmetic& arithmetic, const Linear& linear, const Matrix& x,
                                DType input, const Matrix& result, Matrix* variance);

}  // namespace firstdiff
