// From GGUF's blocks to the planes that the kernels read, which kernels/views.h describes.
#pragma once

#include "core/tensor.h"
#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

// The form of `weight` on the device, without its address.
Matrix device_layout(const TensorView& weight);

// Writes the rows of a quantised `weight`, each of layout.row_bytes, to `out`.
void repack(const TensorView& weight, const Matrix& layout, std::span<std::byte> out);

}  // namespace firstdiff::gpu
