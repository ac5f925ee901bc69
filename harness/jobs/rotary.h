// Which channels of a model's tensors are rotary pairs.
#pragma once

#include "harness/trace/dump_mapping.h"
#include "reference/reference.h"

namespace firstdiff {

// It learns of the pairs when it is first asked, from a pass over two tokens that multiplies by no weights.
// The model must outlive the result.
MappedModel as_mapped(const Reference& model);

}  // namespace firstdiff
