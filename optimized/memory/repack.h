// From a checkpoint's quantised weights to the planes that the kernels read, which kernels/coding.h
// describes.
#pragma once

#include <optional>

#include "core/tensor.h"
#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

// The form of `weight` on the device, without its address. Nothing unless the kernels decode its type.
std::optional<Matrix> quantised_layout(const TensorView& weight);

// Writes the rows of `weight`, each of layout.row_bytes, to `out`. Returns false if that layout cannot hold
// them exactly, as for another type or a NaN.
[[nodiscard]] bool repack(const TensorView& weight, const Matrix& layout, std::span<std::byte> out);

}  // namespace firstdiff::gpu
