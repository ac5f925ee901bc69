#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "core/tensor.h"

namespace firstdiff {

struct SafetensorsFile {
  std::map<std::string, TensorView> tensors;
  std::map<std::string, std::string> unreadable;  // name to dtype, for types that are not floating-point
  std::shared_ptr<const void> storage;            // keeps the views valid
};

// Maps the file. Throws InputError.
SafetensorsFile read_safetensors(const std::filesystem::path& path);

void write_safetensors(const std::filesystem::path& path, const std::map<std::string, TensorView>& tensors);

}  // namespace firstdiff
