// What either format holds, before any of it is given a meaning.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace firstdiff {

enum class Format { hugging_face, gguf };

struct StoredTensor {
  TensorView view;
  std::string unreadable_type;  // if not empty, the name of a type that `view` cannot decode
  size_t file = 0;              // index into Checkpoint::files
  bool may_be_unused = false;
};

struct Checkpoint {
  Format format = Format::hugging_face;
  std::filesystem::path settings_file;
  std::shared_ptr<const nlohmann::json> settings;  // config.json, or an object of the GGUF keys
  std::filesystem::path listing_file;              // the file that says which tensors there are
  std::map<std::string, StoredTensor> tensors;
  std::vector<std::filesystem::path> files;
  std::vector<std::shared_ptr<const void>> storage;  // keeps the views valid

  bool is_from_mlx = false;
  // Its convolutions were stored as MLX has them. mlx-lm changes some families' other weights with them.
  bool had_moved_taps = false;
  // Those of an FP8 cache, by the names of their tensors
  std::map<std::string, std::vector<double>> key_scales, value_scales;
};

// These map their files and throw InputError. Shapes are row-major, so GGUF's are reversed.
Checkpoint read_hf_folder(const std::filesystem::path& folder);
Checkpoint read_gguf(const std::filesystem::path& path);           // as find_gguf takes it
Checkpoint read_gguf_part(const std::filesystem::path& path);      // one file alone
nlohmann::json read_gguf_keys(const std::filesystem::path& path);  // all of one file's, the tokenizer's too

// The first file of a model, given any of its parts or a folder that holds no other. Throws InputError.
std::filesystem::path find_gguf(const std::filesystem::path& path);

}  // namespace firstdiff
