// AWQ and SmoothQuant multiply each input channel of a matrix by a scale before they quantise it, and divide
// what makes that channel by the same: a norm's weight, or a row of the matrix before. The model's function
// stays the same, though its tensors do not.
#pragma once

#include <map>

#include "harness/compare/weight_bound.h"

namespace firstdiff {

struct Fold {
  std::string maker;                 // the tensor that makes the channels
  std::vector<std::string> readers;  // the matrices that take them in
  double least = 1, greatest = 1;    // of the scales, by which the readers were multiplied
};

struct Folds {
  std::vector<Fold> found;
  std::map<std::string, Rescaling>
      rescalings;  // by tensor: from the source to the other form, if they cancel
};

using WeightsByName = std::map<std::string_view, const Weight*>;

// Those of one layer, or with kNoLayer the head's. A fold counts only if both its sides show it.
Folds find_folds(const Model& model, int layer, const WeightsByName& source, const WeightsByName& converted);

// The factors from `source` to `converted`, for each row or each column, with four times their
// standard errors as the uncertainties. A channel of zeros has an infinite one.
Rescaling::Factors channel_factors(const Weight& source, const Weight& converted, bool of_columns,
                                   const Rescaling& known = {});

}  // namespace firstdiff
