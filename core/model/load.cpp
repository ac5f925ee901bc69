#include <fmt/format.h>

#include "core/error.h"
#include "core/fingerprint.h"
#include "core/formats/checkpoint.h"
#include "core/model/bind.h"
#include "core/model/fingerprint.h"
#include "core/model/model.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

Checkpoint read_checkpoint(const fs::path& path) {
  std::error_code ignored;  // opening the path reports it
  if (fs::is_directory(path, ignored)) {
    const bool has_config = fs::exists(fs::symlink_status(path / "config.json", ignored));
    return has_config ? read_hf_folder(path) : read_gguf(path);
  }
  if (fs::exists(path, ignored) && (path.extension() == ".safetensors" || path.extension() == ".json")) {
    throw InputError(path, "this is one part of a Hugging Face model; give the path of its folder");
  }
  return read_gguf(path);
}

Model load_checkpoint(const fs::path& path, bool with_fingerprint) {
  Checkpoint checkpoint = read_checkpoint(path);
  const loader::Settings settings(checkpoint.settings_file, checkpoint.settings);
  const loader::Spec spec =
      checkpoint.format == Format::gguf ? loader::gguf_spec(settings) : loader::hf_spec(settings);
  loader::Weights weights(std::move(checkpoint));
  Model model = loader::bind_model(spec, weights);
  model.path = path;
  if (with_fingerprint) model.fingerprint = loader::fingerprint_of(model, spec, weights);
  return model;
}

}  // namespace

Model load_model(const fs::path& path) { return load_checkpoint(path, true); }

Outline read_outline(const fs::path& path) {
  const Checkpoint checkpoint = read_checkpoint(path);
  const loader::Settings settings(checkpoint.settings_file, checkpoint.settings);
  if (checkpoint.format == Format::gguf) {
    const std::string family = settings.text("general.architecture");
    return {family, settings.size(family + ".vocab_size")};
  }
  return {settings.text("model_type"),
          (settings.has("text_config") ? settings.object("text_config") : settings).size("vocab_size")};
}

Model load_model_without_fingerprint(const fs::path& path) { return load_checkpoint(path, false); }

}  // namespace firstdiff
