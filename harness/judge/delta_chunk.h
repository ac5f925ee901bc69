// Prefill kernels do not take the delta rule a token at a time. They solve for all of a chunk's updates at
// once, and keep the parts of that solution in the activations' type. In the recurrence, each token corrects
// the error that those before it left along its key. Within a chunk none does, so where keys are alike the
// errors add up.
#pragma once

#include <functional>

#include "reference/hooks.h"

namespace firstdiff {

// Adds the noise of storing a matrix. With `by_token`, it has one row for each token of the chunk.
using AddRounding = std::function<void(reference::Matrix&, bool by_token)>;

// The difference that it makes to round wherever flash-linear-attention's chunked kernels do. They invert a
// matrix in blocks of 16 tokens, and join those by products that may be in tf32.
reference::ChunkError error_of_solving(const reference::DeltaChunk& chunk, const AddRounding& round,
                                       bool tf32_joins);

// That inverse, as they store it.
reference::Matrix stored_inverse(const reference::Block& unit_lower, const AddRounding& round,
                                 bool tf32_joins);

}  // namespace firstdiff
