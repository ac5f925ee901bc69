// Models for llama.cpp, which insists on the 32-bit keys that its converter writes.
#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>

#include "core/tensor.h"

namespace firstdiff::test {

struct GgufFile {
  nlohmann::json keys;
  std::map<std::string, Tensor> tensors;

  static GgufFile read(const std::filesystem::path& path);
  // With `size` channels, tokens and units in the MLP, one head, and a tied output. `keys` lack the
  // architecture's prefix, and `shapes` are of each layer's weights, and of any "name.bias".
  static GgufFile random(const std::string& architecture, int layers, int64_t size,
                         const nlohmann::json& keys, const std::map<std::string, Shape>& shapes);
  // Converts a Hugging Face folder of the Llama family, whose weights keep their type.
  static GgufFile from_llama(const std::filesystem::path& folder);

  // In each layer that has all the parts, replaces their weights by one that has their rows in turn.
  void stack(const std::string& name, const std::vector<std::string>& parts);
  std::string bytes() const;  // with no tokenizer
};

}  // namespace firstdiff::test
