// A weight matrix as an engine holds it. It is decoded a few rows at a time, never whole.
#pragma once

#include <optional>

#include "core/model/operations.h"
#include "reference/linalg/matrix.h"

namespace firstdiff::reference {

struct Weights {
  const TensorView& stored;
  std::optional<DType> rounded_to;

  Matrix rows(Index first, Index count) const;
  Matrix apply(const Matrix& x) const;  // x Wᵀ
  // Also replaces `squares` by squares (W ⊙ W)ᵀ, while the weights are at hand. Each squared weight
  // first gains `of_peak` times the largest among those that share its scale.
  Matrix apply(const Matrix& x, Matrix& squares, double of_peak = 0) const;
};

}  // namespace firstdiff::reference
