// A u64 header length, a JSON header, then the data, to which the header's offsets are relative.
#include "core/formats/safetensors.h"

#include <fmt/format.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/formats/overlap.h"
#include "core/formats/stored_array.h"
#include "core/json.h"
#include "core/platform/mapped_file.h"
#include "core/text.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

uint64_t header_length(const fs::path& path, std::string_view file) {
  if (file.starts_with("version https://git-lfs")) {
    throw InputError(path, "this is a Git LFS pointer, not the file that it points to");
  }
  uint64_t length = 0;
  if (file.size() < sizeof length) {
    throw InputError(path, fmt::format("truncated: {} bytes cannot hold a safetensors header", file.size()));
  }
  std::memcpy(&length, file.data(), sizeof length);
  if (length > limits::kJsonBytes) {
    throw InputError(
        path, fmt::format("not a safetensors file, or its header of {} bytes is over the limit of {}", length,
                          limits::kJsonBytes));
  }
  if (length > file.size() - sizeof length) {
    throw InputError(path, fmt::format("truncated: the header ends at byte {}, but the file has {}",
                                       sizeof length + length, file.size()));
  }
  return length;
}

// One tensor of the header.
struct Entry {
  const fs::path& path;
  const std::string& name;
  const json& fields;

  [[noreturn]] void fail(const std::string& cause) const {
    throw InputError(path, "tensor " + quote(name) + " " + cause);
  }

  std::string type() const {
    const auto found = fields.find("dtype");
    if (found == fields.end() || !found->is_string()) fail("has no dtype");
    return found->get<std::string>();
  }

  std::vector<int64_t> counts(const std::string& key) const {
    const auto found = fields.find(key);
    if (found == fields.end() || !found->is_array()) fail("has no list named " + key);
    std::vector<int64_t> numbers;
    for (const json& number : *found) {
      if (!number.is_number_unsigned() || number.get<uint64_t>() > INT64_MAX) {
        fail("has an entry in " + key + " that is not a whole number from 0 to 2^63");
      }
      numbers.push_back(number.get<int64_t>());
    }
    return numbers;
  }

  Shape shape() const {
    Shape shape = counts("shape");
    if (shape.size() > limits::kRank) {
      fail(fmt::format("has rank {}, over the limit of {}", shape.size(), limits::kRank));
    }
    if (!limits::is_countable(shape)) fail("has too many elements: " + to_string(shape));
    return shape;
  }

  std::span<const std::byte> bytes(std::span<const std::byte> data) const {
    const std::vector<int64_t> offsets = counts("data_offsets");
    if (offsets.size() != 2 || offsets[0] > offsets[1]) fail("needs data_offsets of the form [begin, end]");
    if (offsets[1] > std::ssize(data)) {
      throw InputError(path, fmt::format("truncated: tensor {} ends at byte {} of the data, which has {}",
                                         quote(name), offsets[1], data.size()));
    }
    return data.subspan(offsets[0], offsets[1] - offsets[0]);
  }
};

SafetensorsFile parse(const fs::path& path, const std::shared_ptr<MappedFile>& mapped) {
  const uint64_t length = header_length(path, mapped->text());
  json header = parse_json(mapped->text().substr(sizeof length, length), path);
  if (!header.is_object()) throw InputError(path, "the header is not a JSON object");
  const json& metadata = header["__metadata__"];
  const bool is_from_mlx = metadata.contains("format") && metadata["format"] == "mlx";
  header.erase("__metadata__");
  if (header.size() > limits::kTensors) {
    throw InputError(path,
                     fmt::format("{} tensors are over the limit of {}", header.size(), limits::kTensors));
  }

  SafetensorsFile file{.is_from_mlx = is_from_mlx, .storage = mapped};
  std::vector<NamedBytes> extents;
  for (const auto& [name, fields] : header.get_ref<const json::object_t&>()) {
    const Entry entry{path, name, fields};
    const std::string type = entry.type();
    const Shape shape = entry.shape();
    const auto bytes = entry.bytes(mapped->bytes().subspan(sizeof length + length));
    extents.push_back({name, bytes});
    const std::optional<DType> dtype = parse_float_type(type);
    if (!dtype) {
      file.unreadable[name] = {printable(type), shape, bytes};
      continue;
    }
    if (const int64_t needed = byte_size(*dtype, element_count(shape)); needed != std::ssize(bytes)) {
      entry.fail(
          fmt::format("has {} bytes, but {} {} needs {}", bytes.size(), type, to_string(shape), needed));
    }
    file.tensors[name] = {*dtype, shape, bytes};
    if (const auto place = fields.find("tapped_at"); place != fields.end() && place->is_string())
      file.tapped_at[name] = *place;
  }
  refuse_overlap(path, std::move(extents));
  return file;
}

}  // namespace

SafetensorsFile read_safetensors(const fs::path& path) {
  return parse(path, std::make_shared<MappedFile>(path));
}

std::vector<StoredArray> list_safetensors(const fs::path& path) {
  const auto mapped = std::make_shared<MappedFile>(path);
  const SafetensorsFile file = parse(path, mapped);
  std::vector<StoredArray> arrays;
  arrays.reserve(file.unreadable.size() + file.tensors.size());
  for (const auto& [name, raw] : file.unreadable) arrays.push_back({name, raw.type});
  for (const auto& [name, view] : file.tensors) {
    const Extent extent = Extent::plain(view.bytes.data() - mapped->bytes().data(), std::ssize(view.bytes));
    arrays.push_back({.name = name, .dtype = view.dtype, .shape = view.shape, .extent = extent});
    if (const auto place = file.tapped_at.find(name); place != file.tapped_at.end())
      arrays.back().tapped_at = place->second;
  }
  return arrays;
}

}  // namespace firstdiff
