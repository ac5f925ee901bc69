// Reads a sequence's states out of the bytes that llama.cpp saves for it.
//
// The cache tensors themselves do not say which cell is whose, and a fork shares cells until they are
// written. The saved form is llama.cpp's own account of what a sequence holds, on any device.
#pragma once

#include <map>
#include <span>

#include "core/stage.h"

namespace firstdiff::llama {

// In our layouts. A sequence with no tokens has caches of no rows, and no other state. `planar` says that
// cells also have an x and a y, as they do under multi-axis RoPE. Throws if the bytes have another form.
std::map<TensorId, Tensor> read_saved_state(std::span<const std::byte> saved, const Model& model,
                                            const StageTable& table, bool planar);

}  // namespace firstdiff::llama
