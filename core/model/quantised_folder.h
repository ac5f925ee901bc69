// The step between reading a safetensors folder and loading its family, which so need not know of
// quantisation.
#pragma once

#include "core/formats/checkpoint.h"

namespace firstdiff::loader {

// Replaces the stored tensors of each quantised matrix by one NAME.weight that has a codec, and moves the
// scales of an FP8 cache out of the tensors. Throws InputError for tensors that do not fit each other or the
// settings, and UnsupportedModel for a method that is not implemented.
void join_quantised_tensors(Checkpoint& folder);

}  // namespace firstdiff::loader
