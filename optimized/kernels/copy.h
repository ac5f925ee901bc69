#pragma once

#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

// Copies device memory, or zeroes it if `from` is null.
struct Copy {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  int64_t bytes = 0;
};

void enqueue(const Copy& params, const Device& device);

}  // namespace firstdiff::gpu
