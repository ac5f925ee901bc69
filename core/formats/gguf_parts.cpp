// Which files make up a GGUF model. The parts of a split one are NAME-00001-of-00003.gguf and so on, and the
// first has the settings.
#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/formats/checkpoint.h"
#include "core/formats/limits.h"
#include "core/text.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

struct PartName {
  std::string stem;
  int count = 0;

  fs::path part(int index) const { return fmt::format("{}-{:05}-of-{:05}.gguf", stem, index + 1, count); }
};

std::optional<PartName> part_name(const std::string& path) {
  constexpr size_t kSuffix = std::string_view("-00001-of-00003.gguf").size();
  if (path.size() < kSuffix) return std::nullopt;
  PartName name{path.substr(0, path.size() - kSuffix)};
  const char* suffix = path.data() + name.stem.size();
  int number = 0;
  std::from_chars(suffix + 1, suffix + 6, number);
  std::from_chars(suffix + 10, suffix + 15, name.count);
  const bool fits = number >= 1 && number <= name.count && name.part(number - 1).string() == path;
  return fits ? std::optional(name) : std::nullopt;
}

fs::path first_part(const fs::path& path) {
  const std::optional<PartName> name = part_name(path);
  std::error_code ignored;
  return name && fs::exists(path, ignored) ? name->part(0) : path;
}

int64_t split_key(const Checkpoint& part, const char* key, int64_t otherwise) {
  const nlohmann::json value = part.settings->value(key, nlohmann::json(otherwise));
  if (!value.is_number_integer())
    throw InputError(part.settings_file, fmt::format("{} must be a whole number", key));
  return value;
}

void add_part(Checkpoint& whole, Checkpoint part) {
  for (auto& [name, tensor] : part.tensors) tensor.file = whole.files.size();
  whole.files.push_back(part.files[0]);
  whole.storage.push_back(part.storage[0]);
  whole.tensors.merge(part.tensors);
  if (!part.tensors.empty())
    throw InputError(part.files[0],
                     "tensor " + quote(part.tensors.begin()->first) + " is in an earlier part too");
  if (whole.tensors.size() > limits::kTensors)
    throw InputError(part.files[0], fmt::format("the parts have more than {} tensors", limits::kTensors));
}

}  // namespace

fs::path find_gguf(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return first_part(path);
  std::set<fs::path> found;
  for (fs::directory_iterator entry(path, error), end; !error && entry != end; entry.increment(error)) {
    if (entry->path().extension() == ".gguf") found.insert(first_part(entry->path()));
  }
  if (error) throw InputError(path, "cannot list: " + error.message());
  if (found.empty()) throw InputError(path, "there is no config.json and no .gguf file");
  if (found.size() > 1) {
    throw InputError(path, fmt::format("there are {} .gguf files; give the path of one", found.size()));
  }
  const std::string name = found.begin()->filename();
  if (printable(name, name.size()) != name) throw InputError(path, quote(name) + " is not a printable name");
  return *found.begin();
}

Checkpoint read_gguf(const fs::path& path) {
  const fs::path first = find_gguf(path);
  Checkpoint whole = read_gguf_part(first);
  const int64_t count = split_key(whole, "split.count", 1);
  if (count <= 1) return whole;
  const std::optional<PartName> name = part_name(first);
  if (!name || name->count != count) {
    throw InputError(
        first, fmt::format("split.count = {0}, so this is one part of a split GGUF, whose files must be "
                           "named NAME-00001-of-{0:05}.gguf and so on",
                           count));
  }
  const auto in_place = [&](const Checkpoint& part, int index) {
    const int64_t number = split_key(part, "split.no", index), of = split_key(part, "split.count", count);
    if (number != index || of != count)
      throw InputError(part.files[0],
                       fmt::format("its name does not fit split.no = {} and split.count = {}", number, of));
  };
  in_place(whole, 0);
  for (int index = 1; index < count; ++index) {
    Checkpoint part = read_gguf_part(name->part(index));
    in_place(part, index);
    add_part(whole, std::move(part));
  }
  const int64_t held = std::ssize(whole.tensors), listed = split_key(whole, "split.tensors.count", held);
  if (held != listed)
    throw InputError(first,
                     fmt::format("split.tensors.count = {}, but the parts have {} tensors", listed, held));
  return whole;
}

}  // namespace firstdiff
