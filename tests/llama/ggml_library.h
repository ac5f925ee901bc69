// ggml's own quantisers and decoders. They are loaded at run time, so the tests build without llama.cpp.
#pragma once

#include <filesystem>

#include "core/tensor.h"

namespace firstdiff::test {

class GgmlLibrary {
 public:
  // The ggml that the llama.cpp engine runs.
  static const GgmlLibrary& of_engine();
  // The one with which the tests were built, if it has the type, and else the engine's. .ci/llama's second
  // engine is not optimised, and would take minutes to set up its quantisers for the lattices.
  static const GgmlLibrary& for_quantising(DType dtype);

  std::string version() const;
  bool has(DType dtype) const { return decoder(dtype) != nullptr; }
  std::vector<double> decode(DType dtype, std::span<const std::byte> blocks) const;
  // Every column is equally important.
  Tensor quantise(const TensorView& weights, DType dtype) const;

 private:
  explicit GgmlLibrary(const std::filesystem::path& file);
  void* decoder(DType dtype) const;

  void* handle_;  // null if there is no such file
};

int ggml_number(DType dtype);

// Before ggml quantises to one of the larger lattices, it spends seconds on finding each point's neighbours.
inline bool is_slow_to_quantise(DType dtype) { return dtype >= DType::iq1_s && dtype <= DType::iq2_s; }

}  // namespace firstdiff::test
