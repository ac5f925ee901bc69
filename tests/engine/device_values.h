// Inputs and results of single kernels.
#pragma once

#include <vector>

#include "optimized/gpu/device.h"

namespace firstdiff::test {

inline gpu::Buffer to_device(const gpu::Device& device, const std::vector<float>& values) {
  gpu::Buffer buffer(values.size() * sizeof(float));
  device.upload(buffer.data(), values.data(), buffer.size());
  return buffer;
}

template <class T = float>
std::vector<double> to_host(const gpu::Device& device, const gpu::Buffer& buffer) {
  std::vector<T> values(buffer.size() / sizeof(T));
  device.download(values.data(), buffer.data(), buffer.size());
  return {values.begin(), values.end()};
}

}  // namespace firstdiff::test
