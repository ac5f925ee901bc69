// config.json, with model.safetensors or with the shards that model.safetensors.index.json names.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/formats/checkpoint.h"
#include "core/formats/limits.h"
#include "core/formats/safetensors.h"
#include "core/json.h"
#include "core/text.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// A quantised model has up to four tensors for each matrix of each expert.
constexpr size_t kIndexedTensors = 4 * limits::kTensors;

// A dangling link counts, so that the error is about the file that it should lead to.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// Judged by the name alone: a Hugging Face cache links every file to a blob outside the folder.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && printable(name) == name && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

std::map<std::string, StoredTensor> add_file(Checkpoint& checkpoint, const fs::path& path) {
  SafetensorsFile file = read_safetensors(path);
  const size_t number = checkpoint.files.size();
  checkpoint.files.push_back(path);
  checkpoint.storage.push_back(file.storage);
  std::map<std::string, StoredTensor> tensors;
  for (auto& [name, view] : file.tensors) tensors[name] = {std::move(view), "", number};
  for (const auto& [name, raw] : file.unreadable)
    tensors[name] = {{.shape = raw.shape, .bytes = raw.bytes}, raw.type.empty() ? "''" : raw.type, number};
  checkpoint.is_from_mlx = checkpoint.is_from_mlx || file.is_from_mlx;
  return tensors;
}

// The names of the tensors of each shard.
std::map<std::string, std::set<std::string>> read_index(const fs::path& path) {
  const json index = read_json_file(path);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) throw InputError(path, "there is no weight_map object");
  if (map->size() > kIndexedTensors) {
    throw InputError(path, fmt::format("{} tensors are over the limit of {}", map->size(), kIndexedTensors));
  }
  std::map<std::string, std::set<std::string>> shards;
  for (const auto& [name, value] : map->get_ref<const json::object_t&>()) {
    if (!value.is_string()) throw InputError(path, "the shard of " + quote(name) + " must be a string");
    const auto& shard = value.get_ref<const std::string&>();
    if (!stays_inside(shard)) {
      throw InputError(path, "shard " + quote(shard) + " is not the name of a file inside the folder");
    }
    shards[shard].insert(name);
  }
  return shards;
}

void add_shards(Checkpoint& checkpoint, const fs::path& folder) {
  for (const auto& [shard, names] : read_index(checkpoint.listing_file)) {
    const fs::path path = folder / shard;
    std::map<std::string, StoredTensor> tensors = add_file(checkpoint, path);
    for (const std::string& name : names) {
      if (!tensors.contains(name)) {
        throw InputError(path, "missing tensor " + quote(name) + ", which the index places here");
      }
      checkpoint.tensors.insert(tensors.extract(name));
    }
    // Loaders differ on whether such a tensor is part of the model.
    if (!tensors.empty()) {
      throw InputError(checkpoint.listing_file,
                       fmt::format("weight_map does not place tensor {} in {}, which has it",
                                   quote(tensors.begin()->first), quote(shard)));
    }
  }
}

}  // namespace

Checkpoint read_hf_folder(const fs::path& folder) {
  Checkpoint checkpoint{.format = Format::hugging_face, .settings_file = folder / "config.json"};
  checkpoint.settings = std::make_shared<json>(read_json_file(checkpoint.settings_file));
  const fs::path whole = folder / "model.safetensors", index = folder / "model.safetensors.index.json";
  if (is_listed(whole)) {
    checkpoint.listing_file = whole;
    checkpoint.tensors = add_file(checkpoint, whole);
  } else if (is_listed(index)) {
    checkpoint.listing_file = index;
    add_shards(checkpoint, folder);
  } else {
    const bool pickled = is_listed(folder / "pytorch_model.bin");
    throw InputError(folder, std::string("there is no model.safetensors or model.safetensors.index.json") +
                                 (pickled ? "; pytorch_model.bin is a pickle, which is never read" : ""));
  }
  return checkpoint;
}

}  // namespace firstdiff
