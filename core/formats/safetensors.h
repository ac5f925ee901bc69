#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "core/tensor.h"

namespace firstdiff {

// Of any type but f16, bf16, f32 and f64. Nothing says that it has the right number of bytes.
struct RawTensor {
  std::string type;
  Shape shape;
  std::span<const std::byte> bytes;
};

struct SafetensorsFile {
  std::map<std::string, TensorView> tensors;
  std::map<std::string, RawTensor> unreadable;
  std::map<std::string, std::string> tapped_at;  // of the tensors that have this member, which is firstdiff's
  bool is_from_mlx = false;
  std::shared_ptr<const void> storage;  // keeps the views valid
};

// Maps the file. Throws InputError.
SafetensorsFile read_safetensors(const std::filesystem::path& path);

void write_safetensors(const std::filesystem::path& path, const std::map<std::string, TensorView>& tensors);

}  // namespace firstdiff
