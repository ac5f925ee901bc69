// How two forms of a weight differ. A mistake is named only if making it brings the weight within its bound.
// Two files cannot tell which of them is right, so a message says how one relates to the other.
#pragma once

#include "harness/compare/weight_bound.h"

namespace firstdiff {

struct Mistake {
  std::string cause, message;
};

struct WrongPair {
  const Weight& source;     // of the Hugging Face folder, or else of A
  const Weight& converted;  // the other, of the same shape
  const Inventory& source_weights;
  std::string source_label, converted_label;  // A and B, in either order
  Rescaling folded;                           // from the source, by the folds that the tensor is a part of
  std::string folded_by;  // the tensor whose fold should have multiplied this one's columns
};

Mistake find_mistake(const WrongPair& pair, const WeightGap& gap);

}  // namespace firstdiff
