// An error on its way to the edge of the emulator, where it becomes a return code.
#pragma once

#include <cuda_runtime.h>
#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace firstdiff::sim {

struct Failure : std::runtime_error {
  template <class... Args>
  Failure(cudaError_t error, fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)), code(error) {}

  cudaError_t code;
};

// The place where a call stores its result.
template <class T>
T& output(T* pointer) {
  if (pointer == nullptr) throw Failure(cudaErrorInvalidValue, "the pointer for the result is null");
  return *pointer;
}

}  // namespace firstdiff::sim
