// Matrices that a checkpoint holds in another arrangement. Nothing is copied: each is a Codec over the views.
#pragma once

#include "core/model/operations.h"

namespace firstdiff::loader {

// The rows of these matrices, one under the other.
Linear joined_rows(std::vector<TensorView> pieces);

// `matrix` is `runs` equal runs of rows. This is `count` rows of each, from its row `first` on.
std::vector<TensorView> rows_of_each_run(const TensorView& matrix, int64_t runs, int64_t first,
                                         int64_t count);

// `count` rows of `matrix`, which start `step` apart from `first`.
Linear spaced_rows(const TensorView& matrix, int64_t first, int64_t count, int64_t step);

// `count` columns of each of these matrices, which start `step` apart from `first`, as rows.
Linear joined_columns(std::vector<TensorView> pieces, int64_t first, int64_t count, int64_t step = 1);

}  // namespace firstdiff::loader
