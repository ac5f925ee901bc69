// From the shape in which an engine wrote a tensor to the shape of its stage.
#pragma once

#include "harness/trace/dump_mapping.h"

namespace firstdiff {

class Layout {
 public:
  // `tokens` is the length of the step's piece. Throws InputError, naming only the tensor and the cause, if
  // `stored` cannot be this stage's shape or does not show the order of its axes.
  Layout(const StageInfo& stage, const Shape& stored, int tokens, const AxisOrder& declared);

  Shape shape() const;
  int64_t width() const;    // of a row
  bool keeps_rows() const;  // each is stored in one piece, in its own place

  // Gives values of the flattened tensor as it is stored, which are valid until the next call.
  using Values = std::function<TensorView(int64_t first, int64_t count)>;
  // Some rows in the stage's shape. Only their values are asked for.
  Tensor arrange(const Values& stored, int64_t first, int64_t rows) const;

 private:
  Shape in_stored_order() const;
  bool plausible(const StageInfo& stage, const Shape& stored) const;

  Shape sizes_;  // in the stage's order, with any spare row
  AxisOrder order_;
  bool spare_row_ = false;  // a conv state's oldest input, which no later token reads
};

}  // namespace firstdiff
