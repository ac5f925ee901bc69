// What a conversion did to a weight. A mistake is named only if making it brings the weight within its bound.
#pragma once

#include "harness/compare/weight_bound.h"

namespace firstdiff {

struct Mistake {
  std::string cause, message;
};

struct WrongPair {
  const Weight& source;     // of the Hugging Face folder, or else of A
  const Weight& converted;  // of the same shape
  const Model& source_model;
  const Inventory& source_weights;
  std::string converted_label;  // A or B
};

Mistake find_mistake(const WrongPair& pair, const WeightGap& gap);

}  // namespace firstdiff
