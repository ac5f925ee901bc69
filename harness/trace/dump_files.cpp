#include "harness/trace/dump_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/json.h"
#include "core/suggest.h"
#include "core/text.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

constexpr size_t kFolderEntries = 2 * limits::kTensors;
constexpr auto kTensorSuffixes = std::to_array<std::string_view>(
    {".safetensors", ".safetensor", ".npz", ".npy", ".bin", ".raw", ".f32", ".pt", ".pth", ".pkl"});

// Hidden files are left out: they are a desktop's or an editor's, such as macOS's ._0.npz.
std::vector<fs::path> entries(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error)) {
    if (std::string name = at->path().filename(); name[0] != '.') names.push_back(std::move(name));
    if (names.size() > kFolderEntries)
      throw InputError(folder, fmt::format("it has over {} files", kFolderEntries));
  }
  if (error) throw InputError(folder, "cannot list: " + error.message());
  std::ranges::sort(names);
  std::vector<fs::path> paths;
  paths.reserve(names.size());
  for (const std::string& name : names) paths.push_back(folder / name);
  return paths;
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool has_tensor_suffix(const fs::path& path) {
  std::string suffix = path.extension();
  std::ranges::transform(suffix, suffix.begin(), [](unsigned char c) { return std::tolower(c); });
  return std::ranges::count(kTensorSuffixes, suffix) > 0;
}

bool looks_like_tensors(const fs::path& path) {
  if (!is_folder(path)) return has_tensor_suffix(path) || has_tensor_suffix(path.stem());  // 0.npz.gz
  const std::vector<fs::path> inside = entries(path);
  const auto holds = [&](const char* name) { return std::ranges::count(inside, path / name) > 0; };
  const bool stands_alone = holds("config.json") || holds("manifest.json");  // a model, or another dump
  return !stands_alone && std::ranges::any_of(inside, has_tensor_suffix);
}

// Another dump's manifest is not ours to complain of.
bool declares_rank(const fs::path& manifest) {
  try {
    return read_json_file(manifest).contains("rank");
  } catch (const InputError&) {
    return false;
  }
}

std::optional<int> step_of(const fs::path& path) {
  const bool archive = path.extension() == ".safetensors" || path.extension() == ".npz";
  if (archive == is_folder(path)) return std::nullopt;
  const std::string name = archive ? path.stem() : path.filename();
  int step = -1;
  std::from_chars(name.data(), name.data() + name.size(), step);
  return step >= 0 && std::to_string(step) == name ? std::optional(step) : std::nullopt;
}

void refuse_stray(const fs::path& path) {
  if (looks_like_tensors(path)) {
    throw InputError(path,
                     "this would not be read: step N, with no leading zeros, is N.safetensors, N.npz, "
                     "N/<name>.npy or N/<name>.bin. Rename it or move it away");
  }
  const std::string name = path.filename();
  if (name == Mapping::kFile) return;
  if (const std::string hint = suggest(name, {Mapping::kFile});
      !hint.empty() && !name.starts_with(Mapping::kFile)) {
    throw InputError(path, "this would not be read" + hint);
  }
}

}  // namespace

std::map<int, fs::path> find_steps(const fs::path& folder, int steps) {
  std::map<int, fs::path> found;
  for (const fs::path& path : entries(folder)) {
    const std::optional<int> step = step_of(path);
    if (!step) {
      refuse_stray(path);
    } else if (*step >= steps) {
      throw InputError(path,
                       fmt::format("the manifest lists only {}, counted from 0", counted(steps, "step")));
    } else if (const auto [other, fresh] = found.emplace(*step, path); !fresh) {
      throw InputError(path, fmt::format("step {} is also in {}; remove the older one", *step,
                                         quote(other->second.filename().string())));
    }
  }
  return found;
}

std::vector<fs::path> find_arrays(const fs::path& folder, const Mapping& mapping) {
  std::vector<fs::path> files;
  for (const fs::path& path : entries(folder)) {
    const bool array = path.extension() == ".npy" || path.extension() == ".bin";
    if (mapping.ignores((array ? path.stem() : path.filename()).string())) continue;
    if (!array) {
      throw InputError(path,
                       "a step's folder holds only <name>.npy and <name>.bin; rename this, or list it "
                       "under \"ignore\" in mapping.json");
    }
    files.push_back(path);
  }
  return files;
}

std::vector<fs::path> find_ranks(const fs::path& folder) {
  const auto is_dump = [](const fs::path& path) {
    std::error_code ignored;
    return fs::exists(fs::symlink_status(path / "manifest.json", ignored));
  };
  if (!is_folder(folder)) return {};
  const std::vector<fs::path> all = entries(folder);
  std::vector<fs::path> dumps = all;
  std::erase_if(dumps, std::not_fn(is_dump));
  if (is_dump(folder)) {
    // Judging the older of the two would say nothing of the engine as it is now.
    for (const fs::path& dump : dumps) {
      if (declares_rank(dump / "manifest.json")) {
        throw InputError(folder,
                         fmt::format("it is a dump itself, and also holds the dump of a rank, {}; remove the "
                                     "older, or give the ranks' folders",
                                     printable(dump.filename().string())));
      }
    }
    return {};
  }
  for (const fs::path& path : all) {
    if (!dumps.empty() && is_folder(path) && looks_like_tensors(path))
      throw InputError(path, "it has tensors and no manifest.json, so its rank would not be judged");
  }
  // rank9 comes before rank10.
  std::ranges::stable_sort(dumps, {}, [](const fs::path& path) { return path.native().size(); });
  return dumps;
}

}  // namespace firstdiff
