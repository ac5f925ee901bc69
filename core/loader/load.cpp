#include <fmt/core.h>

#include "core/error.h"
#include "core/formats/checkpoint.h"
#include "core/loader/bind.h"
#include "core/model.h"
#include "core/text.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

fs::path only_gguf_in(const fs::path& folder) {
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (entry->path().extension() == ".gguf") found.push_back(entry->path());
  }
  if (error) throw InputError(folder, "cannot list: " + error.message());
  if (found.empty()) throw InputError(folder, "there is no config.json and no .gguf file");
  if (found.size() > 1) {
    throw InputError(folder, fmt::format("there are {} .gguf files; give the path of one", found.size()));
  }
  const std::string name = found[0].filename();
  if (printable(name, name.size()) != name)
    throw InputError(folder, quote(name) + " is not a printable name");
  return found[0];
}

Checkpoint read_checkpoint(const fs::path& path) {
  std::error_code ignored;  // opening the path reports it
  if (fs::is_directory(path, ignored)) {
    const bool has_config = fs::exists(fs::symlink_status(path / "config.json", ignored));
    return has_config ? read_hf_folder(path) : read_gguf(only_gguf_in(path));
  }
  if (fs::exists(path, ignored) && (path.extension() == ".safetensors" || path.extension() == ".json")) {
    throw InputError(path, "this is one part of a Hugging Face model; give the path of its folder");
  }
  return read_gguf(path);
}

}  // namespace

Model load_model(const fs::path& path) {
  Checkpoint checkpoint = read_checkpoint(path);
  const loader::Settings settings(checkpoint.settings_file, checkpoint.settings);
  const loader::Spec spec =
      checkpoint.format == Format::gguf ? loader::gguf_spec(settings) : loader::hf_spec(settings);
  loader::Weights weights(std::move(checkpoint));
  Model model = loader::bind_model(spec, weights);
  model.path = path;
  return model;
}

}  // namespace firstdiff
