#include "core/formats/safetensors_writer.h"

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <system_error>

#include "core/error.h"
#include "core/formats/safetensors.h"

namespace firstdiff {
namespace {

std::string type_name(DType dtype) {
  std::string name(info(dtype).name);
  if (is_quantised(dtype)) throw std::invalid_argument("safetensors cannot hold " + name);
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  return name;
}

}  // namespace

SafetensorsWriter::SafetensorsWriter(std::filesystem::path path, const std::vector<Entry>& entries)
    : path_(std::move(path)) {
  nlohmann::json header;
  header["__metadata__"]["format"] = "pt";  // transformers asks which framework's layout this is
  for (const Entry& entry : entries) {
    const int64_t begin = remaining_;
    remaining_ += byte_size(entry.dtype, element_count(entry.shape));
    header[entry.name] = {{"dtype", entry.type.empty() ? type_name(entry.dtype) : entry.type},
                          {"shape", entry.shape},
                          {"data_offsets", {begin, remaining_}}};
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');  // aligns the data
  const uint64_t length = text.size();

  file_.reset(std::fopen(path_.c_str(), "wb"));
  if (!file_) fail();
  write(std::as_bytes(std::span(&length, 1)));
  write(std::as_bytes(std::span(text)));
}

void SafetensorsWriter::append(std::span<const std::byte> bytes) {
  if (std::ssize(bytes) > remaining_)
    throw std::invalid_argument("safetensors: more data than the shapes hold");
  remaining_ -= std::ssize(bytes);
  write(bytes);
}

void SafetensorsWriter::finish() {
  if (remaining_ != 0) throw std::invalid_argument("safetensors: less data than the shapes hold");
  if (file_ && std::fclose(file_.release()) != 0) fail();
}

void SafetensorsWriter::write(std::span<const std::byte> bytes) {
  if (!bytes.empty() && std::fwrite(bytes.data(), bytes.size(), 1, file_.get()) != 1) fail();
}

void SafetensorsWriter::fail() const {
  const int code = errno;
  throw InputError(path_, "cannot write: " + std::generic_category().message(code));
}

void write_safetensors(const std::filesystem::path& path, const std::map<std::string, TensorView>& tensors) {
  std::vector<SafetensorsWriter::Entry> entries;
  entries.reserve(tensors.size());
  for (const auto& [name, view] : tensors) entries.push_back({name, view.dtype, view.shape});
  SafetensorsWriter writer(path, entries);
  for (const auto& [name, view] : tensors) writer.append(view.bytes);
  writer.finish();
}

}  // namespace firstdiff
